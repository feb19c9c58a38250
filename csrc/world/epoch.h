#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "control/session.h"
#include "host/engine.h"
#include "nccl/engine.h"
#include "world/runtime.h"

namespace multiworld {

// One membership of a world, with the engines that serve it. It is revoked at most once, and work
// that holds on to it can never reach another epoch. Any thread may use it.
class Epoch {
 public:
  // `onRevoked` is called once, under the control loop's lock, and must not block.
  using OnRevoked = std::function<void(const control::EpochStatus::Error&)>;

  Epoch(Runtime& runtime, std::shared_ptr<control::LocalMember> localMember, View view,
        OnRevoked onRevoked);
  Epoch(Epoch&&) = delete;
  ~Epoch();

  const View& view() const { return session_->view(); }
  int rank() const { return session_->rank(); }
  int size() const { return view().size(); }
  const control::EpochStatus& status() const { return session_->status(); }

  // As those of the EpochStatus and the Session, for telling the program. It may reuse its buffers
  // as soon as it knows, while a peer that does not know yet would take what they then hold for
  // data. So these return only once no host operation is pending in an epoch that is over.
  control::EpochStatus::Error ending() const { return settled(status().ending()); }
  control::EpochStatus::Error breakage() const { return settled(status().breakage()); }
  void revoke(Failure failure) const;

  // The same wait, here and in the epochs that break with this one.
  void settle() const;

  // Revokes the epoch in this member's name, at its program's request.
  void abort(const std::string& reason) const;

  // From now on `subworld` and this epoch break together, with the cause of the first. `ranks`
  // holds the rank here of each of its members. No callback is involved: both have broken by the
  // time that breakage(), ending() or revoke() returns on either.
  void linkFailure(Epoch& subworld, const std::vector<int>& ranks);

  // The program is being given this epoch's error.
  void markReported() const { ++runtime_.failuresReported; }

  // Whether it has been given any world's since this epoch began. One death can break many worlds,
  // and the program meets only the first.
  bool wasAnyFailureReported() const { return runtime_.failuresReported != reportedBefore_; }

  // An operation's result never reached its tensor. The flag lasts until it is taken.
  void noteLostResult() { hasLostResult_ = true; }
  bool takeLostResult() { return hasLostResult_.exchange(false); }

  Runtime& runtime() const { return runtime_; }
  control::Session& session() const { return *session_; }
  host::Engine& host() const { return *host_; }

  // The NCCL engine. The first call starts it on `device`. If NCCL cannot be used, that revokes the
  // epoch, since the others would wait for this member, and throws std::runtime_error.
  std::shared_ptr<nccl::Engine> nccl(int device, const nccl::Settings& settings);
  std::shared_ptr<nccl::Engine> ncclIfStarted() const;

  // Flushes, says goodbye and frees everything. The member decided to leave at `since`.
  void leave(Time since) const;

 private:
  control::EpochStatus::Error settled(control::EpochStatus::Error error) const;
  void spreadFailure() const;
  void tellNccl() const;

  Runtime& runtime_;
  const std::shared_ptr<control::Session> session_;
  const std::shared_ptr<host::Engine> host_;

  const uint64_t reportedBefore_ = runtime_.failuresReported;
  std::atomic<bool> hasLostResult_ = false;

  // The epochs that break with this one, and their ranks by the ranks here. Guarded by the control
  // loop's lock. An epoch's destructor removes it from the others.
  std::map<Epoch*, std::map<int, int>> linked_;

  std::mutex starting_;           // Held while the NCCL engine starts, which loads libraries.
  mutable std::mutex ncclMutex_;  // Guards nccl_. The control thread takes it.
  std::shared_ptr<nccl::Engine> nccl_;
};

}  // namespace multiworld
