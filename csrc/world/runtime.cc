#include "world/runtime.h"

#include <pthread.h>

#include <atomic>
#include <cstdlib>

#include "base/timing.h"
#include "world/world.h"

namespace multiworld {
namespace {

std::atomic<Runtime*> current = nullptr;

// Guards the creation of a runtime. A forked child gets a new mutex, since another thread may have
// held the parent's at the fork.
std::mutex* creationMutex = new std::mutex;
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { creationMutex = new std::mutex; });

struct Services {
  uint32_t generation = forkGeneration();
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
  Runtime* runtime = current;
  return runtime != nullptr && !runtime->isInherited() ? runtime : nullptr;
}

Runtime& Runtime::get() {
  const std::lock_guard lock(*creationMutex);
  if (existing() == nullptr) {
    // If one service cannot start its thread, those that did are kept for the next attempt.
    static Services services;
    if (services.generation != forkGeneration()) services = {};
    if (services.plane == nullptr) services.plane = new control::ControlPlane;
    if (services.progress == nullptr) services.progress = new host::Progress;
    if (services.callbacks == nullptr) services.callbacks = new CallbackExecutor;
    current = new Runtime(*services.plane, *services.progress, *services.callbacks);
    on_exit(onExit, nullptr);
  }
  return *current;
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
