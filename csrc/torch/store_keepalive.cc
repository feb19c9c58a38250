#include "torch/store_keepalive.h"

#include <map>
#include <mutex>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/per_process.h"
#include "io/socket.h"

namespace multiworld {

std::shared_ptr<void> keepStoreAlive(const c10d::Store* store) {
  const auto* tcpStore = dynamic_cast<const c10d::TCPStore*>(store);
  if (tcpStore == nullptr) return nullptr;
  struct Searched {
    std::mutex mutex;
    std::map<const c10d::Store*, std::weak_ptr<void>> stores;
  };
  Searched* const searched = perProcess<Searched>;
  std::unique_lock lock(searched->mutex);
  std::erase_if(searched->stores, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<void> token = searched->stores[store].lock();
  if (token) return token;
  searched->stores[store] = token = std::make_shared<char>();
  lock.unlock();  // Resolving a name may block.
  // Torch hides the socket, so it is found by its peer's address.
  keepConnectionsAlive(Address::resolve(tcpStore->getHost(), tcpStore->getPort()));
  return token;
}

}  // namespace multiworld
