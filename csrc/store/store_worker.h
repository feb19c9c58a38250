#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "io/event_loop.h"
#include "store/store.h"

namespace multiworld::store {

// Makes one world's store calls, in order, on a thread that exists only while there are tasks. A
// frozen store then blocks neither the control thread, nor a deadline, nor Ctrl-C.
//
// The thread keeps the worker alive, and may outlast the worker's owner. So a task must own all
// that it uses, and the owner must call close() before it goes away. Methods need the loop's lock
// unless they say otherwise.
class StoreWorker : public std::enable_shared_from_this<StoreWorker> {
 public:
  // A task runs with the store's mutex and without the loop's lock. The completion that it returns,
  // if any, then runs under the loop's lock. A task's exceptions are logged and otherwise ignored.
  using Completion = std::function<void()>;
  using Task = std::function<Completion(Store&)>;

  StoreWorker(EventLoop& loop, std::string world, std::shared_ptr<Store> store)
      : loop_(loop), world_(std::move(world)), hosted_(store->hosted), store_(std::move(store)) {}

  // Valid until close(). Needs no lock.
  const Store& store() const { return *store_; }

  // Queues a task. Throws std::system_error if the thread cannot be started.
  void post(Task task);

  // Like post, but the task runs after `delay` and after the queue, and replaces any task that is
  // already scheduled. It is retried if it runs out of memory.
  void schedule(Task task, Duration delay = {});

  // Cancels all completions and all tasks that have not started, and returns the scheduled one.
  // Cleanup tasks may be posted until the lock is released. After those, the store is released.
  Task close();

  // Runs `handler` under the lock when the running thread exits.
  void onExit(std::function<void()> handler) { onExit_ = std::move(handler); }

  // For use inside a task: runs `wait`, which waits for other members and does not use the store.
  void waitForPeers(const std::function<void()>& wait);

  // Waits briefly for the thread to exit. Giving up is safe, because stale records get replaced.
  void await(EventLoop::Lock& lock);

 private:
  void start();
  void run();
  void runNext(EventLoop::Lock& lock);

  EventLoop& loop_;
  const std::string world_;
  const std::shared_ptr<const std::atomic<bool>> hosted_;
  std::atomic<bool> waitingForPeers_ = false;

  // Guarded by the loop's lock. Only the thread changes store_, so it reads that without the lock.
  std::shared_ptr<Store> store_;
  std::deque<Task> queue_;
  Task scheduled_;
  Time scheduledAt_;
  std::function<void()> onExit_;
  bool running_ = false;
  bool closed_ = false;
  std::condition_variable changed_;
};

}  // namespace multiworld::store
