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

// This process's membership of a named group with its own ranks, links and fate. Any thread may use
// it. In a forked child it belongs to the parent: destroy() and abort() do nothing, and the rest
// throws.
class World : public std::enable_shared_from_this<World> {
 public:
  using OnBroken = std::function<void(const BrokenWorld&)>;

  // Returns once this member is in: when the founders have met, or it has been admitted. Throws
  // JoinError, std::invalid_argument, or whatever `interrupt` throws.
  static std::shared_ptr<World> create(const Options& options, std::shared_ptr<store::Store> store,
                                       const Interrupt& interrupt = {});

  // A world whose other members are imaginary: it has their ranks and a fate, but reaches nobody,
  // and its engines must not be used.
  static std::shared_ptr<World> createAlone(const Options& options);

  ~World();

  const std::string& name() const { return name_; }

  // The current epoch, and after destroy() the last.
  std::shared_ptr<Epoch> epoch() const;

  Duration timeout() const { return timeout_; }
  void setTimeout(Duration timeout) { timeout_ = timeout; }

  // Calls `callback` on a callback thread whenever an epoch is revoked, and soon if the current one
  // has been.
  void onBroken(OnBroken callback);

  // Breaks the world for every member. Never waits for one.
  void abort(const std::string& reason);

  // Moves to the next epoch with the other members that call this within `patience`, and with the
  // waiting newcomers. Keeps the epoch if it is whole and nothing would change. Throws
  // RegroupError. An EvictedError destroys the world.
  void regroup(Duration timeout, const Interrupt& interrupt = {});

  // For callers that choose the members themselves: each hands its handle to all the others, and
  // all call reconfigure() with the same list, by rank, and a number not used before.
  std::string handle() const;
  void reconfigure(uint64_t number, const std::vector<std::string>& handles, Duration timeout,
                   const Interrupt& interrupt = {});

  // The same without handles, for callers that have agreed whom to leave out.
  void shrink(const std::vector<int64_t>& excluded, Duration timeout,
              const Interrupt& interrupt = {});

  // Makes `child` a sub-world of `epoch`, which is an epoch of this world. The two break together,
  // and `child` is destroyed when that epoch is replaced or this world is destroyed. `ranks` holds
  // the rank in `epoch` of each of the child's members.
  void addSubworld(const std::shared_ptr<World>& child, Epoch& epoch,
                   const std::vector<int>& ranks);

  // Destroys `child` when this world is destroyed. The two still break independently.
  void addDependent(const std::shared_ptr<World>& child);

  // Says goodbye, and touches no store. The member decided to leave at `since`.
  void leave(Time since);

  // Leaves in good order and frees everything. Needs no peer's help, and may be repeated.
  void destroy();
  bool destroyed() const { return destroyed_; }

 private:
  struct Child {
    std::weak_ptr<World> world;
    std::optional<uint64_t> epoch;  // Empty for a dependent, which outlasts epochs.
  };

  explicit World(const Options& options)
      : runtime_(Runtime::get()), name_(options.name), timeout_(options.timeout) {}

  void join(const Options& options, std::shared_ptr<store::Store> store, Time deadline,
            const Interrupt& interrupt);
  void startEpoch(std::shared_ptr<control::LocalMember> localMember, View view);
  std::optional<std::string> tryEpoch(const View& view, std::optional<Time> deadline,
                                      const Interrupt& interrupt);
  void forceView(View view, uint64_t salt, Duration timeout, const Interrupt& interrupt);
  void goRounds(Duration timeout, const Interrupt& interrupt);
  void regroupAlone();

  // Runs `change`, which may start epochs, and logs the outcome. A second thread is refused.
  void changeMembers(const std::function<void()>& change);

  void addChild(Child child);
  void destroyExpiredChildren();

  void announce(const control::EpochStatus::Error& error);
  void schedule(const OnBroken& callback);

  Runtime& runtime_;
  const std::string name_;
  std::atomic<Duration> timeout_;
  std::atomic<bool> destroyed_ = false;
  std::unique_ptr<control::MembershipDriver> membership_;  // A world that is alone has none.
  std::atomic<bool> regrouping_ = false;
  std::mutex changing_;  // Held while an epoch is started or the last one left.

  mutable std::mutex mutex_;  // Guards the rest. Only the callback pool's lock is taken under it.
  std::shared_ptr<Epoch> epoch_;
  std::weak_ptr<Epoch> replaced_;       // It can still break until it has been left.
  std::optional<uint64_t> lastNumber_;  // Of reconfigure().
  control::EpochStatus::Error announced_;
  std::vector<OnBroken> onBroken_;
  std::vector<Child> children_;
};

// Runs a part of joining `world`, and turns whatever keeps it from forming into a JoinError that
// names it.
auto explainingJoinErrors(const std::string& world, const auto& part) {
  const auto failed = [&world](const std::exception& why) {
    return JoinError(concat("world ", quote(world), " did not form: ", explain(why)));
  };
  try {
    return part();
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
