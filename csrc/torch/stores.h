#pragma once

#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "base/thread.h"
#include "store/store.h"

namespace multiworld {

// A store, and the local IP address at which the store's other clients can reach this process.
struct StoreEndpoint {
  std::shared_ptr<store::Store> store;
  std::string ip;
};

// If `store` is torch's FileStore, possibly inside PrefixStores, returns an equivalent store that
// uses our FileStore. Otherwise returns `store`.
c10::intrusive_ptr<c10d::Store> withOwnFileStore(c10::intrusive_ptr<c10d::Store> store);

// Bounds the DNS lookups of a join.
struct LookupLimit {
  Time deadline;
  Interrupt interrupt;
};

// Adapts a c10d store. The IP address is that of `interface`, or if that is empty, that of the
// route to the store. Throws JoinError if there is no such route.
StoreEndpoint openStore(c10::intrusive_ptr<c10d::Store> store, const std::string& interface,
                        const LookupLimit& limit);

// Like the above, for a TCP address. With `mayHost`, the join starts a TCPStore server if nothing
// listens there. The server binds only that address, and stops with the last world of this process
// that hosts it.
StoreEndpoint openStore(const std::string& host, uint16_t port, bool mayHost,
                        const std::string& interface, const LookupLimit& limit);

}  // namespace multiworld
