#pragma once

#include <condition_variable>
#include <cstdint>
#include <set>

#include "base/crypto.h"
#include "base/text.h"
#include "control/silent_processes.h"
#include "io/event_loop.h"
#include "io/machine.h"
#include "net/graceful_closer.h"
#include "net/heartbeat_monitor.h"
#include "net/heartbeat_sender.h"
#include "net/listener.h"
#include "store/record_refresher.h"

namespace multiworld::control {

class StatusServer;

// The control thread, and the services that it runs for all the worlds of a process. The thread
// never copies a tensor, takes the GIL, or calls CUDA or a store, so nothing can delay a heartbeat.
// The plane is never destroyed.
struct ControlPlane {
  const uint64_t process = randomId();
  const uint64_t host = hostId();

  // The loop's lock guards every member below.
  EventLoop& loop = *new EventLoop("mw-control");
  net::Listener listener{loop};
  net::HeartbeatMonitor heartbeatMonitor{loop};
  net::HeartbeatSender heartbeatSender{loop};
  net::GracefulCloser closer{loop};
  store::RecordRefresher recordRefresher{loop};
  SilentProcesses silentProcesses{loop};
  std::set<const StatusServer*> statusServers;  // One for each local member.

  // How many closed worlds are still removing their records. Process exit waits briefly for them.
  int storeCleanups = 0;
  std::condition_variable storeCleanupEnded;
};

}  // namespace multiworld::control
