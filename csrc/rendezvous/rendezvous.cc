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
  runLogged([this] { membership_.apply(nullptr, {}); });
  if (!watcher_) return;
  watcher_->stop(true);
  watcher_->await(lock);
  watcher_.reset();
}

View Rendezvous::meet(std::shared_ptr<store::Store> store, bool keepsRecord, Time deadline,
                      const Interrupt& interrupt) {
  auto lock = localMember_.plane().loop.lock();
  if (state_.request.mayFound()) {
    root_.emplace(localMember_, state_, [this] { changed_.notify_all(); });
  }
  RecordWatcher& clerk =
      watcher_.emplace(localMember_, std::move(store),
                       [this](const RecordWatcher::Report& report) { onReport(report); });

  const Time start = Clock::now();
  for (Duration nextNote = kFirstJoinLogDelay;;) {
    changed_.wait_until(lock, std::min(deadline, deadlineIn(kInterruptPeriod)),
                        [this] { return state_.settled(); });
    if (state_.view) {
      clerk.stop(!keepsRecord);
      if (state_.view->rankOf(localMember_.info().id) < 0) {
        throw EvictedError("its members admitted this one, and then went on without it");
      }
      return *state_.view;
    }
    if (state_.refusal) throw JoinError(*state_.refusal);
    if (Clock::now() >= deadline) {
      throw JoinError(state_.refusal.emplace("the join timed out" + hindrances("never came")));
    }
    if (Clock::now() >= start + nextNote) {
      logLine(nextNote < kJoinWarningDelay ? LogLevel::kInfo : LogLevel::kWarning,
              concat("world ", quote(localMember_.world()), " is still joining after ",
                     describe(nextNote), hindrances("did not come yet")));
      nextNote *= 2;
    }
    lock.unlock();
    if (interrupt) interrupt();
    lock.lock();
  }
}

void Rendezvous::onReport(const RecordWatcher::Report& report) {
  if (state_.settled()) return;
  try {
    if (report.trouble.empty()) {
      follow(report);
    } else if (report.fatal) {
      state_.refusal = report.trouble;
    } else {
      obstacle_ = report.trouble;
    }
  } catch (const std::system_error& error) {
    state_.refusal = error.what();
  }
  if (state_.settled()) changed_.notify_all();
}

void Rendezvous::follow(const RecordWatcher::Report& report) {
  const JoinRequest& request = state_.request;
  const Arbiter usual =
      request.isOpen() || report.standalone ? Arbiter::kStore : Arbiter::kMajority;
  state_.config = {localMember_.info().id, request.arbiter.value_or(usual), request.minSize};
  if (std::exchange(record_, report.bytes) != report.bytes) recordSince_ = Clock::now();

  const std::optional<store::WorldRecord>& record = report.record;
  const bool live = record && record->view && report.alive;
  isFounder_ = record && record->founder.id == localMember_.info().id;
  if (request.isOpen()) applyTo(live ? record->view : nullptr);
  if (const std::string newer = store::describeNewerRecord(record_); !newer.empty()) {
    state_.refusal =
        concat(newer, ". If that world has ended, delete the key ",
               quote(store::recordKey(localMember_.world())), " or choose another name");
  } else if (live) {
    obstacle_ = request.isOpen() ? "its members did not admit this one: they must call regroup()"
                                 : "a member is still in an earlier world of this name";
  } else if (isFounder_) {
    obstacle_.clear();
    client_.reset();
    if (request.size == 1) state_.view = View{0, {localMember_.info()}, state_.config};
  } else if (record && record->state == store::WorldRecord::State::kForming) {
    followFounder(record->founder);
  } else if (!record || record->view || Clock::now() > recordSince_ + kBusyPortTimeout) {
    obstacle_ = request.isOpen() ? "the store knows no live world of this name" : "";
    if (!record && !record_.empty()) obstacle_ = "its record is unreadable";
    takeOver();
  }
}

void Rendezvous::followFounder(const MemberInfo& founder) {
  const bool underWay =
      client_ && (client_->stage() == Stage::kDialing || client_->stage() == Stage::kWaiting);
  if (underWay && founder.id == appliedTo_) return;
  appliedTo_ = founder.id;
  client_.emplace(localMember_, founder, state_, [this] { onApplicationChange(); });
}

void Rendezvous::applyTo(ViewPtr view) {
  membership_.apply(std::move(view), [this](const ViewPtr& admitting) {
    if (!state_.settled()) state_.view = *admitting;
    changed_.notify_all();
  });
}

void Rendezvous::takeOver() {
  if (watcher_ && state_.request.mayFound()) watcher_->replace(record_);
}

void Rendezvous::onApplicationChange() {
  if (state_.settled()) return changed_.notify_all();
  if (!client_) return;
  obstacle_ = client_->obstacle();
  metFounder_ = metFounder_ || client_->stage() == Stage::kWaiting;
  const auto record = store::WorldRecord::decode(record_);
  if (client_->stage() == Stage::kDead && record && record->founder.id == appliedTo_) takeOver();
}

MissingRanks Rendezvous::missing() {
  const JoinRequest& request = state_.request;
  if (root_ && (isFounder_ || !request.isOpen())) return root_->roster();
  if (client_ && client_->isAttended()) return state_.roster;
  if (request.isOpen()) return {};
  MissingRanks roster = state_.roster;
  std::vector<int>& list = metFounder_ ? roster.cameAndWent : roster.neverCame;
  list.insert(list.begin(), 0);
  return roster;
}

// Clauses that each start with "; ". `absent` is said of those who have not come.
std::string Rendezvous::hindrances(std::string_view absent) {
  const auto [neverCame, cameAndWent] = missing();
  std::string text;
  if (!neverCame.empty()) text += concat("; ", describeRanks(neverCame), " ", absent);
  if (!cameAndWent.empty()) text += concat("; ", describeRanks(cameAndWent), " came and went");
  for (const std::string& clause : {obstacle_, localMember_.plane().listener.shortage()}) {
    if (!clause.empty()) text += "; " + clause;
  }
  return text;
}

}  // namespace multiworld::rendezvous
