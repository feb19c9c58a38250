#pragma once

// Checks of c10d's arguments that do not depend on the operation. They throw
// std::invalid_argument.

#include <ATen/core/Tensor.h>

#include <stdexcept>
#include <vector>

#include "base/text.h"
#include "transport/message.h"

namespace multiworld::arguments {

// c10d passes lists, with one element per GPU of the process. This returns the only element.
template <typename T>
T& only(std::vector<T>& list) {
  if (list.size() == 1) return list[0];
  throw std::invalid_argument(concat("expected one tensor or list of tensors, not ", list.size()));
}

inline void requireSameLength(size_t outputs, size_t inputs) {
  if (outputs == inputs) return;
  throw std::invalid_argument(concat("there are ", inputs, " inputs but ", outputs, " outputs"));
}

// The number of tags that are reserved for channels, starting at transport::kLowestUserTag.
inline constexpr int kChannelTags = 64;

inline void requireFreeTag(int tag) {
  if (tag >= transport::kLowestUserTag + kChannelTags) return;
  throw std::invalid_argument(concat("tag ", tag, " is reserved"));
}

// The tensor that the root of a broadcast sends.
inline const at::Tensor& rootTensor(c10::ArrayRef<at::Tensor> tensors, int64_t index) {
  if (index >= 0 && index < std::ssize(tensors)) return tensors[index];
  throw std::invalid_argument(
      concat("invalid root tensor: ", index, " is no index into a list of ", tensors.size()));
}

inline std::vector<at::Tensor> flattened(const std::vector<std::vector<at::Tensor>>& lists) {
  std::vector<at::Tensor> all;
  for (const auto& list : lists) all.insert(all.end(), list.begin(), list.end());
  return all;
}

}  // namespace multiworld::arguments
