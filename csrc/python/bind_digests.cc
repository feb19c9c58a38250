// Support for multiworld/_codec/digest.py.

#include <cstring>

#include "base/row_hash.h"
#include "python/bindings.h"

namespace multiworld::python {
namespace {

at::Tensor hashTensorRows(const at::Tensor& data, std::string_view keyBytes) {
  if (!data.is_cpu() || !data.is_contiguous() || keyBytes.size() != sizeof(RowKeys)) {
    throw std::invalid_argument("hash_rows needs a contiguous CPU tensor, and whole keys");
  }
  RowKeys keys{};
  std::memcpy(keys.data(), keyBytes.data(), sizeof(keys));
  const size_t rows = (data.nbytes() + kRowBytes - 1) / kRowBytes;
  at::Tensor hashes = data.new_empty({static_cast<int64_t>(rows), int64_t{kRowKeys}}, at::kLong);
  hashRows({static_cast<const std::byte*>(data.const_data_ptr()), data.nbytes()}, keys,
           {static_cast<RowHash*>(hashes.mutable_data_ptr()), rows});
  return hashes;
}

}  // namespace

void bindDigests(py::module_& module) {
  module.def("hash_rows", &hashTensorRows, WithoutGil());
}

}  // namespace multiworld::python
