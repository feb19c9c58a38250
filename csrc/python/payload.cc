#include "python/payload.h"

#include <c10/util/safe_numerics.h>

#include <limits>

#include "base/text.h"

namespace multiworld::python::payload {
namespace {

constexpr uint64_t kSaturated = std::numeric_limits<uint64_t>::max();

std::string withCommas(uint64_t number) {
  return py::str("{:,}").format(number);
}

}  // namespace

void Limit::check(uint64_t amount) const {
  if (amount <= most) return;
  throw std::invalid_argument(concat("the payload has too many ", what, ": ", withCommas(amount),
                                     ", and the limit is ", withCommas(most)));
}

uint64_t TensorSpec::bytes() const {
  const auto times = [](uint64_t left, uint64_t right) {
    uint64_t product = 0;
    return c10::mul_overflows(left, right, &product) ? kSaturated : product;
  };
  uint64_t elements = 1;
  bool isEmpty = false;
  for (const int64_t size : shape) {
    isEmpty |= size == 0;
    if (size != 0) elements = times(elements, static_cast<uint64_t>(size));
  }
  if (!isEmpty) return times(elements, c10::elementSize(dtype));
  // An empty tensor passes the limit on bytes, but its strides must still fit in 64 bits.
  if (std::in_range<int64_t>(elements)) return 0;
  throw std::invalid_argument(
      concat("the payload has a tensor of an impossible shape: ", c10::IntArrayRef(shape)));
}

void checkSize(uint64_t metadataBytes, c10::ArrayRef<TensorSpec> specs, uint64_t maxBytes) {
  kMetadataBytes.check(metadataBytes);
  uint64_t total = metadataBytes;
  for (const TensorSpec& spec : specs) total += std::min(spec.bytes(), kSaturated - total);
  Limit{"bytes", maxBytes}.check(total);
}

Types& types() {
  static auto* const instance = new Types;
  return *instance;
}

}  // namespace multiworld::python::payload
