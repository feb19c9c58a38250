// One call, or the sends and receives of one batch, behave as if all inputs were read before any
// output is written, or else throw before anything is sent:
//
//   - An input that overlaps an output of the same operation gives the correct result.
//   - A tensor that all_reduce_coalesced lists twice is reduced once.
//   - A batch may send from and receive into the same memory, except over NCCL.
//   - Two outputs must not overlap, and one operation of a coalesced call must not write what
//     another reads.

#include "torch/access.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "base/text.h"

namespace multiworld {
namespace {

// The linear equation sum(stride[i] * x[i]) == distance, in which each x[i] is a bounded integer.
// Two views share a byte if some difference of their indices solves it.
class IndexEquation {
 public:
  void add(int64_t stride, int64_t lowest, int64_t highest) {
    if (stride == 0) return;
    auto& [low, high] = bounds_[stride];
    low += lowest;
    high += highest;
  }

  // Views of one dense tensor take a few steps per dimension. If a contrived layout takes more than
  // kMaxSteps, the answer is yes, so that the call is refused.
  bool hasSolution(int64_t distance) {
    Term sum;
    for (const auto& [stride, bounds] : bounds_) {
      terms_.push_back(
          {stride, bounds.first, bounds.second, sum.restLow, sum.restHigh, sum.divisor});
      sum.restLow += stride * bounds.first;
      sum.restHigh += stride * bounds.second;
      if (bounds.first != 0 || bounds.second != 0) sum.divisor = std::gcd(sum.divisor, stride);
      terms_.back().divisor = sum.divisor;
    }
    return solve(terms_.size(), distance);
  }

 private:
  static constexpr int kMaxSteps = 1 << 24;

  struct Term {
    int64_t stride = 0;
    int64_t low = 0;
    int64_t high = 0;
    int64_t restLow = 0;  // The least and the most that the terms with smaller strides add.
    int64_t restHigh = 0;
    int64_t divisor = 0;  // Divides every sum of this term and those with smaller strides.
  };

  // Solves for the first `count` terms. Tries each value of the term with the largest stride whose
  // remainder is within the range of the other terms.
  bool solve(size_t count, int64_t distance) {  // NOLINT(misc-no-recursion)
    if (count == 0) return distance == 0;
    const Term& term = terms_[count - 1];
    if (term.divisor != 0 && distance % term.divisor != 0) return false;
    const int64_t last = std::min(term.high, (distance - term.restLow) / term.stride);
    for (int64_t x = std::max(term.low, (distance - term.restHigh) / term.stride); x <= last; ++x) {
      if (++steps_ > kMaxSteps || solve(count - 1, distance - x * term.stride)) return true;
    }
    return false;
  }

  std::map<int64_t, std::pair<int64_t, int64_t>> bounds_;  // By stride.
  std::vector<Term> terms_;
  int steps_ = 0;
};

bool shareAByte(const Access& first, const Access& second) {
  if (first.sizes.empty() && second.sizes.empty()) return true;
  IndexEquation equation;
  for (const Access* access : {&first, &second}) {
    const auto add = [&](int64_t stride, int64_t size) {
      access == &first ? equation.add(stride, 0, size - 1) : equation.add(stride, 1 - size, 0);
    };
    add(1, access->sizes.empty() ? std::ssize(access->extent.memory) : access->itemSize);
    for (size_t i = 0; i < access->sizes.size(); ++i) add(access->strides[i], access->sizes[i]);
  }
  return equation.hasSolution(second.extent.memory.data() - first.extent.memory.data());
}

}  // namespace

Access::Access(const at::Tensor& tensor, bool written)
    : storage(tensor.storage()), itemSize(tensor.element_size()) {
  size_t bytes = tensor.nbytes();
  if (!tensor.is_non_overlapping_and_dense()) {
    bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), itemSize);
    sizes.assign(tensor.sizes().begin(), tensor.sizes().end());
    for (const int64_t stride : tensor.strides()) strides.push_back(stride * itemSize);
  }
  if (bytes > 0 && storage.data() == nullptr) {
    throw std::invalid_argument("a tensor has no memory: its storage is empty or was freed");
  }
  const size_t needed = bytes == 0 ? 0 : tensor.storage_offset() * itemSize + bytes;
  if (needed > storage.nbytes()) {
    throw std::invalid_argument(concat("a tensor needs ", needed, " bytes of its storage, which ",
                                       "has been resized to ", storage.nbytes()));
  }
  // data_ptr() gives a lazy clone its own memory, so `base` must be read afterwards.
  extent = {{static_cast<std::byte*>(tensor.data_ptr()), bytes}, written};
  base = storage.data();
}

// Looks for two indices with the same address, trying each dimension as the first that differs.
bool overlapsItself(const Access& access) {
  const auto& sizes = access.sizes;
  for (size_t first = 0; first < sizes.size(); ++first) {
    if (sizes[first] < 2) continue;
    IndexEquation equation;
    equation.add(access.strides[first], 1, sizes[first] - 1);
    for (size_t i = first + 1; i < sizes.size(); ++i) {
      equation.add(access.strides[i], 1 - sizes[i], sizes[i] - 1);
    }
    if (equation.hasSolution(0)) return true;
  }
  return false;
}

void forEachConflict(std::vector<Operand> operands,
                     c10::function_ref<void(const Operand&, const Operand&)> report) {
  const auto memoryOf = [](const Operand& operand) { return operand.access->extent.memory; };
  std::erase_if(operands, [&](const Operand& operand) { return memoryOf(operand).empty(); });
  std::ranges::sort(operands, {}, [&](const Operand& operand) { return memoryOf(operand).data(); });
  for (auto first = operands.begin(); first != operands.end(); ++first) {
    for (auto second = first + 1;
         second != operands.end() && overlap(memoryOf(*first), memoryOf(*second)); ++second) {
      const bool isWritten = first->access->extent.written || second->access->extent.written;
      if (isWritten && shareAByte(*first->access, *second->access)) report(*first, *second);
    }
  }
}

}  // namespace multiworld
