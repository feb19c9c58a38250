// The only file outside a transport's own folder that names it.

#include <array>

#include "transport/shm/shm_transport.h"
#include "transport/tcp/tcp_transport.h"

namespace multiworld::transport {

Transports registry() {
  // Never destroyed, because the control thread still runs while the process exits.
  static const auto kAll = std::to_array<const Transport*>({
      new ShmTransport,
      new TcpTransport,  // Last: it makes an offer to every peer.
  });
  return kAll;
}

}  // namespace multiworld::transport
