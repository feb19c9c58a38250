#include "nccl/poller.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "io/fd.h"

namespace multiworld::nccl {
namespace {

std::atomic<Poller*> current = nullptr;

// Guards the creation of a poller. A child gets a new one, since its parent's may have been held.
std::mutex* creation = new std::mutex;
[[maybe_unused]] const int kForkHandler =
    pthread_atfork(nullptr, nullptr, [] { creation = new std::mutex; });

}  // namespace

Poller::Poller() : generation_(forkGeneration()) {
  startThread("mw-nccl-poller", [this] { run(); });
}

Poller* Poller::existing() {
  Poller* poller = current;
  return poller != nullptr && poller->generation_ == forkGeneration() ? poller : nullptr;
}

Poller& Poller::get() {
  const std::lock_guard lock(*creation);
  if (existing() == nullptr) current = new Poller;
  return *current;
}

void Poller::add(std::shared_ptr<Engine> engine) {
  const std::lock_guard lock(mutex_);
  engines_.push_back(std::move(engine));
  woken_ = true;
  changed_.notify_all();
}

void Poller::remove(const Engine& engine) {
  const std::lock_guard lock(mutex_);
  std::erase_if(engines_, [&engine](const auto& held) { return held.get() == &engine; });
  changed_.notify_all();
}

void Poller::wake() {
  const std::lock_guard lock(mutex_);
  if (!std::exchange(woken_, true)) changed_.notify_all();
}

void Poller::stop() {
  std::unique_lock lock(mutex_);
  const auto engines = engines_;
  lock.unlock();
  const Time start = Clock::now();
  for (const auto& engine : engines) engine->flush(start);
  for (const auto& engine : engines) engine->onExit();

  lock.lock();
  stopped_ = woken_ = true;
  changed_.notify_all();
  changed_.wait_for(lock, kExitPatience, [this] {
    return parked_ && std::ranges::none_of(engines_, &Engine::isTearingDown);
  });
}

void Poller::run() {
  std::unique_lock lock(mutex_);
  while (!stopped_) {
    woken_ = false;
    auto engines = engines_;
    lock.unlock();
    Duration pause = kIdlePeriod;
    for (const auto& engine : engines) {
      runLogged([&] { pause = std::min(pause, engine->serve()); });
    }
    engines.clear();
    lock.lock();
    changed_.wait_for(lock, pause, [this] { return woken_; });
    changed_.wait(lock, [this] { return woken_ || !engines_.empty(); });
  }
  parked_ = true;
  changed_.notify_all();
}

}  // namespace multiworld::nccl
