#pragma once

#include <condition_variable>
#include <cstdint>

#include "base/crypto.h"
#include "base/text.h"
#include "io/event_loop.h"
#include "io/machine.h"
#include "net/graceful_closer.h"
#include "net/heartbeat_monitor.h"
#include "net/heartbeat_sender.h"
#include "net/listener.h"
#include "store/record_refresher.h"

namespace multiworld::control {

// The control thread, and what it keeps for all the worlds of a process. It never copies a tensor,
// takes the GIL, or calls CUDA or a store, so nothing can delay a heartbeat. It is never destroyed.
struct ControlPlane {
  const uint64_t process = randomId();
  const uint64_t host = hostId();

  // Its lock guards the rest.
  EventLoop& loop = *new EventLoop("mw-control");
  net::Listener listener{loop};
  net::HeartbeatMonitor heartbeatMonitor{loop};
  net::HeartbeatSender heartbeatSender{loop};
  net::GracefulCloser closer{loop};
  store::RecordRefresher recordRefresher{loop};

  // How many worlds that were left are still removing their records. The exit waits briefly for
  // them.
  int storeCleanups = 0;
  std::condition_variable storeCleanupEnded;
};

// Where a process accepts shared-memory links.
inline Address localAddressOf(uint64_t process) {
  return Address::abstract(concat("multiworld/", std::hex, process));
}

}  // namespace multiworld::control
