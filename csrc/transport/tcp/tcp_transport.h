#pragma once

#include "transport/tcp/tcp_link.h"
#include "transport/transport.h"

namespace multiworld::transport {

// Sends the data over the handshake's own TCP connection. Its code is 0.
class TcpTransport final : public Transport {
 public:
  std::string_view name() const override { return TcpLink::kKind; }

  std::optional<Offer> offer(const View& view, int /*rank*/, int peer) const override {
    const MemberInfo& info = view.members[peer];
    return Offer{.address = Address::parse(info.ip, info.port), .makeLink = makeLink};
  }

  LinkFactory accept(int /*peer*/, uint32_t code, const Fd& /*descriptor*/) const override {
    return code == 0 ? makeLink : LinkFactory();
  }

 private:
  static std::unique_ptr<Link> makeLink(Fd socket) {
    return std::make_unique<TcpLink>(std::move(socket));
  }
};

}  // namespace multiworld::transport
