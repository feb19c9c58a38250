#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "base/clock.h"
#include "base/thread.h"
#include "io/poller.h"

namespace multiworld {

// Runs a function when it is destroyed or overwritten. It cancels a registration, and also serves
// as a scope guard.
class [[nodiscard]] Subscription {
 public:
  Subscription() = default;
  explicit Subscription(std::function<void()> end) : end_(std::move(end)) {}
  Subscription(Subscription&& other) noexcept : end_(std::exchange(other.end_, nullptr)) {}
  Subscription& operator=(Subscription&& other) noexcept {
    const Subscription old(std::exchange(end_, std::exchange(other.end_, nullptr)));
    return *this;
  }
  ~Subscription() {
    if (end_) runLogged(end_);  // end_ may allocate, and a destructor must not throw.
  }

  explicit operator bool() const { return static_cast<bool>(end_); }

 private:
  std::function<void()> end_;
};

// A thread that serves sockets and timers, and the lock that guards everything its handlers touch.
//
// Handlers run under the lock and must not block. Other threads take the lock and use the same
// objects directly, so what they send has reached the kernel when they return. Every method except
// lock() needs the lock, and so does ending a Subscription. A handler may end its own.
//
// The thread runs until the process ends, so a loop is never destroyed.
class EventLoop {
 public:
  using Lock = std::unique_lock<std::mutex>;

  explicit EventLoop(const char* threadName);
  ~EventLoop() = delete;

  Lock lock() { return Lock(mutex_); }

  // Level-triggered. End the subscription before closing `fd`.
  Subscription watch(int fd, uint32_t events, std::function<void()> handler);

  // Runs `handler` once. Sockets are read first, so a timer never overtakes waiting input.
  Subscription at(Time when, std::function<void()> handler);
  Subscription after(Duration delay, std::function<void()> handler) {
    return at(deadlineIn(delay), std::move(handler));
  }

  // Runs `handler` after any other handler has run out of memory, which may have lost a message. If
  // `handler` runs out of memory too, it is run again.
  Subscription onOutOfMemory(std::function<void()> handler);

 private:
  void run();
  void reportOutOfMemory();
  void dispatch(std::span<const epoll_event> events);

  const Poller poller_;
  std::mutex mutex_;
  uint64_t nextId_ = 0;
  Time sleepingUntil_{};  // In the past while the thread is awake, or has been woken.
  std::unordered_map<uint64_t, std::shared_ptr<std::function<void()>>> watchers_;
  std::map<std::pair<Time, uint64_t>, std::function<void()>> timers_;
  std::map<uint64_t, std::function<void()>> outOfMemoryHandlers_;
  bool ranOutOfMemory_ = false;
};

}  // namespace multiworld
