#pragma once

// The encoding of a channel's payload as metadata and tensors. Everything here needs the GIL.
//
// The metadata is a table of tensor specs, followed by the payload's values in prefix order. Each
// value is a one-byte Code and the data of that type. Numbers are little-endian, and counts have 32
// bits. The table comes first so that the tensors' total size is known before any is allocated.

#include <string>
#include <string_view>
#include <vector>

#include "python/bindings.h"

namespace multiworld::python::payload {

enum class Code : uint8_t {
  kNone = '0',
  kTrue = '+',
  kFalse = '-',
  kInteger = 'i',     // 64 bits.
  kBigInteger = 'I',  // A count, and that many bytes in two's complement.
  kFloat = 'f',
  kComplex = 'c',
  kString = 's',  // A count, and that many bytes of UTF-8, which may hold surrogates.
  kBytes = 'b',
  kTensor = 't',  // An index into the table.
  kTuple = '(',   // A count, and that many values.
  kList = '[',
  kDict = '{',  // Its keys and values alternate.
};

// Senders and receivers both check these limits, so they are part of the released format.
struct Limit {
  const char* what;
  uint64_t most;

  // Throws std::invalid_argument.
  void check(uint64_t amount) const;
};
inline constexpr Limit kMetadataBytes{"bytes outside tensors", 1 << 28};
inline constexpr Limit kDepth{"levels of nesting", 64};
inline constexpr Limit kValues{"values", 1 << 20};
inline constexpr Limit kTensors{"tensors", 1 << 14};
inline constexpr Limit kDimensions{"dimensions in a tensor", 64};

// The limit on a payload's total size, unless a channel sets another.
inline constexpr uint64_t kDefaultMaxBytes = uint64_t{1} << 33;

struct TensorSpec {
  c10::DimVector shape;
  at::ScalarType dtype;
  bool isCuda;

  // Saturates instead of overflowing. Throws std::invalid_argument for an impossible shape.
  uint64_t bytes() const;
};

// Throws std::invalid_argument if a payload of this metadata and these tensors is too large.
void checkSize(uint64_t metadataBytes, c10::ArrayRef<TensorSpec> specs, uint64_t maxBytes);

// What multiworld/_codec/payload.py installs. It is never freed.
struct Types {
  py::dict dtypes;      // By name.
  py::dict dtypeNames;  // By dtype.
  py::object toPlain;   // Converts a value of any other type, or raises TypeError.
};
Types& types();

// Takes over the new reference that a function of Python's C API has returned, or throws its error.
inline py::object owned(PyObject* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

// An encoded payload. It can be sent repeatedly, and be a value in other payloads. Later changes to
// the original do not affect it, except for those to the elements of its tensors.
class Snapshot {
 public:
  // `depth` is the number of containers that it must fit into. Throws TypeError or
  // std::invalid_argument.
  Snapshot(py::handle payload, uint64_t maxBytes, uint64_t depth);

  std::string metadata() const { return table_ + values_; }
  const std::vector<at::Tensor>& tensors() const { return tensors_; }

  // Replaces each tensor whose elements are not laid out in order with a copy.
  void pack();

  // Also copies each tensor that anything else could change. Drop the original payload first.
  void copySharedTensors();

 private:
  void write(py::handle value, uint64_t depth);
  void writeInteger(py::handle value);
  void writeSized(Code code, const py::bytes& data);
  void writeTensor(const at::Tensor& tensor);
  void writeItems(Code code, const py::tuple& items, uint64_t depth);
  void writeDict(py::handle dict, uint64_t depth);
  void writeSnapshot(const Snapshot& inner, uint64_t depth);
  void beginContainer(Code code, uint64_t count, uint64_t depth);
  void writeTable(uint64_t maxBytes);

  std::string table_;
  std::string values_;
  std::vector<at::Tensor> tensors_;
  std::vector<size_t> indexOffsets_;  // Where values_ holds the index of each tensor.
  uint64_t valueCount_ = 1;
  uint64_t levels_ = 0;  // Of nesting, without the containers around the payload.
  const uint64_t outerDepth_;
};

struct Decoded {
  py::object payload;
  std::vector<at::Tensor> tensors;  // As `allocate` has returned them.
};

// Decodes metadata that is untrusted. Raises ValueError.
Decoded decode(std::string_view metadata, uint64_t maxBytes,
               c10::function_ref<at::Tensor(const TensorSpec&)> allocate);

}  // namespace multiworld::python::payload
