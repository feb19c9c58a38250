#include "transport/shm_link.h"

#include <sys/epoll.h>

#include <cstring>

#include "io/socket.h"

namespace multiworld::transport {
namespace {

constexpr size_t kHeaderPage = 4 * kKiB;
static_assert(2 * sizeof(RingHeader) <= kHeaderPage);

// Progress is published after each piece, so that the two ends copy at the same time.
constexpr size_t kPiece = 32 * kKiB;

// A call returns after this much, so that an exchange reads while the data is still in cache.
constexpr size_t kBurst = 128 * kKiB;

RingHeader& headerOf(const SharedMemory& memory, bool first) {
  return reinterpret_cast<RingHeader*>(memory.bytes().data())[first ? 0 : 1];
}

Bytes ringOf(const SharedMemory& memory, bool first) {
  const Bytes both = memory.bytes().subspan(kHeaderPage);
  return first ? both.first(both.size() / 2) : both.last(both.size() / 2);
}

}  // namespace

ShmLink::ShmLink(int peer, Fd socket, SharedMemory memory, bool first)
    : memory_(std::move(memory)),
      out_(RingSide::writer(headerOf(memory_, first), ringOf(memory_, first), peer)),
      in_(RingSide::reader(headerOf(memory_, !first), ringOf(memory_, !first), peer)) {
  socket_ = std::move(socket);
}

size_t ShmLink::copyIn(ConstBytes bytes) {
  size_t done = 0;
  while (done < bytes.size()) {
    const Bytes room = out_.next(bytes.size() - done);
    if (room.empty()) break;
    std::memcpy(room.data(), bytes.data() + done, room.size());
    out_.advance(room.size());
    done += room.size();
  }
  return done;
}

size_t ShmLink::write(ConstBytes head, ConstBytes body) {
  if (writeEnded_) return 0;
  size_t total = copyIn(head);
  if (total < head.size()) body = {};
  for (size_t unpublished = total;; unpublished = 0) {
    const size_t count = copyIn(body.first(std::min(body.size(), kPiece)));
    body = body.subspan(count);
    total += count;
    if (unpublished + count > 0) publish(out_);
    if (count < kPiece || total >= kBurst) break;
  }
  written_ += total;
  return total;
}

size_t ShmLink::read(Bytes into) {
  size_t total = 0;
  while (total < std::min(into.size(), kBurst)) {
    const Bytes piece = in_.next(std::min(into.size() - total, kPiece));
    if (piece.empty()) break;
    std::memcpy(into.data() + total, piece.data(), piece.size());
    consume(piece.size());
    total += piece.size();
  }
  if (total == 0) readEnded_ = writeEnded_;
  return total;
}

ConstBytes ShmLink::peek(size_t element) {
  if (in_.usable(element) < element) {
    readEnded_ = writeEnded_;
    return {};
  }
  if (const Bytes piece = in_.next(kPiece); piece.size() >= element) return piece;
  for (size_t i = 0; i < element; ++i) straddler_.at(i) = in_.at(i);
  return {straddler_.data(), element};
}

void ShmLink::consume(size_t count) {
  in_.advance(count);
  read_ += count;
  publish(in_);
}

void ShmLink::publish(RingSide& side) {
  if (!side.publish()) return;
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
