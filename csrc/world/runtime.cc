#include "world/runtime.h"

#include <atomic>
#include <cstdlib>

#include "base/per_process.h"
#include "base/timing.h"
#include "io/seccomp.h"
#include "world/world.h"

namespace multiworld {
namespace {

struct Services {
  std::atomic<Runtime*> runtime = nullptr;
  std::mutex mutex;  // Held while the runtime is created. Guards the rest.
  control::ControlPlane* plane = nullptr;
  host::Progress* progress = nullptr;
  CallbackExecutor* callbacks = nullptr;
};

void onExit(int status, void* /*unused*/) {
  if (Runtime* runtime = Runtime::existing(); runtime != nullptr && status == 0) {
    runLogged([runtime] { runtime->leaveAll(); });
  }
}

}  // namespace

Runtime* Runtime::existing() {
  return perProcess<Services>->runtime;
}

Runtime& Runtime::get() {
  // Every new world passes here with no lock held. A fork is also cheapest now, before the process
  // has grown.
  tryOptionalCalls();
  Services& services = *perProcess<Services>;
  const std::lock_guard lock(services.mutex);
  if (services.runtime == nullptr) {
    // If one service cannot start its thread, those that did are kept for the next attempt.
    if (services.plane == nullptr) services.plane = new control::ControlPlane;
    if (services.progress == nullptr) services.progress = new host::Progress;
    if (services.callbacks == nullptr) services.callbacks = new CallbackExecutor;
    services.runtime = new Runtime(*services.plane, *services.progress, *services.callbacks);
    on_exit(onExit, nullptr);
  }
  return *services.runtime;
}

void Runtime::add(std::shared_ptr<World> world) {
  const std::lock_guard lock(mutex_);
  worlds_.insert(std::move(world));
}

void Runtime::remove(const std::shared_ptr<World>& world) {
  const std::lock_guard lock(mutex_);
  worlds_.erase(world);
}

void Runtime::leaveAll() {
  std::unique_lock lock(mutex_);
  const std::set<std::shared_ptr<World>> worlds = worlds_;
  lock.unlock();

  const Time start = Clock::now();
  for (const auto& world : worlds) world->leave(start);
  for (const auto& world : worlds) world->releaseRecord();
  auto loopLock = plane.loop.lock();
  plane.closer.await(loopLock, deadlineIn(kExitTimeout));
  loopLock.unlock();
  awaitStoreCleanups();
}

void Runtime::awaitStoreCleanups() {
  auto lock = plane.loop.lock();
  if (cleanupDeadline_ == kNever && plane.storeCleanups > 0) {
    cleanupDeadline_ = deadlineIn(kLeaveTimeout);
  }
  plane.storeCleanupEnded.wait_until(lock, cleanupDeadline_,
                                     [this] { return plane.storeCleanups == 0; });
}

}  // namespace multiworld
