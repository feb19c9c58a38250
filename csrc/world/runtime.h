#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <set>

#include "control/control_plane.h"
#include "host/progress.h"
#include "world/callback_executor.h"

namespace multiworld {

class World;

// What all the worlds of a process share: the control, progress and callback threads, and the list
// of live worlds.
//
// It starts with the first world and is never destroyed. A forked child starts its own, and leaves
// its parent's untouched.
class Runtime {
 public:
  static Runtime& get();

  // Null if this process has made no world.
  static Runtime* existing();

  // True in a forked child, for the runtime of its parent.
  bool isInherited() const { return generation_ != forkGeneration(); }

  // The runtime keeps a world alive until it is destroyed, even if nothing else refers to it.
  void add(std::shared_ptr<World> world);
  void remove(const std::shared_ptr<World>& world);

  // Leaves every world in good order. This runs automatically when the process exits with status 0.
  // The peers see any other exit as a failure.
  void leaveAll();

  // Waits briefly for destroyed worlds to remove their records. Stale records do no harm.
  void awaitStoreCleanups();

  // How often the program has been given the error of a broken epoch, of any world.
  std::atomic<uint64_t> failuresReported = 0;

  control::ControlPlane& plane;
  host::Progress& progress;
  CallbackExecutor& callbacks;

 private:
  Runtime(control::ControlPlane& plane, host::Progress& progress, CallbackExecutor& callbacks)
      : plane(plane), progress(progress), callbacks(callbacks) {}

  const uint32_t generation_ = forkGeneration();
  Time cleanupDeadline_ = kNever;  // Shared by all steps of an exit. Guarded by the loop's lock.
  std::mutex mutex_;               // Guards worlds_.
  std::set<std::shared_ptr<World>> worlds_;
};

}  // namespace multiworld
