#pragma once

#include <memory>
#include <string>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "base/thread.h"
#include "store/store.h"

namespace multiworld {

// A store, and the local IP address from which its other users can be reached.
struct StoreEndpoint {
  std::shared_ptr<store::Store> store;
  std::string ip;
};

// `store` itself, unless it comes down to torch's FileStore. Then it is a store with the same keys
// that comes down to ours.
c10::intrusive_ptr<c10d::Store> withOwnFileStore(c10::intrusive_ptr<c10d::Store> store);

// How long a join may wait for the name of a host to be resolved.
struct LookupLimit {
  Time deadline;
  Interrupt interrupt;
};

// Both throw JoinError if there is no route to the store. `interface`, unless empty, chooses the IP
// address instead.
StoreEndpoint meetAt(c10::intrusive_ptr<c10d::Store> store, const std::string& interface,
                     const LookupLimit& limit);

// With `mayHost`, a TCPStore is started at the address whenever nothing listens there. It is bound
// to that address only, and stops with the last world of this process that hosts it.
StoreEndpoint meetAt(const std::string& host, uint16_t port, bool mayHost,
                     const std::string& interface, const LookupLimit& limit);

}  // namespace multiworld
