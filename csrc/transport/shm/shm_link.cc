#include "transport/shm/shm_link.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include "io/socket.h"
#include "transport/copy.h"

namespace multiworld::transport {
namespace {

// A read or write returns after this much, so that in two-way traffic data is read while in cache.
constexpr size_t kMaxBurst = 128 * kKiB;

// Below this size, CMA's system call and the wait for the peer cost more than the copy they save.
// Above kCacheBypassBytes, the ring's non-temporal copies are faster than the kernel's copy.
constexpr size_t kMinCmaBytes = 48 * kKiB;

// A shorter copy is too quick to time.
constexpr size_t kMinTimedBytes = 4 * kKiB;

struct Direction {
  RingHeader ring;
  CmaHeader cma;
};
static_assert(2 * sizeof(Direction) <= ShmLink::kHeaderBytes);

Direction& directionOf(const SharedMemory& memory, int index) {
  return reinterpret_cast<Direction*>(memory.bytes().data())[index];
}

RingSide sideOf(RingSide::Role role, const SharedMemory& memory, int index, int peer) {
  return {role, directionOf(memory, index).ring, memory.bytes().subspan(ShmLink::kHeaderBytes),
          index, peer};
}

// The peer's process id according to the kernel, in this process's PID namespace.
pid_t peerPid(const Fd& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length);
  return peer.pid;
}

}  // namespace

ShmLink::ShmLink(int peer, Fd socket, SharedMemory memory, bool isDialer)
    : memory_(std::move(memory)),
      out_(sideOf(RingSide::Role::kWriter, memory_, isDialer ? 0 : 1, peer)),
      in_(sideOf(RingSide::Role::kReader, memory_, isDialer ? 1 : 0, peer)),
      cmaSender_(directionOf(memory_, isDialer ? 0 : 1).cma, peer),
      cmaReceiver_(directionOf(memory_, isDialer ? 1 : 0).cma, peerPid(socket)) {
  socket_ = std::move(socket);
}

// Each chunk is published as it fills, so that the two ends copy at the same time.
size_t ShmLink::write(ConstBytes head, ConstBytes body) {
  if (writeEnded_) return 0;
  // In two-way traffic, writes may run one ring ahead of reads, but never two.
  const bool isOneWay = written_ - writtenAtLastSwap_ > 2 * kRingSlots * out_.chunkSize();
  size_t total = 0;
  while (!(head.empty() && body.empty())) {
    ConstBytes& part = head.empty() ? body : head;
    const Bytes room = out_.next(part.size());
    if (room.empty()) break;
    if (isOneWay && room.size() >= kMinTimedBytes) {
      copyOneWay(room.data(), part.first(room.size()), part.size());
    } else {
      copyCached(room.data(), part.first(room.size()), part.size());
    }
    out_.advance(room.size());
    part = part.subspan(room.size());
    total += room.size();
    if (out_.offset() != 0) continue;
    wakeIf(out_.publish());
    if (total >= kMaxBurst) break;
  }
  if (total > 0 && out_.offset() != 0) wakeIf(out_.publish());
  written_ += total;
  return total;
}

void ShmLink::copyOneWay(std::byte* to, ConstBytes piece, size_t remaining) {
  const bool nonTemporal = storePolicy_.nextIsNonTemporal();
  const Time start = Clock::now();
  nonTemporal ? copyNonTemporal(to, piece) : copyCached(to, piece, remaining);
  storePolicy_.onCopy(nonTemporal, piece.size(), Clock::now() - start);
}

size_t ShmLink::writeZeroCopy(ConstBytes head, ConstBytes body) {
  if (cmaSender_.isPending()) {
    const size_t count = cmaSender_.collect();
    written_ += count;
    if (count > 0 || cmaSender_.isPending()) return count;
  }
  const bool useCma = body.size() >= kMinCmaBytes && body.size() <= kCacheBypassBytes;
  if (!useCma || cmaSender_.isRefused()) return write(head, body);
  const size_t count = write(head, {});
  if (count == head.size() && !writeEnded_) {
    cmaSender_.post(body);
    wakeIf(out_.clearPeerAsleep());
  }
  return count;
}

size_t ShmLink::read(Bytes into) {
  size_t total = 0;
  while (total < std::min(into.size(), kMaxBurst)) {
    const size_t remaining = into.size() - total;
    const Bytes piece = in_.next(remaining);
    if (piece.empty()) break;
    copyToBuffer(into.data() + total, piece, remaining);
    consume(piece.size());
    total += piece.size();
  }
  if (total == 0) total = readCma(into);
  if (total == 0) readEnded_ = writeEnded_;
  return total;
}

size_t ShmLink::readCma(Bytes into) {
  const size_t available = cmaReceiver_.available();
  if (available == 0 || in_.usable(1) > 0) return 0;
  const size_t count = cmaReceiver_.read(into, available);
  read_ += count;
  wakeIf(in_.clearPeerAsleep());
  return count;
}

ConstBytes ShmLink::peek(size_t element) {
  if (in_.usable(element) < element) {
    if (cmaReceiver_.available() > 0 && in_.usable(element) < element) {
      cmaReceiver_.refuse();  // peek() cannot point into another process.
      wakeIf(in_.clearPeerAsleep());
    }
    readEnded_ = writeEnded_;
    return {};
  }
  if (const Bytes piece = in_.next(in_.chunkSize()); piece.size() >= element) return piece;
  for (size_t i = 0; i < element; ++i) splitElement_.at(i) = in_.at(i);
  return {splitElement_.data(), element};
}

void ShmLink::consume(size_t count) {
  read_ += count;
  if (const size_t rest = in_.chunkSize() - in_.offset(); count >= rest) {
    in_.advance(rest);
    count -= rest;
    in_.swapChunkWith(out_);
    writtenAtLastSwap_ = written_;
    wakeIf(in_.publish());
  }
  in_.advance(count);
}

void ShmLink::wakeIf(bool asleep) {
  owesWakeup_ |= asleep;
  if (!owesWakeup_ || isCorked_) return;
  owesWakeup_ = false;
  const std::byte wakeup{};
  const std::array parts{ConstBytes(&wakeup, 1)};
  sendSome(socket_, parts);  // If this fails, the peer has wake-ups pending or is gone.
}

void ShmLink::setCorked(bool corked) {
  isCorked_ = corked;
  wakeIf(false);
}

void ShmLink::requestWakeup(bool readable, bool writable) {
  if (readable) in_.setAsleep();
  if (writable) out_.setAsleep();
}

void ShmLink::onEvents(uint32_t events) {
  // The peer sends one byte per request for a wake-up, so one read drains the socket.
  std::array<std::byte, 256> wakeups{};
  if (!receiveSome(socket_, wakeups) || (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0) {
    writeEnded_ = true;
  }
}

}  // namespace multiworld::transport
