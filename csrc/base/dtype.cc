#include "base/dtype.h"

#include <array>

namespace multiworld {
namespace {

struct Traits {
  std::string_view name;
  size_t size;
};

constexpr std::array<Traits, static_cast<size_t>(DType::kCount)> kTraits = {{
    {"bool", 1},          {"int8", 1},        {"int16", 2},           {"int32", 4},
    {"int64", 8},         {"uint8", 1},       {"uint16", 2},          {"uint32", 4},
    {"uint64", 8},        {"float16", 2},     {"bfloat16", 2},        {"float32", 4},
    {"float64", 8},       {"complex32", 4},   {"complex64", 8},       {"complex128", 16},
    {"float8_e4m3fn", 1}, {"float8_e5m2", 1}, {"float8_e4m3fnuz", 1}, {"float8_e5m2fnuz", 1},
    {"opaque bytes", 1},
}};

const Traits& traitsOf(DType dtype) {
  return kTraits.at(static_cast<size_t>(dtype < DType::kCount ? dtype : DType::kOpaque));
}

}  // namespace

size_t sizeOf(DType dtype) {
  return traitsOf(dtype).size;
}

std::string_view nameOf(DType dtype) {
  return traitsOf(dtype).name;
}

std::string_view nameOf(Reduction reduction) {
  constexpr std::array<std::string_view, static_cast<size_t>(Reduction::kCount)> kNames = {
      "none", "SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"};
  return reduction < Reduction::kCount ? kNames.at(static_cast<size_t>(reduction)) : "unknown";
}

}  // namespace multiworld
