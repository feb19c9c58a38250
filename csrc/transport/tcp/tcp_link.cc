#include "transport/tcp/tcp_link.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cstring>

namespace multiworld::transport {
namespace {

constexpr size_t kBufferSize = 256 * kKiB;

// Limiting each call lets the reader start on the first part while that is still in cache.
constexpr size_t kMaxBytesPerCall = 256 * kKiB;

// Reads of at least this size bypass the link's buffer.
constexpr size_t kMinDirectRead = 8 * kKiB;

}  // namespace

TcpLink::TcpLink(Fd socket)
    : buffer_(std::make_unique_for_overwrite<std::byte[]>(kBufferSize)),
      buffered_(buffer_.get(), 0) {
  socket_ = std::move(socket);
}

size_t TcpLink::write(ConstBytes head, ConstBytes body) {
  if (!writable_ || writeEnded_) return 0;
  const std::array parts{head, body.first(std::min(body.size(), kMaxBytesPerCall - head.size()))};
  const IoResult sent = sendSome(socket_, parts);
  writeEnded_ = !sent;
  writable_ = sent > 0;
  written_ += sent.value_or(0);
  return sent.value_or(0);
}

size_t TcpLink::receive(Bytes into) {
  if (!readable_ || readEnded_) return 0;
  const IoResult got = receiveSome(socket_, into);
  readEnded_ = !got;
  // A short read means that the socket is empty. After a hang-up, read again all the same: no
  // further event will report the EOF.
  readable_ = got == into.size() || hungUp_;
  read_ += got.value_or(0);
  return got.value_or(0);
}

void TcpLink::fillBuffer(size_t limit) {
  const size_t kept = buffered_.size();
  std::memmove(buffer_.get(), buffered_.data(), kept);
  buffered_ = {buffer_.get(), kept + receive({buffer_.get() + kept, limit - kept})};
}

size_t TcpLink::read(Bytes into) {
  if (buffered_.empty()) {
    if (into.size() >= kMinDirectRead)
      return receive(into.first(std::min(into.size(), kMaxBytesPerCall)));
    fillBuffer(kMinDirectRead);
  }
  const size_t count = std::min(into.size(), buffered_.size());
  std::memcpy(into.data(), buffered_.data(), count);
  consume(count);
  return count;
}

ConstBytes TcpLink::peek(size_t element) {
  if (buffered_.size() < element) fillBuffer(kBufferSize);
  return buffered_.size() < element ? ConstBytes() : buffered_;
}

void TcpLink::consume(size_t count) {
  buffered_ = buffered_.subspan(count);
}

void TcpLink::onEvents(uint32_t events) {
  hungUp_ = hungUp_ || (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
  readable_ = readable_ || hungUp_ || (events & EPOLLIN) != 0;
  writable_ = writable_ || (events & EPOLLOUT) != 0;
  writeEnded_ = writeEnded_ || hungUp_;  // Members never half-close a connection.
}

}  // namespace multiworld::transport
