#pragma once

#include <condition_variable>
#include <memory>
#include <optional>
#include <string>

#include "base/thread.h"
#include "control/membership_driver.h"
#include "rendezvous/address_change.h"
#include "rendezvous/bootstrap_client.h"
#include "rendezvous/bootstrap_root.h"
#include "rendezvous/dial_reports.h"
#include "rendezvous/loopback_query.h"
#include "rendezvous/record_watcher.h"

namespace multiworld::rendezvous {

// Obtains a member's first view, whatever order the members start in and whatever earlier worlds of
// the same name have left in the store. The next action depends on the world's record:
//
//   missing or stale   a member that may be the root writes its own record
//   forming            send a join request to the root that the record names
//   formed and alive   with kAnyRank, ask the members for admission; else wait until they are gone
//
// Keep this object until the epoch has started, because a large view may still be in transit when
// the view is returned. The methods and the destructor take the loop's lock.
class Rendezvous {
 public:
  Rendezvous(control::LocalMember& localMember, control::MembershipDriver& membership,
             const JoinRequest& request, const JoinAddress& address)
      : localMember_(localMember), membership_(membership), address_(address), state_{request} {}
  Rendezvous(Rendezvous&&) = delete;
  ~Rendezvous();

  // Returns the first view, or nullopt if this member is a spare and must go on with a SpareWait.
  // Otherwise throws JoinError or EvictedError with a clause that says why not.
  // Throws AddressChange if the caller should join again, with a member on that address.
  // Without `keepsRecord`, the root erases the record once all members have joined.
  std::optional<View> run(std::shared_ptr<store::Store> store, bool keepsRecord, Time deadline,
                          const Interrupt& interrupt);

 private:
  bool isOver() const { return state_.isDone() || membership_.node().isSpare(); }
  void onReport(const RecordWatcher::Report& report);
  void onRecord(const RecordWatcher::Report& report);
  void followLiveView(ViewPtr view);
  void onVacantRecord(const std::optional<store::WorldRecord>& record);
  bool confirmEnded(const View& view);
  void onDialReport(const std::optional<DialReport>& report,
                    const std::vector<std::string>& hostIps);
  void joinRoot(const MemberInfo& root);
  void requestAdmission(ViewPtr view);
  void claimRecord();
  void onClientChange();
  MissingRanks missingRanks();
  std::string describeDelay(std::string_view absentPhrase);
  std::string describeOwnAddress(bool awaitsRanks) const;

  control::LocalMember& localMember_;
  control::MembershipDriver& membership_;
  const JoinAddress& address_;

  // Guarded by the loop's lock.
  BootstrapState state_;
  std::weak_ptr<const store::Store> store_;
  std::optional<RecordWatcher> watcher_;
  std::optional<DialReports> dialReports_;
  std::optional<DialReport> dialReport_;  // About this member, as last read.
  std::optional<BootstrapRoot> root_;
  std::optional<BootstrapClient> client_;
  MemberId rootId_ = 0;
  std::string record_;  // As last read.
  Time recordSince_;
  bool isRoot_ = false;
  bool reachedRoot_ = false;
  bool awaitsAdmission_ = false;
  LoopbackQuery loopbackQuery_;
  bool warnedOfLoopback_ = false;
  std::string problem_;
  bool isStoreUnreachable_ = true;  // Nothing has answered at its address since the last failure.
  std::condition_variable changed_;
};

// Throws EvictedError unless `view`, the latest after an admission, still has the member `id`.
void throwUnlessMember(const View& view, MemberId id);

}  // namespace multiworld::rendezvous
