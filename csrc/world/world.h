#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "control/membership_driver.h"
#include "store/store.h"
#include "world/epoch.h"
#include "world/options.h"

namespace multiworld {

namespace rendezvous {
class JoinAddress;
}

// This process's membership of a named group that has its own ranks and links, and fails on its
// own. Any thread may use it. In a forked child it still belongs to the parent: destroy() and
// abort() do nothing there, and the other methods throw.
class World : public std::enable_shared_from_this<World> {
 public:
  using OnBroken = std::function<void(const BrokenWorld&)>;

  // Returns once this process is a member: the first view has formed, or a live world has admitted
  // it. Throws JoinError, std::invalid_argument, or whatever `interrupt` throws.
  static std::shared_ptr<World> create(Options options, std::shared_ptr<store::Store> store,
                                       const Interrupt& interrupt = {});

  // Creates a world whose other members do not exist. It has ranks and can break, but it connects
  // to nobody, and its engines must not be used.
  static std::shared_ptr<World> createFake(const Options& options);

  ~World();

  const std::string& name() const { return name_; }

  // The current epoch. After destroy(), the last one.
  std::shared_ptr<Epoch> epoch() const;

  // Whether this member waited as a spare before it was admitted.
  bool wasSpare() const { return spareOf_ != nullptr; }

  Duration timeout() const { return timeout_; }
  void setTimeout(Duration timeout) { timeout_ = timeout; }

  // Calls `callback` on a callback thread whenever an epoch is revoked. That includes the current
  // epoch, if it has been revoked already.
  void onBroken(OnBroken callback);

  // Breaks the world for every member. Never waits for a peer.
  void abort(const std::string& reason);

  // Moves to the next epoch with the other members that call this within `timeout`, and with the
  // waiting newcomers. Keeps the epoch if it is healthy and nothing would change. Throws
  // RegroupError. An EvictedError destroys the world.
  void regroup(Duration timeout, const Interrupt& interrupt = {});

  // These find and drop members that keep the others waiting (control/stall_watch.h). They do
  // nothing in a fake world or a forked child.
  void watchStalls(StallLimits limits);
  void setPaused(bool isPaused);
  void exclude(MemberId id);
  std::vector<MemberId> excluded();

  // For callers that choose the members themselves. Each member gives its handle to all the others.
  // All then call reconfigure() with the handles in rank order, and a `uuid` not used before.
  std::string handle() const;
  void reconfigure(uint64_t uuid, const std::vector<std::string>& handles, Duration timeout,
                   const Interrupt& interrupt = {});

  // Like reconfigure(), for callers that have agreed on the ranks to exclude.
  void shrink(const std::vector<int64_t>& excluded, Duration timeout,
              const Interrupt& interrupt = {});

  // Destroys `child` when this world is destroyed. If `epoch` is not null, the child is a sub-world
  // of that epoch: the two break together, and the child is destroyed when the epoch is replaced.
  // `ranks` then holds the rank in `epoch` of each of the child's members.
  void addChild(std::shared_ptr<World> child, Epoch* epoch, const std::vector<int>& ranks);

  // Flushes and tells the peers that this member leaves, without touching the store. `since` is
  // when the member decided to leave: the flush's timeouts count from then.
  void leave(Time since);

  // For a process that exits after leave(). The last member of a healthy world starts to remove its
  // record, so that the world does not look dead. Only a store arbiter is sure to outlive the job.
  void releaseRecord();

  // Leaves in good order and frees everything. Needs no peer's help, and may be repeated.
  void destroy();
  bool destroyed() const { return destroyed_; }

 private:
  struct Child {
    std::shared_ptr<World> world;
    std::optional<uint64_t> epoch;  // Empty for a child that outlasts epochs.

    bool operator==(const Child&) const = default;
  };

  explicit World(const Options& options)
      : runtime_(Runtime::get()), name_(options.name), timeout_(options.timeout) {}

  void join(const Options& options, std::shared_ptr<store::Store> store, Time deadline,
            const rendezvous::JoinAddress& address, const Interrupt& interrupt);
  View waitAsSpare(control::LocalMember& localMember, std::shared_ptr<store::Store> store,
                   Duration silenceTimeout, const Interrupt& interrupt);
  void startEpoch(std::shared_ptr<control::LocalMember> localMember, View view);
  std::optional<std::string> startAndConnectEpoch(const View& view, std::optional<Time> deadline,
                                                  const Interrupt& interrupt);
  void forceView(View view, uint64_t salt, Duration timeout, const Interrupt& interrupt);
  void runRegroupRounds(Duration timeout, const Interrupt& interrupt);
  void regroupFake();

  // Runs `change`, which may start epochs, and logs the outcome. Throws RegroupError if
  // another thread is in this function.
  void changeMembers(const std::function<void()>& change);

  void destroyExpiredChildren();

  void notifyBroken(const control::EpochStatus::Error& error);
  void postCallback(const OnBroken& callback, const control::EpochStatus::Error& error);

  Runtime& runtime_;
  const std::string name_;
  std::atomic<Duration> timeout_;
  std::atomic<bool> destroyed_ = false;
  std::unique_ptr<control::MembershipDriver> membership_;  // Null in a fake world.
  ViewPtr spareOf_;  // Set during the join of a spare: a view of the world that it waits for.
  std::atomic<bool> regrouping_ = false;
  std::mutex transitionMutex_;  // Held while starting an epoch, and while leaving the last.

  // Guards the fields below. Only the callback executor's lock is taken under it.
  mutable std::mutex mutex_;
  std::shared_ptr<Epoch> epoch_;
  std::weak_ptr<Epoch> previousEpoch_;     // It can still break until it has been left.
  std::optional<uint64_t> lastUuid_;       // From the last call of reconfigure().
  control::EpochStatus::Error lastError_;  // The failure of the latest epoch that has broken.
  std::vector<OnBroken> onBroken_;
  std::vector<Child> children_;
};

// Runs a step of joining `world`, and turns its failures into a JoinError that names the world.
auto withJoinErrors(const std::string& world, const auto& step) {
  const auto failed = [&world](const std::exception& why) {
    return JoinError(concat("world ", quote(world), " did not form: ", explain(why)));
  };
  try {
    return step();
  } catch (const JoinError& error) {
    throw failed(error);
  } catch (const RegroupError& error) {
    throw failed(error);
  } catch (const std::system_error& error) {
    throw failed(error);
  } catch (const std::bad_alloc& error) {
    throw failed(error);
  }
}

}  // namespace multiworld
