#pragma once

#include <memory>

#include "transport/link.h"

namespace multiworld::transport {

// A link over a TCP socket. It remembers when the socket ran dry or filled up, and makes no system
// call in that direction until onEvents says otherwise.
class TcpLink final : public Link {
 public:
  explicit TcpLink(Fd socket);

  std::string_view kind() const override { return "tcp"; }
  size_t write(ConstBytes head, ConstBytes body) override;
  size_t read(Bytes into) override;
  ConstBytes peek(size_t element) override;
  void consume(size_t count) override;
  void onEvents(uint32_t events) override;

 private:
  size_t receive(Bytes into);
  void stage(size_t most);

  // Holds what is to be reduced, and lets a header and a small body come in one system call.
  const std::unique_ptr<std::byte[]> buffer_;
  Bytes staged_;  // The unread part of buffer_.
  bool readable_ = true;
  bool writable_ = true;
  bool hungUp_ = false;
};

}  // namespace multiworld::transport
