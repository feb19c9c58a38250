#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <system_error>
#include <vector>

#include "control/store.h"
#include "world/epoch.h"
#include "world/options.h"

namespace multiworld {

// This process's membership of a named group with its own ranks, links and fate. Any thread may use
// it. In a forked child it belongs to the parent: destroy() and abort() do nothing, and epoch()
// throws.
class World : public std::enable_shared_from_this<World> {
 public:
  using OnBroken = std::function<void(const BrokenWorld&)>;

  // Returns once all the members have met. Throws JoinError, std::invalid_argument, or whatever
  // `interrupt` throws.
  static std::shared_ptr<World> create(const Options& options,
                                       std::shared_ptr<control::Store> store,
                                       const Interrupt& interrupt = {});

  // A world whose other members are imaginary: it has their ranks and a fate, but reaches nobody,
  // and its engines must not be used.
  static std::shared_ptr<World> createAlone(const Options& options);

  const std::string& name() const { return name_; }

  // The current epoch, and after destroy() the last.
  std::shared_ptr<Epoch> epoch() const;

  Duration timeout() const { return timeout_; }
  void setTimeout(Duration timeout) { timeout_ = timeout; }

  // Calls `callback` on a callback thread when the epoch is revoked, or soon if it has been.
  void onBroken(OnBroken callback);

  // Breaks the world for every member. Never waits for one.
  void abort(const std::string& reason);

  // Leaves in good order and frees everything. Needs no peer's help, and may be repeated.
  void destroy();
  bool destroyed() const { return destroyed_; }

 private:
  explicit World(const Options& options)
      : runtime_(Runtime::get()), name_(options.name), timeout_(options.timeout) {}

  void join(const Options& options, const Interrupt& interrupt);
  std::shared_ptr<Epoch> startEpoch(std::shared_ptr<control::Seat> seat, View view);
  void announce(const control::Fate::Error& error);
  void schedule(const OnBroken& callback);

  Runtime& runtime_;
  const std::string name_;
  std::atomic<Duration> timeout_;
  std::atomic<bool> destroyed_ = false;

  std::mutex leaving_;  // Guards store_, and makes a second destroy() wait for the first.
  std::shared_ptr<control::Store> store_;

  mutable std::mutex mutex_;  // Guards the rest. Only the callback pool's lock is taken under it.
  std::shared_ptr<Epoch> epoch_;
  control::Fate::Error announced_;
  std::vector<OnBroken> onBroken_;
};

// Runs a part of joining `world`, and turns whatever keeps it from forming into a JoinError that
// names it.
auto explainingJoinErrors(const std::string& world, const auto& part) {
  const auto failed = [&world](const std::exception& why) {
    return JoinError(concat("world ", quote(world), " did not form: ", why.what()));
  };
  try {
    return part();
  } catch (const JoinError& error) {
    throw failed(error);
  } catch (const std::system_error& error) {
    throw failed(error);
  }
}

}  // namespace multiworld
