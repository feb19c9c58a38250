#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "control/session.h"
#include "host/engine.h"
#include "world/device_engines.h"
#include "world/runtime.h"

namespace multiworld {

// One membership of a world, with the engines that serve it. An epoch is revoked at most once. Work
// keeps its epoch, and so can never reach the members of another. Any thread may use an epoch.
class Epoch {
 public:
  using Error = control::EpochStatus::Error;

  // Called once, under the control loop's lock, so it must not block.
  using OnRevoked = std::function<void(const Error&)>;

  Epoch(Runtime& runtime, std::shared_ptr<control::LocalMember> localMember, View view,
        OnRevoked onRevoked);
  Epoch(Epoch&&) = delete;
  ~Epoch();

  const View& view() const { return session_->view(); }
  int rank() const { return session_->rank(); }
  int size() const { return view().size(); }
  const control::EpochStatus& status() const { return session_->status(); }

  // Whether the other members are imaginary, as with transport="fake".
  bool isFake() const { return view().members[rank()].ip.empty(); }

  // The status's errors, in the form that may be shown to the program. Once the program knows of a
  // failure it may reuse its buffers, and a peer that has not heard yet would read the new contents
  // as data. So these, and revoke(), first call failPending().
  Error endError() const { return forProgram(status().endError()); }
  Error revokeError() const { return forProgram(status().revokeError()); }
  void revoke(Failure failure) const;

  // Revokes the epoch at the program's request, with this member as the culprit.
  void abort(const std::string& reason) const;

  // If this epoch has ended, fails its pending host operations and those of the coupled epochs.
  void failPending() const;

  // From now on `subworld` and this epoch break together, with the cause of the first to break.
  // `ranks` holds the rank here of each member of `subworld`. No callback is involved: both have
  // broken by the time that endError(), revokeError() or revoke() returns on either.
  void coupleWith(Epoch& subworld, const std::vector<int>& ranks);

  // Records that the program has been given this epoch's error.
  void markReported() const { ++runtime_.failuresReported; }

  // Whether the program has been given any world's error since this epoch began. One death can
  // break many worlds, and the program sees only the first of those errors.
  bool wasAnyFailureReported() const { return runtime_.failuresReported != reportedBefore_; }

  // Records that an operation's result never reached its tensor. Reading the flag clears it.
  void noteLostResult() { hasLostResult_ = true; }
  bool takeLostResult() { return hasLostResult_.exchange(false); }

  Runtime& runtime() const { return runtime_; }
  control::Session& session() const { return *session_; }
  host::Engine& host() const { return *host_; }

  // Null until startDeviceEngine() has succeeded.
  std::shared_ptr<DeviceEngine> deviceEngine() const;

  // Starts the engine for GPU memory, unless it runs already. If it cannot start, this revokes the
  // epoch, since the others would wait for this member, and throws std::runtime_error.
  std::shared_ptr<DeviceEngine> startDeviceEngine(int device, const nccl::Settings& settings);

  // Lets pending operations finish, tells the peers that this member leaves, and frees everything.
  // The member decided to leave at `since`.
  void leave(Time since) const;

 private:
  Error forProgram(Error error) const;
  control::Session::Subsessions subsessions() const;
  void propagateFailure() const;
  void notifyDeviceEngine() const;

  Runtime& runtime_;
  const std::shared_ptr<control::Session> session_;
  const std::shared_ptr<host::Engine> host_;

  const uint64_t reportedBefore_ = runtime_.failuresReported;
  std::atomic<bool> hasLostResult_ = false;

  // The epochs that break with this one, each with a map from the ranks here to its ranks. Guarded
  // by the control loop's lock. An epoch's destructor removes it from the others.
  std::map<Epoch*, std::map<int, int>> coupled_;

  std::mutex startMutex_;           // Held while the device engine starts, which loads libraries.
  mutable std::mutex deviceMutex_;  // Guards device_. The control thread takes it.
  std::shared_ptr<DeviceEngine> device_;
};

}  // namespace multiworld
