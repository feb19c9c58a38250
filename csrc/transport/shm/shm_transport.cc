#include "transport/shm/shm_transport.h"

#include <algorithm>
#include <bit>

#include "base/log.h"
#include "base/text.h"
#include "io/seccomp.h"

namespace multiworld::transport {
namespace {

// Larger rings need fewer wake-ups, but a process has a link per world and peer. The rings
// therefore shrink as more members share a host.
constexpr size_t kMinRingBytes = 64 * kKiB;
constexpr size_t kMaxRingBytes = 512 * kKiB;
constexpr size_t kRingBudget = 4 * kMiB;

uint32_t sharedSizeFor(const View& view, uint64_t host) {
  const auto local = static_cast<size_t>(std::ranges::count(view.members, host, &MemberInfo::host));
  const size_t ring = std::clamp(std::bit_floor(kRingBudget / local), kMinRingBytes, kMaxRingBytes);
  return ShmLink::kHeaderBytes + 2 * ring;
}

bool isValidSharedSize(size_t bytes) {
  const size_t rings = bytes - ShmLink::kHeaderBytes;
  return rings >= 2 * kMinRingBytes && rings <= 2 * kMaxRingBytes && std::has_single_bit(rings);
}

void logFallback(const std::runtime_error& error) {
  logOnce("shared memory",
          concat("using TCP, which is slower, instead of shared memory: ", error.what()));
}

// Maps the memory now, while a failure can still fall back to the next transport.
LinkFactory mapLink(int peer, const Fd& file, size_t size, bool isDialer) {
  auto memory = std::make_shared<SharedMemory>(SharedMemory::map(file, size));
  return [=](Fd socket) {
    return std::make_unique<ShmLink>(peer, std::move(socket), std::move(*memory), isDialer);
  };
}

}  // namespace

std::shared_ptr<net::Listener::ListenSocket> ShmTransport::listen(net::Listener& listener,
                                                                  MemberInfo& self) const {
  if (!self.sharesMemory) return nullptr;
  try {
    return listener.listenSocket(addressOf(self.process));
  } catch (const std::runtime_error& error) {
    logFallback(error);
    self.sharesMemory = false;
    return nullptr;
  }
}

// offer() needs the result of this trial, which may fork.
void ShmTransport::prepareToOffer() const {
  tryOptionalCalls();
}

std::optional<Offer> ShmTransport::offer(const View& view, int rank, int peer) const {
  const MemberInfo& self = view.members[rank];
  const MemberInfo& other = view.members[peer];
  if (!self.sharesMemory || !other.sharesMemory || self.host != other.host) return std::nullopt;
  try {
    requireSafeToCall(OptionalCall::kCreateSharedMemory, "create shared memory");
    const uint32_t size = sharedSizeFor(view, self.host);
    Offer offer{addressOf(other.process), size, SharedMemory::allocate(size)};
    offer.makeLink = mapLink(peer, offer.descriptor, size, /*isDialer=*/true);
    return offer;
  } catch (const std::runtime_error& error) {
    logFallback(error);
    return std::nullopt;
  }
}

LinkFactory ShmTransport::accept(int peer, uint32_t code, const Fd& descriptor) const {
  if (!isValidSharedSize(code)) return nullptr;
  try {
    return mapLink(peer, descriptor, code, /*isDialer=*/false);
  } catch (const std::runtime_error& error) {
    logFallback(error);
    return nullptr;
  }
}

}  // namespace multiworld::transport
