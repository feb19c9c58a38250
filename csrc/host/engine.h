#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <span>

#include "collectives/topology.h"
#include "engine/engine.h"
#include "host/pending_ops.h"
#include "host/progress.h"
#include "host/spin_backoff.h"
#include "host/yield_policy.h"

namespace multiworld::host {

struct Stats {
  uint64_t operations = 0;
  uint64_t collectives = 0;
  Traffic traffic;
  std::vector<std::string> recent;
};

// The Engine for host memory. It runs collectives and transfers over the epoch's links.
//
// Handing work to another thread costs more than a small message does. So a thread that waits for
// an operation does the work of the whole engine itself, and is then called the driver. Other
// waiters sleep until the driver has finished their operations or has returned. While no thread
// waits, the Progress thread does the work.
//
// The engine's lock is taken before the control loop's.
class Engine final : public multiworld::Engine, public Progress::Client {
 public:
  // The caller must pass the session's events on to onLink() and onStatusChange().
  static std::shared_ptr<Engine> create(std::shared_ptr<control::Session> session,
                                        Progress& progress);
  ~Engine() override;

  OperationPtr submit(std::span<Request> requests, SubmitOptions options) override;
  void resume(const OperationPtr& operation) override;
  bool cancel(Operation& operation) override;
  bool wait(const OperationPtr& operation, Time until) override;
  bool poll(const Operation& operation) override;
  void expedite(Operation& operation) override;
  std::vector<OperationPtr> pending() override;
  void flush(Time since) override;
  void onStatusChange() override;

  // The two halves of submit(), for callers that know the kind of their request.
  OperationPtr run(collectives::Call call, Duration timeout, bool held = false);
  void post(const transport::MessagePtr& message, Duration timeout);

  // Posts transfers with one peer, for an event loop that cannot wait for them. The caller moves
  // what can be moved now, and wakes the peer once. The rest is expedited, but the Progress thread
  // sleeps on until there is something for it to do.
  void postAll(std::span<const transport::MessagePtr> messages);

  // Like run(), for a caller that is about to wait. If the peers are prompt, the collective is done
  // on return. It gives up on them after kSpinTime, and never sleeps.
  OperationPtr runSynchronous(collectives::Call call, Duration timeout);

  // Returns whether any of `operations` is done by `until`.
  bool waitAny(std::span<const OperationPtr> operations, Time until);

  // The source of each message with `tag` that has arrived and has no receive yet. Unlike a posted
  // receive, a probe does not break the epoch when a peer leaves.
  std::vector<int> probe(int tag);

  // If the epoch has ended, fails the pending operations before it returns. Otherwise the next
  // driver or the Progress thread would, a little later. Never waits for a peer.
  void failPendingIfEnded();

  // Tells the peers that this member leaves, fails the pending operations and frees the links.
  void leave();

  Stats stats();
  FlightRecorder& recorder() { return ops_.recorder(); }

  // Called by the control thread, so it does not take the engine's lock.
  void onLink(control::LinkEnd end);

  // Called by the Progress thread.
  Time serve() override;

 private:
  using Lock = std::unique_lock<std::mutex>;

  Engine(std::shared_ptr<control::Session> session, Progress& progress);

  Lock acquire();
  void yieldLock(Lock& lock);
  bool advance();
  void advanceAndWake();
  bool advanceUntilIdle();
  Duration spinTime() const;
  bool spin(const Operation& collective);
  void drive(Lock& lock, const auto& isDone, Time until, const OperationPtr& awaited);
  bool waitFor(const auto& isDone, Time until, const OperationPtr& awaited = nullptr);
  void sleep(Lock& lock, Time until);
  void scheduleProgress();

  const std::shared_ptr<control::Session> session_;
  Progress& progress_;
  Progress::Id id_ = 0;
  const collectives::Topology topology_;
  const collectives::Team team_;
  const bool hasCoresForAll_;

  std::atomic<bool> hasControlEvents_ = false;   // There are new links, or the status has changed.
  std::atomic<bool> driven_ = false;             // There is a driver. Changed under the lock.
  std::atomic<bool> progressScheduled_ = false;  // The Progress thread is going to call serve().
  std::atomic<bool> progressWatches_ = false;    // It will if the links' poller gets an event.
  std::atomic<int> contenders_ = 0;              // The threads that are waiting for the lock.

  std::mutex mutex_;  // Guards the rest.
  PendingOps ops_;
  Time lastActive_;
  Time progressAlarm_ = kNever;  // When the Progress thread calls serve() if no event comes.
  YieldPolicy yieldPolicy_;
  bool driverAsleep_ = false;
  int followers_ = 0;  // The waiters other than the driver. They sleep on served_.
  std::condition_variable served_;
  SpinBackoff spinBackoff_;
};

}  // namespace multiworld::host
