#include <array>
#include <bit>

#include "base/text.h"
#include "python/payload.h"

namespace multiworld::python::payload {
namespace {

[[noreturn]] void throwCorruptMetadata(std::string_view why) {
  throw std::invalid_argument(concat("the payload's metadata is corrupt: ", why));
}

// Every read goes through take(), which checks the bounds.
class Decoder {
 public:
  explicit Decoder(std::string_view metadata) : rest_(metadata) {}

  std::vector<TensorSpec> readTable() {
    const auto count = get<uint32_t>();
    kTensors.check(count);
    std::vector<TensorSpec> specs;
    while (specs.size() < count) specs.push_back(readSpec());
    return specs;
  }

  py::object readPayload(c10::ArrayRef<at::Tensor> tensors) {
    tensors_ = tensors;
    py::object payload = readValue(0);
    if (!rest_.empty()) throwCorruptMetadata("it has trailing bytes");
    return payload;
  }

 private:
  std::string_view take(size_t count) {
    if (count > rest_.size()) throwCorruptMetadata("it ends too soon");
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  template <typename T>
  T get() {
    std::array<char, sizeof(T)> bytes{};
    take(sizeof(T)).copy(bytes.data(), sizeof(T));
    return std::bit_cast<T>(bytes);
  }

  std::string_view readSized() { return take(get<uint32_t>()); }

  TensorSpec readSpec() {
    const auto [isCuda, dimensions, length] = get<std::array<uint8_t, 3>>();
    kDimensions.check(dimensions);
    const std::string_view name = take(length);
    const py::bytes key(name);
    if (!types().dtypes.contains(key)) {
      throw std::invalid_argument("the payload has a dtype that this torch lacks: " + quote(name));
    }
    TensorSpec spec{c10::DimVector(dimensions), types().dtypes[key].cast<at::ScalarType>(),
                    isCuda != 0};
    for (int64_t& size : spec.shape) size = get<int64_t>();
    return spec;
  }

  py::object readValue(uint64_t depth) {
    switch (get<Code>()) {
      case Code::kNone: return py::none();
      case Code::kTrue: return py::bool_(true);
      case Code::kFalse: return py::bool_(false);
      case Code::kInteger: return py::int_(get<int64_t>());
      case Code::kBigInteger:
        return py::type::of(py::int_())
            .attr("from_bytes")(py::bytes(readSized()), "little", py::arg("signed") = true);
      case Code::kFloat: return py::float_(get<double>());
      case Code::kComplex: return owned(PyComplex_FromCComplex(get<Py_complex>()));
      case Code::kString: {
        const std::string_view text = readSized();
        // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the size is given.
        return owned(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "surrogatepass"));
      }
      case Code::kBytes: return py::bytes(readSized());
      case Code::kTensor: return readTensor();
      case Code::kTuple: return owned(PyList_AsTuple(readItems(depth).ptr()));
      case Code::kList: return readItems(depth);
      case Code::kDict: return dictOf(readItems(depth));
    }
    throwCorruptMetadata("a value is of no known type");
  }

  py::object readTensor() {
    const auto index = get<uint32_t>();
    if (index >= tensors_.size()) throwCorruptMetadata("a tensor is not in its table");
    return py::cast(tensors_[index]);
  }

  py::list readItems(uint64_t depth) {
    const auto count = get<uint32_t>();
    kDepth.check(depth + 1);
    kValues.check(valueCount_ += count);
    py::list items;
    for (uint32_t i = 0; i < count; ++i) items.append(readValue(depth + 1));
    return items;
  }

  static py::dict dictOf(const py::list& items) {
    if (items.size() % 2 != 0) throwCorruptMetadata("a key has no value");
    py::dict dict;
    try {
      for (size_t i = 0; i < items.size(); i += 2) dict[items[i]] = items[i + 1];
    } catch (const py::error_already_set& error) {
      if (error.matches(PyExc_TypeError)) throwCorruptMetadata("a key cannot be hashed");
      throw;
    }
    return dict;
  }

  std::string_view rest_;
  c10::ArrayRef<at::Tensor> tensors_;
  uint64_t valueCount_ = 1;
};

}  // namespace

Decoded decode(std::string_view metadata, uint64_t maxBytes,
               c10::function_ref<at::Tensor(const TensorSpec&)> allocate) {
  prepareThread();
  Decoder decoder(metadata);
  const std::vector<TensorSpec> specs = decoder.readTable();
  checkSize(metadata.size(), specs, maxBytes);
  Decoded decoded;
  for (const TensorSpec& spec : specs) decoded.tensors.push_back(allocate(spec));
  decoded.payload = decoder.readPayload(decoded.tensors);
  return decoded;
}

}  // namespace multiworld::python::payload
