#include "nccl/connections.h"

#include <algorithm>
#include <bit>

namespace multiworld::nccl {
namespace {

using Need = Connections::Need;

// Calls `visit(key, need)` for each connection that `kernel` uses. `need` is the prediction for the
// case that `key` has not been seen before.
void forEachConnection(const Kernel& kernel, const auto& visit) {
  constexpr uint64_t kTransfer = uint64_t{1} << 63;
  const auto visitTransfer = [&visit](const Transfer& transfer) {
    if (transfer.buffer.empty()) return;  // Empty transfers are not passed to NCCL.
    visit(kTransfer | (2 * transfer.peer + (transfer.outgoing ? 1 : 0)), Need::kLikely);
  };

  uint64_t bytes = 0;  // NCCL picks the algorithm by the total size of a group's collectives.
  for (const size_t index : kernel.requestIndices) {
    const Request& request = kernel.task.requests[index];
    if (const auto* transfer = std::get_if<Transfer>(&request)) {
      visitTransfer(*transfer);
      continue;
    }
    const auto& [call, flat, factor] = std::get<Collective>(request);
    const std::vector<Transfer> transfers = transfersOf(call);
    std::ranges::for_each(transfers, visitTransfer);
    const uint64_t size = collectives::Signature::of(call).count * sizeOf(call.dtype);
    if (!transfers.empty() || size == 0) continue;

    bytes += size;
    const auto field = [](auto value, int byte) {
      return static_cast<uint64_t>(value) << 8 * byte;
    };
    const uint64_t kind = field(call.kind, 0) | field(flat, 1);
    visit(kind, Need::kLikely);
    visit(kind | field(call.dtype, 2) | field(call.reduction, 3) | field(factor.has_value(), 4) |
              field(std::bit_width(bytes), 5),
          Need::kUnlikely);
  }
}

}  // namespace

Need Connections::needOf(const Kernel& kernel) const {
  Need highest = Need::kNone;
  forEachConnection(kernel, [&](uint64_t key, Need need) {
    if (!established_.contains(key)) highest = std::max(highest, need);
  });
  return highest;
}

void Connections::add(const Kernel& kernel) {
  forEachConnection(kernel, [this](uint64_t key, Need /*need*/) { established_.insert(key); });
}

}  // namespace multiworld::nccl
