#include "rendezvous/rendezvous.h"

#include <algorithm>
#include <system_error>

#include "base/log.h"
#include "base/timing.h"

namespace multiworld::rendezvous {

using Stage = BootstrapClient::Stage;

Rendezvous::~Rendezvous() {
  auto lock = localMember_.plane().loop.lock();
  client_.reset();
  root_.reset();
  runLogged([this] { membership_.requestJoin(nullptr, {}); });
  if (!watcher_) return;
  watcher_->stop(true);
  watcher_->await(lock);
  watcher_.reset();
}

View Rendezvous::run(std::shared_ptr<store::Store> store, bool keepsRecord, Time deadline,
                     const Interrupt& interrupt) {
  auto lock = localMember_.plane().loop.lock();
  if (state_.request.mayBeRoot()) {
    root_.emplace(localMember_, state_, [this] { changed_.notify_all(); });
  }
  RecordWatcher& watcher =
      watcher_.emplace(localMember_, std::move(store),
                       [this](const RecordWatcher::Report& report) { onReport(report); });

  const Time start = Clock::now();
  for (Duration nextLog = kFirstJoinLogDelay;;) {
    changed_.wait_until(lock, std::min(deadline, deadlineIn(kInterruptPeriod)),
                        [this] { return state_.isDone(); });
    if (state_.view) {
      watcher.stop(!keepsRecord);
      if (state_.view->rankOf(localMember_.info().id) < 0) {
        throw EvictedError("its members admitted this one, and then went on without it");
      }
      return *state_.view;
    }
    if (state_.error) throw JoinError(*state_.error);
    if (Clock::now() >= deadline) {
      throw JoinError(state_.error.emplace("the join timed out" + describeDelay("never came")));
    }
    if (Clock::now() >= start + nextLog) {
      logLine(nextLog < kJoinWarningDelay ? LogLevel::kInfo : LogLevel::kWarning,
              concat("world ", quote(localMember_.world()), " is still joining after ",
                     describe(nextLog), describeDelay("did not come yet")));
      nextLog *= 2;
    }
    lock.unlock();
    if (interrupt) interrupt();
    lock.lock();
  }
}

void Rendezvous::onReport(const RecordWatcher::Report& report) {
  if (state_.isDone()) return;
  try {
    if (report.error.empty()) {
      onRecord(report);
    } else if (report.fatal) {
      state_.error = report.error;
    } else {
      problem_ = report.error;
    }
  } catch (const std::system_error& error) {
    state_.error = error.what();
  }
  if (state_.isDone()) changed_.notify_all();
}

void Rendezvous::onRecord(const RecordWatcher::Report& report) {
  const JoinRequest& request = state_.request;
  const Arbiter defaultArbiter =
      request.acceptsAnyRank() || report.standalone ? Arbiter::kStore : Arbiter::kMajority;
  state_.config = {localMember_.info().id, request.arbiter.value_or(defaultArbiter),
                   request.minSize};
  if (std::exchange(record_, report.bytes) != report.bytes) recordSince_ = Clock::now();

  const std::optional<store::WorldRecord>& record = report.record;
  const bool live = record && record->view && report.alive;
  isRoot_ = record && record->root.id == localMember_.info().id;
  if (request.acceptsAnyRank()) requestAdmission(live ? record->view : nullptr);
  if (const std::string newer = store::describeNewerRecord(record_); !newer.empty()) {
    state_.error = concat(newer, ". If that world has ended, delete the key ",
                          quote(store::recordKey(localMember_.world())), " or choose another name");
  } else if (live) {
    problem_ = request.acceptsAnyRank()
                   ? "its members did not admit this one: they must call regroup()"
                   : "a member is still in an earlier world of this name";
  } else if (isRoot_) {
    problem_.clear();
    client_.reset();
    if (request.size == 1) state_.view = View{0, {localMember_.info()}, state_.config};
  } else if (record && record->state == store::WorldRecord::State::kForming) {
    joinRoot(record->root);
  } else if (!record || record->view || Clock::now() > recordSince_ + kBusyPortTimeout) {
    problem_ = request.acceptsAnyRank() ? "the store knows no live world of this name" : "";
    if (!record && !record_.empty()) problem_ = "its record is unreadable";
    claimRecord();
  }
}

void Rendezvous::joinRoot(const MemberInfo& root) {
  const bool inProgress =
      client_ && (client_->stage() == Stage::kConnecting || client_->stage() == Stage::kWaiting);
  if (inProgress && root.id == rootId_) return;
  rootId_ = root.id;
  client_.emplace(localMember_, root, state_, [this] { onClientChange(); });
}

void Rendezvous::requestAdmission(ViewPtr view) {
  membership_.requestJoin(std::move(view), [this](const ViewPtr& admitted) {
    if (!state_.isDone()) state_.view = *admitted;
    changed_.notify_all();
  });
}

void Rendezvous::claimRecord() {
  if (watcher_ && state_.request.mayBeRoot()) watcher_->replace(record_);
}

void Rendezvous::onClientChange() {
  if (state_.isDone()) return changed_.notify_all();
  if (!client_) return;
  problem_ = client_->problem();
  reachedRoot_ = reachedRoot_ || client_->stage() == Stage::kWaiting;
  const auto record = store::WorldRecord::decode(record_);
  if (client_->stage() == Stage::kDead && record && record->root.id == rootId_) claimRecord();
}

MissingRanks Rendezvous::missingRanks() {
  const JoinRequest& request = state_.request;
  if (root_ && (isRoot_ || !request.acceptsAnyRank())) return root_->missing();
  if (client_ && client_->isRootResponsive()) return state_.missing;
  if (request.acceptsAnyRank()) return {};
  MissingRanks missing = state_.missing;
  std::vector<int>& list = reachedRoot_ ? missing.cameAndWent : missing.neverCame;
  list.insert(list.begin(), 0);
  return missing;
}

// Says what the join is waiting for, in clauses that each start with "; ". `absentPhrase` describes
// the ranks that have never connected.
std::string Rendezvous::describeDelay(std::string_view absentPhrase) {
  const auto [neverCame, cameAndWent] = missingRanks();
  std::string text;
  if (!neverCame.empty()) text += concat("; ", describeRanks(neverCame), " ", absentPhrase);
  if (!cameAndWent.empty()) text += concat("; ", describeRanks(cameAndWent), " came and went");
  for (const std::string& clause : {problem_, localMember_.plane().listener.acceptError()}) {
    if (!clause.empty()) text += "; " + clause;
  }
  return text;
}

}  // namespace multiworld::rendezvous
