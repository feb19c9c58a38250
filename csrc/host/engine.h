#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>

#include "host/pending_ops.h"
#include "host/progress.h"
#include "host/yield_policy.h"

namespace multiworld::host {

struct Stats {
  uint64_t operations = 0;
  uint64_t collectives = 0;
  Traffic traffic;
  std::vector<std::string> recent;
};

// Moves one epoch's host memory. Any thread may call any method.
//
// Handing work to another thread costs more than a small message does, so the thread that waits for
// an operation does the work itself, for the whole engine: it is the driver. Other waiters sleep
// until it has served them or gone. While nobody waits, the Progress thread stands in.
//
// Lock order: the engine's, then the control loop's.
class Engine final : public Progress::Client {
 public:
  // Give the session onLink() and onStatusChange() as its handlers.
  static std::shared_ptr<Engine> create(std::shared_ptr<control::Session> session,
                                        Progress& progress);
  ~Engine() override;

  // These never wait. Buffers must stay valid until the operation is done. If the epoch is over, it
  // is done at once, with the error. run() throws TypeError for a meaningless reduction.
  std::shared_ptr<Operation> run(collectives::Call call, Duration timeout, bool held = false);
  void post(const transport::MessagePtr& message, Duration timeout);

  // Lets a collective that was run as `held` start.
  void release(Operation& collective);

  // Both return whether the operation is done.
  bool wait(const Operation& operation, Time until);
  bool poll(const Operation& operation);

  // Returns whether any of `operations` is done.
  bool waitAny(std::span<const std::shared_ptr<Operation>> operations, Time until);

  // The source of each message with `tag` that has arrived and has no receive yet. Unlike a posted
  // receive, a probe does not break the epoch when a peer leaves.
  std::vector<int> probe(int tag);

  // Nobody is about to wait, so pending work should start in the background now.
  void proceedUnattended() { progress_.serveNow(id_); }

  // Cancels a receive that no message has matched yet. False for anything else.
  bool cancel(transport::Message& receive);

  // Gives pending sends and collectives the chance to finish, for as long as they keep moving. The
  // patience counts from `since`, so that many worlds can share it.
  void flush(Time since);

  // If the epoch is over, fails what is pending now instead of soon. Never waits for a peer.
  void settle();

  // Says goodbye, fails what is pending and frees the links.
  void leave();

  Stats stats();
  FlightRecorder& recorder() { return ops_.recorder(); }

  // The operations that are not done yet.
  std::vector<std::shared_ptr<Operation>> pending();

  // For the control thread. Neither takes the engine's lock.
  void onLink(control::LinkEnd end);
  void onStatusChange();

  // For the Progress thread.
  Time serve() override;

 private:
  using Lock = std::unique_lock<std::mutex>;

  Engine(std::shared_ptr<control::Session> session, Progress& progress);

  Lock acquire();
  void letOthersIn(Lock& lock);
  bool advance();
  void afterChange();
  void drive(Lock& lock, const auto& isDone, Time until);
  bool waitFor(const auto& isDone, Time until);
  void sleep(Lock& lock, Time until);
  void keepServed();

  const std::shared_ptr<control::Session> session_;
  Progress& progress_;
  Progress::Id id_ = 0;
  const collectives::Team team_;
  const Duration spinTime_;

  std::atomic<bool> hasNews_ = false;     // The control thread has something for absorbNews().
  std::atomic<bool> driven_ = false;      // Changed under the lock.
  std::atomic<bool> servedSoon_ = false;  // The Progress thread will come by.
  std::atomic<int> contenders_ = 0;       // Threads that are waiting for the lock.

  std::mutex mutex_;  // Guards the rest.
  PendingOps ops_;
  Time lastActive_;
  YieldPolicy yieldPolicy_;
  bool driverAsleep_ = false;
  int followers_ = 0;
  std::condition_variable served_;
};

}  // namespace multiworld::host
