#include "world/runtime.h"

#include <pthread.h>

#include <atomic>
#include <cstdlib>

#include "base/timing.h"
#include "world/world.h"

namespace multiworld {
namespace {

std::atomic<Runtime*> current = nullptr;

// Guards the creation of a runtime. A child gets a new one, since its parent's may have been held.
std::mutex* creation = new std::mutex;
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { creation = new std::mutex; });

struct Parts {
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
  const std::lock_guard lock(*creation);
  if (existing() == nullptr) {
    // If one part gets no thread, those that did are kept for the next attempt.
    static Parts parts;
    if (parts.generation != forkGeneration()) parts = {};
    if (parts.plane == nullptr) parts.plane = new control::ControlPlane;
    if (parts.progress == nullptr) parts.progress = new host::Progress;
    if (parts.callbacks == nullptr) parts.callbacks = new CallbackExecutor;
    current = new Runtime(*parts.plane, *parts.progress, *parts.callbacks);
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
