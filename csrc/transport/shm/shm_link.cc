#include "transport/shm/shm_link.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <cstring>

#include "io/socket.h"
#include "transport/copy.h"

namespace multiworld::transport {
namespace {

// A call returns after this much, so that an exchange reads while the data is still in cache.
constexpr size_t kBurst = 128 * kKiB;

// Below this, the system call and the wait for the peer cost more than the copy that they save.
// Beyond the cache, the rings' streaming copies beat the kernel's.
constexpr size_t kSmallestLoan = 48 * kKiB;

struct Direction {
  RingHeader ring;
  CmaHeader loans;
};
static_assert(2 * sizeof(Direction) <= ShmLink::kHeaderBytes);

Direction& directionOf(const SharedMemory& memory, int index) {
  return reinterpret_cast<Direction*>(memory.bytes().data())[index];
}

RingSide sideOf(RingSide::Role role, const SharedMemory& memory, int index, int peer) {
  return {role, directionOf(memory, index).ring, memory.bytes().subspan(ShmLink::kHeaderBytes),
          index, peer};
}

// The kernel's word for it, in this process's own numbering.
pid_t processBehind(const Fd& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length);
  return peer.pid;
}

}  // namespace

ShmLink::ShmLink(int peer, Fd socket, SharedMemory memory, bool first)
    : memory_(std::move(memory)),
      out_(sideOf(RingSide::Role::kWriter, memory_, first ? 0 : 1, peer)),
      in_(sideOf(RingSide::Role::kReader, memory_, first ? 1 : 0, peer)),
      cmaSender_(directionOf(memory_, first ? 0 : 1).loans, peer),
      cmaReceiver_(directionOf(memory_, first ? 1 : 0).loans, processBehind(socket)) {
  socket_ = std::move(socket);
}

// Each chunk is published as it fills, so that the two ends copy at the same time.
size_t ShmLink::write(ConstBytes head, ConstBytes body) {
  if (writeEnded_) return 0;
  // In an exchange a writer can be one ring ahead of its reading, but not two.
  const bool isOneWay = written_ - writtenAtLastRead_ > 2 * kRingSlots * out_.chunkSize();
  size_t total = 0;
  while (!(head.empty() && body.empty())) {
    ConstBytes& part = head.empty() ? body : head;
    const Bytes room = out_.next(part.size());
    if (room.empty()) break;
    if (isOneWay) {
      copyToReader(room.data(), part.first(room.size()), part.size());
    } else {
      std::memcpy(room.data(), part.data(), room.size());
    }
    out_.advance(room.size());
    part = part.subspan(room.size());
    total += room.size();
    if (out_.offset() != 0) continue;
    wakeIf(out_.publish());
    if (total >= kBurst) break;
  }
  if (total > 0 && out_.offset() != 0) wakeIf(out_.publish());
  written_ += total;
  return total;
}

size_t ShmLink::lend(ConstBytes head, ConstBytes body) {
  if (cmaSender_.isOpen()) {
    const size_t count = cmaSender_.collect();
    written_ += count;
    if (count > 0 || cmaSender_.isOpen()) return count;
  }
  const bool pays = body.size() >= kSmallestLoan && body.size() <= kBeyondCache;
  if (!pays || cmaSender_.isRefused()) return write(head, body);
  const size_t count = write(head, {});
  if (count == head.size() && !writeEnded_) {
    cmaSender_.lend(body);
    wakeIf(out_.takeSleeper());
  }
  return count;
}

size_t ShmLink::read(Bytes into) {
  size_t total = 0;
  while (total < std::min(into.size(), kBurst)) {
    const size_t remaining = into.size() - total;
    const Bytes piece = in_.next(remaining);
    if (piece.empty()) break;
    copyPiece(into.data() + total, piece, remaining);
    consume(piece.size());
    total += piece.size();
  }
  if (total == 0) total = borrow(into);
  if (total == 0) readEnded_ = writeEnded_;
  return total;
}

size_t ShmLink::borrow(Bytes into) {
  const size_t offered = cmaReceiver_.offered();
  if (offered == 0 || in_.usable(1) > 0) return 0;
  const size_t count = cmaReceiver_.take(into, offered);
  read_ += count;
  wakeIf(in_.takeSleeper());
  return count;
}

ConstBytes ShmLink::peek(size_t element) {
  if (in_.usable(element) < element) {
    if (cmaReceiver_.offered() > 0 && in_.usable(element) < element) {
      cmaReceiver_.refuse();  // Lent bytes cannot be shown where they lie.
      wakeIf(in_.takeSleeper());
    }
    readEnded_ = writeEnded_;
    return {};
  }
  if (const Bytes piece = in_.next(in_.chunkSize()); piece.size() >= element) return piece;
  for (size_t i = 0; i < element; ++i) straddler_.at(i) = in_.at(i);
  return {straddler_.data(), element};
}

void ShmLink::consume(size_t count) {
  writtenAtLastRead_ = written_;
  read_ += count;
  if (const size_t rest = in_.chunkSize() - in_.offset(); count >= rest) {
    in_.advance(rest);
    count -= rest;
    in_.passChunkTo(out_);
    wakeIf(in_.publish());
  }
  in_.advance(count);
}

void ShmLink::wakeIf(bool asleep) {
  if (!asleep) return;
  const std::byte bell{};
  const std::array parts{ConstBytes(&bell, 1)};
  sendSome(socket_, parts);  // If it fails, the peer has rings pending or is gone.
}

void ShmLink::expect(bool readable, bool writable) {
  if (readable) in_.announceSleep();
  if (writable) out_.announceSleep();
}

void ShmLink::onEvents(uint32_t events) {
  // Each bell answers one announcement, so an honest peer leaves only a few here.
  std::array<std::byte, 256> bells{};
  if (!receiveSome(socket_, bells) || (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0) {
    writeEnded_ = true;
  }
}

}  // namespace multiworld::transport
