#pragma once

#include "base/text.h"
#include "transport/shm/shm_link.h"
#include "transport/transport.h"

namespace multiworld::transport {

// Links two members of one host. The dialer allocates the link's shared memory and passes its
// descriptor over a Unix socket. The code is the size of that memory.
class ShmTransport final : public Transport {
 public:
  // The Unix socket on which a process accepts links, for all its members.
  static Address addressOf(uint64_t process) {
    return Address::abstract(concat("multiworld/", std::hex, process));
  }

  std::string_view name() const override { return ShmLink::kKind; }
  std::shared_ptr<net::Listener::ListenSocket> listen(net::Listener& listener,
                                                      MemberInfo& self) const override;
  void prepareToOffer() const override;
  std::optional<Offer> offer(const View& view, int rank, int peer) const override;
  LinkFactory accept(int peer, uint32_t code, const Fd& descriptor) const override;
};

}  // namespace multiworld::transport
