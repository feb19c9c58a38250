#include "rendezvous/rendezvous.h"

#include <algorithm>
#include <system_error>

#include "base/log.h"
#include "base/timing.h"

namespace multiworld::rendezvous {

using Stage = Application::Stage;

Rendezvous::~Rendezvous() {
  auto lock = seat_.plane().loop.lock();
  application_.reset();
  gathering_.reset();
  runLogged([this] { assembly_.apply(nullptr, {}); });
  if (!clerk_) return;
  clerk_->stop(true);
  clerk_->await(lock);
  clerk_.reset();
}

View Rendezvous::meet(std::shared_ptr<store::Store> store, bool keepsRecord, Time deadline,
                      const Interrupt& interrupt) {
  auto lock = seat_.plane().loop.lock();
  if (founding_.claim.mayFound()) {
    gathering_.emplace(seat_, founding_, [this] { changed_.notify_all(); });
  }
  Clerk& clerk = clerk_.emplace(seat_, std::move(store),
                                [this](const Clerk::Report& report) { onReport(report); });

  const Time start = Clock::now();
  for (Duration nextNote = kFirstJoinNote;;) {
    changed_.wait_until(lock, std::min(deadline, deadlineIn(kInterruptPeriod)),
                        [this] { return founding_.settled(); });
    if (founding_.view) {
      clerk.stop(!keepsRecord);
      if (founding_.view->rankOf(seat_.card().id) < 0) {
        throw EvictedError("its members admitted this one, and then went on without it");
      }
      return *founding_.view;
    }
    if (founding_.refusal) throw JoinError(*founding_.refusal);
    if (Clock::now() >= deadline) {
      throw JoinError(founding_.refusal.emplace("the join timed out" + hindrances("never came")));
    }
    if (Clock::now() >= start + nextNote) {
      logLine(nextNote < kWorryingJoin ? LogLevel::kInfo : LogLevel::kWarning,
              concat("world ", quote(seat_.world()), " is still joining after ", describe(nextNote),
                     hindrances("did not come yet")));
      nextNote *= 2;
    }
    lock.unlock();
    if (interrupt) interrupt();
    lock.lock();
  }
}

void Rendezvous::onReport(const Clerk::Report& report) {
  if (founding_.settled()) return;
  try {
    if (report.trouble.empty()) {
      follow(report);
    } else if (report.fatal) {
      founding_.refusal = report.trouble;
    } else {
      obstacle_ = report.trouble;
    }
  } catch (const std::system_error& error) {
    founding_.refusal = error.what();
  }
  if (founding_.settled()) changed_.notify_all();
}

void Rendezvous::follow(const Clerk::Report& report) {
  const Claim& claim = founding_.claim;
  const Arbiter usual = claim.isOpen() || report.standalone ? Arbiter::kStore : Arbiter::kMajority;
  founding_.charter = {seat_.card().id, claim.arbiter.value_or(usual), claim.minSize};
  if (std::exchange(record_, report.bytes) != report.bytes) recordSince_ = Clock::now();

  const std::optional<store::Record>& record = report.record;
  const bool live = record && record->view && report.alive;
  isFounder_ = record && record->founder.id == seat_.card().id;
  if (claim.isOpen()) applyTo(live ? record->view : nullptr);
  if (const std::string newer = store::describeNewerRecord(record_); !newer.empty()) {
    founding_.refusal = concat(newer, ". If that world has ended, delete the key ",
                               quote(store::recordKey(seat_.world())), " or choose another name");
  } else if (live) {
    obstacle_ = claim.isOpen() ? "its members did not admit this one: they must call regroup()"
                               : "a member is still in an earlier world of this name";
  } else if (isFounder_) {
    obstacle_.clear();
    application_.reset();
    if (claim.size == 1) founding_.view = View{0, {seat_.card()}, founding_.charter};
  } else if (record && record->state == store::Record::State::kForming) {
    followFounder(record->founder);
  } else if (!record || record->view || Clock::now() > recordSince_ + kBusyPortPatience) {
    obstacle_ = claim.isOpen() ? "the store knows no live world of this name" : "";
    if (!record && !record_.empty()) obstacle_ = "its record is unreadable";
    takeOver();
  }
}

void Rendezvous::followFounder(const Card& founder) {
  const bool underWay = application_ && (application_->stage() == Stage::kDialing ||
                                         application_->stage() == Stage::kWaiting);
  if (underWay && founder.id == appliedTo_) return;
  appliedTo_ = founder.id;
  application_.emplace(seat_, founder, founding_, [this] { onApplicationChange(); });
}

void Rendezvous::applyTo(ViewPtr view) {
  assembly_.apply(std::move(view), [this](const ViewPtr& admitting) {
    if (!founding_.settled()) founding_.view = *admitting;
    changed_.notify_all();
  });
}

void Rendezvous::takeOver() {
  if (clerk_ && founding_.claim.mayFound()) clerk_->replace(record_);
}

void Rendezvous::onApplicationChange() {
  if (founding_.settled()) return changed_.notify_all();
  if (!application_) return;
  obstacle_ = application_->obstacle();
  metFounder_ = metFounder_ || application_->stage() == Stage::kWaiting;
  const auto record = store::Record::decode(record_);
  if (application_->stage() == Stage::kDead && record && record->founder.id == appliedTo_)
    takeOver();
}

Roster Rendezvous::missing() {
  const Claim& claim = founding_.claim;
  if (gathering_ && (isFounder_ || !claim.isOpen())) return gathering_->roster();
  if (application_ && application_->isAttended()) return founding_.roster;
  if (claim.isOpen()) return {};
  Roster roster = founding_.roster;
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
  for (const std::string& clause : {obstacle_, seat_.plane().porter.shortage()}) {
    if (!clause.empty()) text += "; " + clause;
  }
  return text;
}

}  // namespace multiworld::rendezvous
