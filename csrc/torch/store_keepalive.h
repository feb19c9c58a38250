#pragma once

#include <memory>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace multiworld {

// Turns on keepalive for the connection of torch's TCPStore. That connection is idle from a join to
// the next regroup, and torch neither probes it nor reconnects if a firewall forgets it. Does
// nothing for any other store.
//
// Keepalive stays on for good. The result only spares later calls for the same store the search for
// its socket, and must not outlive the store.
std::shared_ptr<void> keepStoreAlive(const c10d::Store* store);

}  // namespace multiworld
