#include <torch/csrc/autograd/python_variable.h>

#include <bit>
#include <cstring>
#include <unordered_map>

#include "base/text.h"
#include "base/wire.h"
#include "python/payload.h"
#include "torch/access.h"
#include "torch/storage_guard.h"

namespace multiworld::python::payload {
namespace {

// A larger copy, or one on a GPU, lets other threads run.
constexpr size_t kMaxBytesCopiedWithGil = kMiB;

uint64_t bitsOf(double number) {
  return std::bit_cast<uint64_t>(number);
}

bool isPacked(const at::Tensor& tensor) {
  const Access checked(tensor, false);  // A storage can be shrunk under its tensors, as FSDP does.
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

at::Tensor packedCopyOf(const at::Tensor& tensor) {
  std::optional<ReleasedGil> released;
  if (!tensor.is_cpu() || tensor.nbytes() > kMaxBytesCopiedWithGil) released.emplace();
  if (tensor.is_neg() || tensor.element_size() > 2)
    return tensor.clone(at::MemoryFormat::Contiguous);
  // Torch cannot copy some small dtypes, but integers of the same size will do.
  const at::Tensor integers = tensor.view(tensor.element_size() == 1 ? at::kByte : at::kShort);
  return integers.clone(at::MemoryFormat::Contiguous).view(tensor.scalar_type()).tensor_data();
}

// A storage is not resizable if torch does not own its memory, as with NumPy arrays and the outputs
// of torch.compile's CUDA graphs.
bool hasOtherUsers(const c10::Storage& storage, size_t knownUsers) {
  return storage.use_count() > knownUsers || !storage.resizable() ||
         isSharedMemory(storage.data_ptr());
}

}  // namespace

Snapshot::Snapshot(py::handle payload, uint64_t maxBytes, uint64_t depth) : outerDepth_(depth) {
  prepareThread();
  write(payload, depth);
  writeTable(maxBytes);
}

void Snapshot::write(py::handle value, uint64_t depth) {
  PyObject* const object = value.ptr();
  if (value.is_none()) {
    values_ += encode(Code::kNone);
  } else if (PyBool_Check(object)) {
    values_ += encode(object == Py_True ? Code::kTrue : Code::kFalse);
  } else if (PyLong_Check(object)) {
    writeInteger(value);
  } else if (PyUnicode_Check(object)) {
    writeSized(Code::kString, owned(PyUnicode_AsEncodedString(object, "utf-8", "surrogatepass")));
  } else if (THPVariable_CheckExact(object)) {
    writeTensor(THPVariable_Unpack(object));
  } else if (PyTuple_CheckExact(object) || PyList_CheckExact(object)) {
    // A list is copied, since converting an item may run code that changes it.
    writeItems(PyList_Check(object) ? Code::kList : Code::kTuple, owned(PySequence_Tuple(object)),
               depth);
  } else if (PyDict_CheckExact(object)) {
    writeDict(owned(PyDict_Copy(object)), depth);
  } else if (PyFloat_Check(object)) {
    values_ += encode(Code::kFloat, bitsOf(PyFloat_AsDouble(object)));
  } else if (PyComplex_Check(object)) {
    const Py_complex number = PyComplex_AsCComplex(object);
    values_ += encode(Code::kComplex, bitsOf(number.real), bitsOf(number.imag));
  } else if (PyBytes_Check(object)) {
    writeSized(Code::kBytes, py::reinterpret_borrow<py::bytes>(value));
  } else if (py::isinstance<Snapshot>(value)) {
    writeSnapshot(value.cast<const Snapshot&>(), depth);
  } else {
    write(types().toPlain(value), depth);
  }
}

void Snapshot::writeInteger(py::handle value) {
  int overflow = 0;
  const int64_t number = PyLong_AsLongLongAndOverflow(value.ptr(), &overflow);
  if (overflow == 0 && number != std::numeric_limits<int64_t>::min()) {
    values_ += encode(Code::kInteger, number);
    return;
  }
  const size_t length = value.attr("bit_length")().cast<size_t>() / 8 + 1;
  writeSized(Code::kBigInteger, value.attr("to_bytes")(length, "little", py::arg("signed") = true));
}

void Snapshot::writeSized(Code code, const py::bytes& data) {
  const std::string_view bytes = data;
  kMetadataBytes.check(values_.size() + bytes.size());
  values_ += encode(code, static_cast<uint32_t>(bytes.size()));
  values_ += bytes;
}

// The alias has the tensor's memory, but neither its autograd history nor its later changes of
// shape.
void Snapshot::writeTensor(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized()) {
    throw TypeError("a payload's tensors must be dense, not sparse, nested or quantized");
  }
  if (!tensor.is_cpu() && !tensor.is_cuda()) {
    throw std::invalid_argument(
        concat("a payload holds CPU and CUDA tensors, not ones on ", tensor.device()));
  }
  kTensors.check(tensors_.size() + 1);
  indexOffsets_.push_back(values_.size() + sizeof(Code));
  values_ += encode(Code::kTensor, static_cast<uint32_t>(tensors_.size()));
  tensors_.push_back(tensor.tensor_data());
}

void Snapshot::writeItems(Code code, const py::tuple& items, uint64_t depth) {
  beginContainer(code, items.size(), depth);
  for (const py::handle item : items) write(item, depth + 1);
}

void Snapshot::writeDict(py::handle dict, uint64_t depth) {
  beginContainer(Code::kDict, 2 * py::len(dict), depth);
  for (const auto& [key, item] : py::reinterpret_borrow<py::dict>(dict)) {
    write(key, depth + 1);
    write(item, depth + 1);
  }
}

void Snapshot::writeSnapshot(const Snapshot& inner, uint64_t depth) {
  kDepth.check(depth + inner.levels_);
  levels_ = std::max(levels_, depth + inner.levels_ - outerDepth_);
  kValues.check(valueCount_ += inner.valueCount_ - 1);
  kTensors.check(tensors_.size() + inner.tensors_.size());
  const size_t start = values_.size();
  kMetadataBytes.check(start + inner.values_.size());
  values_ += inner.values_;
  for (size_t i = 0; i < inner.tensors_.size(); ++i) {
    const auto index = static_cast<uint32_t>(tensors_.size());
    std::memcpy(&values_[indexOffsets_.emplace_back(start + inner.indexOffsets_[i])], &index,
                sizeof index);
    tensors_.push_back(inner.tensors_[i]);
  }
}

void Snapshot::beginContainer(Code code, uint64_t count, uint64_t depth) {
  kDepth.check(depth + 1);
  levels_ = std::max(levels_, depth + 1 - outerDepth_);
  kValues.check(valueCount_ += count);
  values_ += encode(code, static_cast<uint32_t>(count));
}

// A spec is whether the tensor is on a GPU, the number of its dimensions and the length of its
// dtype's name, in a byte each, and then that name and the sizes.
void Snapshot::writeTable(uint64_t maxBytes) {
  std::vector<TensorSpec> specs;
  table_ = encode(static_cast<uint32_t>(tensors_.size()));
  for (const at::Tensor& tensor : tensors_) {
    kDimensions.check(tensor.dim());
    const py::object dtype = py::cast(tensor.scalar_type());
    if (!types().dtypeNames.contains(dtype))
      throw TypeError("a payload cannot hold quantized data");
    const auto name = types().dtypeNames[dtype].cast<std::string>();
    table_ += encode(tensor.is_cuda(), static_cast<uint8_t>(tensor.dim()),
                     static_cast<uint8_t>(name.size()));
    table_ += name;
    for (const int64_t size : tensor.sizes()) table_ += encode(size);
    specs.push_back({c10::DimVector(tensor.sizes()), tensor.scalar_type(), tensor.is_cuda()});
  }
  checkSize(table_.size() + values_.size(), specs, maxBytes);
}

void Snapshot::pack() {
  for (at::Tensor& tensor : tensors_) {
    if (!isPacked(tensor)) tensor = packedCopyOf(tensor);
  }
}

void Snapshot::copySharedTensors() {
  pack();
  std::unordered_map<const c10::StorageImpl*, size_t> users;
  for (const at::Tensor& tensor : tensors_) ++users[tensor.storage().unsafeGetStorageImpl()];
  for (at::Tensor& tensor : tensors_) {
    size_t& known = users[tensor.storage().unsafeGetStorageImpl()];
    if (!hasOtherUsers(tensor.storage(), known)) continue;
    tensor = packedCopyOf(tensor);
    --known;
  }
}

}  // namespace multiworld::python::payload
