#pragma once

#include <condition_variable>
#include <memory>
#include <optional>
#include <string>

#include "base/thread.h"
#include "control/membership_driver.h"
#include "rendezvous/bootstrap_client.h"
#include "rendezvous/bootstrap_root.h"
#include "rendezvous/record_watcher.h"

namespace multiworld::rendezvous {

// Finds a member its first view, whatever order the members start in and whatever earlier worlds of
// the same name have left in the store. It goes by the world's record:
//
//   none, or of dead members   whoever may found the world puts its own record there
//   forming                    apply to the founder that it names
//   formed, and alive          with an open claim, apply to the members; or else wait for the name
//
// Keep it until the epoch has started: large views are still on their way when meet() returns. The
// methods and the destructor take the loop's lock.
class Rendezvous {
 public:
  Rendezvous(control::LocalMember& localMember, control::MembershipDriver& membership,
             const JoinRequest& request)
      : localMember_(localMember), membership_(membership), state_{request} {}
  Rendezvous(Rendezvous&&) = delete;
  ~Rendezvous();

  // Throws JoinError or EvictedError, with a clause that says why. Without `keepsRecord`, the
  // founder removes the record once all have applied.
  View meet(std::shared_ptr<store::Store> store, bool keepsRecord, Time deadline,
            const Interrupt& interrupt);

 private:
  void onReport(const RecordWatcher::Report& report);
  void follow(const RecordWatcher::Report& report);
  void followFounder(const MemberInfo& founder);
  void applyTo(ViewPtr view);
  void takeOver();
  void onApplicationChange();
  MissingRanks missing();
  std::string hindrances(std::string_view absent);

  control::LocalMember& localMember_;
  control::MembershipDriver& membership_;

  // Guarded by the loop's lock.
  BootstrapState state_;
  std::optional<RecordWatcher> watcher_;
  std::optional<BootstrapRoot> root_;
  std::optional<BootstrapClient> client_;
  MemberId appliedTo_ = 0;
  std::string record_;  // As last read.
  Time recordSince_;
  bool isFounder_ = false;
  bool metFounder_ = false;
  std::string obstacle_ = "the store does not answer";
  std::condition_variable changed_;
};

}  // namespace multiworld::rendezvous
