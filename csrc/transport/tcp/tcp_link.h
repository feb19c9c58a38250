#pragma once

#include <memory>
#include <optional>

#include "io/socket.h"
#include "transport/link.h"
#include "transport/tcp/dead_link_detector.h"

namespace multiworld::transport {

// A link over a TCP socket. Once a read or write would block, the link makes no further system call
// in that direction until onEvents() reports the socket ready.
class TcpLink final : public Link {
 public:
  static constexpr std::string_view kKind = "tcp";

  explicit TcpLink(Fd socket);

  std::string_view kind() const override { return kKind; }
  size_t write(ConstBytes head, ConstBytes body) override;
  size_t read(Bytes into) override;
  ConstBytes peek(size_t element) override;
  void consume(size_t count) override;
  void onEvents(uint32_t events) override;
  bool needsPolling() const override { return true; }
  bool keepAlive(Duration timeout) override;
  bool checkAlive() override;
  void onPeerLeft(Duration timeout) override;
  Fd releaseUnflushed() override;

 private:
  size_t receive(Bytes into);
  void fillBuffer(size_t limit);
  void restoreRetryDelay();

  // Holds the bytes for peek(), and lets one system call read a header together with a small body.
  const std::unique_ptr<std::byte[]> buffer_;
  Bytes buffered_;  // The unread part of buffer_.
  bool readable_ = true;
  bool writable_ = true;
  bool hungUp_ = false;

  Duration timeout_{};  // From keepAlive().
  DeadLinkDetector detector_;
  std::optional<Duration> usualRetryDelay_;  // Set while the socket has a shorter one.
};

}  // namespace multiworld::transport
