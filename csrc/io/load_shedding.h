#pragma once

// Torch's store server accepts connections without limit, so a flood of them can take every
// descriptor of the process that runs it. The server cannot be given a limit. Instead, whenever an
// Fd cannot be opened, some of the server's connections are shut down, and it then closes them.
//
// Nothing is shed while descriptors last, so a large job may still give most of them to its store.

#include <cstdint>

#include "io/event_loop.h"

namespace multiworld {

// Allows the connections that this process has accepted on `port` to be shed, until the result is
// destroyed. It has no effect unless the process listens on that port. Needs no lock.
Subscription allowShedding(uint16_t port);

}  // namespace multiworld
