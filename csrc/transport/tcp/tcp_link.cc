#include "transport/tcp/tcp_link.h"

#include <sys/epoll.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "base/timing.h"

namespace multiworld::transport {
namespace {

constexpr size_t kBufferSize = 256 * kKiB;

// Limiting each call lets the reader start on the first part while that is still in cache.
constexpr size_t kMaxBytesPerCall = 256 * kKiB;

// Reads of at least this size bypass the link's buffer.
constexpr size_t kMinDirectRead = 8 * kKiB;

// Window probes are more frequent than keepalive probes, because a link that turns to them may have
// been silent for some time already.
constexpr int kWindowProbesPerTimeout = 10;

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

bool TcpLink::keepAlive(Duration timeout) {
  timeout_ = timeout;
  setKeepalivePeriod(socket_,
                     std::min(timeout / DeadLinkDetector::kProbesPerTimeout, kKeepalivePeriod));
  return true;
}

bool TcpLink::checkAlive() {
  const std::optional<TcpStatus> status = tcpStatusOf(socket_);
  if (!status) return true;
  // An end that awaits the peer's window sends no keepalive probes, and its window probes back off
  // to two minutes. The peer's keepalive probes cover for it, unless the peer awaits this end's
  // window too. Only then is the backoff limited, since a limit also makes the kernel give up
  // sooner on the data of a process that has exited.
  if (!status->awaitsWindow) {
    restoreRetryDelay();
  } else if (!usualRetryDelay_ && hasUnreadInput(socket_)) {
    usualRetryDelay_ = exchangeMaxRetryDelay(socket_, timeout_ / kWindowProbesPerTimeout);
  }
  return detector_.check(*status);
}

void TcpLink::restoreRetryDelay() {
  if (const auto usual = std::exchange(usualRetryDelay_, std::nullopt)) {
    exchangeMaxRetryDelay(socket_, *usual);
  }
}

void TcpLink::onPeerLeft(Duration timeout) {
  restoreRetryDelay();
  closeIfUnanswered(socket_, timeout);
}

Fd TcpLink::releaseUnflushed() {
  restoreRetryDelay();
  return std::move(socket_);
}

}  // namespace multiworld::transport
