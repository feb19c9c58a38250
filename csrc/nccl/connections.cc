#include "nccl/connections.h"

#include <algorithm>
#include <bit>

namespace multiworld::nccl {
namespace {

using Need = Connections::Need;

// Calls `visit(key, need)` for each connection that `kernel` uses. `need` applies if the key is
// new.
void forEachConnection(const Kernel& kernel, const auto& visit) {
  constexpr uint64_t kTransfer = uint64_t{1} << 63;
  const auto visitTransfer = [&visit](const Transfer& transfer) {
    if (transfer.buffer.empty()) return;  // NCCL never sees it.
    visit(kTransfer | (2 * transfer.peer + (transfer.outgoing ? 1 : 0)), Need::kLikely);
  };

  uint64_t bytes = 0;  // NCCL chooses for a group's collectives together.
  for (const size_t index : kernel.entries) {
    const Request& entry = kernel.task.requests[index];
    if (const auto* transfer = std::get_if<Transfer>(&entry)) {
      visitTransfer(*transfer);
      continue;
    }
    const auto& [call, flat, factor] = std::get<Collective>(entry);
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
  Need most = Need::kNone;
  forEachConnection(kernel, [&](uint64_t key, Need need) {
    if (!made_.contains(key)) most = std::max(most, need);
  });
  return most;
}

void Connections::add(const Kernel& kernel) {
  forEachConnection(kernel, [this](uint64_t key, Need /*need*/) { made_.insert(key); });
}

}  // namespace multiworld::nccl
