#include "transport/tcp/tcp_link.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace multiworld::transport {
namespace {

constexpr size_t kBufferSize = 256 * kKiB;

// The most that one call moves. The reader then starts on the first part while it is in cache.
constexpr size_t kMostPerCall = 256 * kKiB;

// Reads from this size up go straight to their destination.
constexpr size_t kDirectRead = 8 * kKiB;

}  // namespace

TcpLink::TcpLink(Fd socket)
    : buffer_(std::make_unique_for_overwrite<std::byte[]>(kBufferSize)), staged_(buffer_.get(), 0) {
  socket_ = std::move(socket);
}

size_t TcpLink::write(ConstBytes head, ConstBytes body) {
  if (!writable_ || writeEnded_) return 0;
  const std::array parts{head, body.first(std::min(body.size(), kMostPerCall - head.size()))};
  const Moved sent = sendSome(socket_, parts);
  writeEnded_ = !sent;
  writable_ = sent > 0;
  written_ += sent.value_or(0);
  return sent.value_or(0);
}

size_t TcpLink::receive(Bytes into) {
  if (!readable_ || readEnded_) return 0;
  const Moved got = receiveSome(socket_, into);
  readEnded_ = !got;
  // A short read has emptied the socket, but no further event will come for an EOF behind it.
  readable_ = got == into.size() || hungUp_;
  read_ += got.value_or(0);
  return got.value_or(0);
}

void TcpLink::stage(size_t most) {
  const size_t kept = staged_.size();
  std::memmove(buffer_.get(), staged_.data(), kept);
  staged_ = {buffer_.get(), kept + receive({buffer_.get() + kept, most - kept})};
}

size_t TcpLink::read(Bytes into) {
  if (staged_.empty()) {
    if (into.size() >= kDirectRead) return receive(into.first(std::min(into.size(), kMostPerCall)));
    stage(kDirectRead);
  }
  const size_t count = std::min(into.size(), staged_.size());
  std::memcpy(into.data(), staged_.data(), count);
  consume(count);
  return count;
}

ConstBytes TcpLink::peek(size_t element) {
  if (staged_.size() < element) stage(kBufferSize);
  return staged_.size() < element ? ConstBytes() : staged_;
}

void TcpLink::consume(size_t count) {
  staged_ = staged_.subspan(count);
}

void TcpLink::onEvents(uint32_t events) {
  hungUp_ = hungUp_ || (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
  readable_ = readable_ || hungUp_ || (events & EPOLLIN) != 0;
  writable_ = writable_ || (events & EPOLLOUT) != 0;
  writeEnded_ = writeEnded_ || hungUp_;  // Members never close one direction alone.
}

}  // namespace multiworld::transport
