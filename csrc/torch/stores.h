#pragma once

#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "net/local_address.h"
#include "store/store.h"

namespace multiworld {

// A store, and the local address at which the store's other clients can reach this process.
struct StoreEndpoint {
  std::shared_ptr<store::Store> store;
  net::LocalAddress local;
};

// If `store` is torch's FileStore, possibly inside PrefixStores, returns an equivalent store that
// uses our FileStore. Otherwise returns `store`.
c10::intrusive_ptr<c10d::Store> withOwnFileStore(c10::intrusive_ptr<c10d::Store> store);

// Adapts a c10d store. Throws what net::chooseLocalAddress throws.
StoreEndpoint openStore(c10::intrusive_ptr<c10d::Store> store, const net::NetworkSettings& settings,
                        const net::LookupLimit& limit);

// Like the above, for a TCP address. With `mayHost`, the join starts a TCPStore server if nothing
// listens there. The server stops with the last world of this process that hosts it.
StoreEndpoint openStore(const std::string& host, uint16_t port, bool mayHost,
                        const net::NetworkSettings& settings, const net::LookupLimit& limit);

}  // namespace multiworld
