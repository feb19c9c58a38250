#include "control/rendezvous.h"

#include <algorithm>
#include <system_error>

#include "base/timing.h"
#include "control/record.h"

namespace multiworld::control {

using Stage = Application::Stage;

Rendezvous::~Rendezvous() {
  auto lock = seat_.plane().loop.lock();
  application_.reset();
  gathering_.reset();
  if (!clerk_) return;
  clerk_->stop(!committed_);
  clerk_->await(lock);
  clerk_.reset();
}

View Rendezvous::meet(std::shared_ptr<Store> store, Time deadline, const Interrupt& interrupt) {
  auto lock = seat_.plane().loop.lock();
  if (founding_.rank == 0) gathering_.emplace(seat_, founding_, [this] { changed_.notify_all(); });
  clerk_.emplace(seat_, std::move(store),
                 [this](Clerk::Report report) { onReport(std::move(report)); });

  for (;;) {
    changed_.wait_until(lock, std::min(deadline, deadlineIn(kInterruptPeriod)),
                        [this] { return founding_.settled(); });
    if (founding_.view) return *founding_.view;
    if (founding_.refusal) throw JoinError(*founding_.refusal);
    if (Clock::now() >= deadline) throw JoinError(founding_.refusal.emplace(whyNot()));
    lock.unlock();
    if (interrupt) interrupt();
    lock.lock();
  }
}

void Rendezvous::onReport(Clerk::Report report) {
  if (founding_.settled()) return;
  try {
    if (report.record) {
      follow(*report.record);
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

void Rendezvous::follow(const std::string& record) {
  const std::optional<Card> founder = decodeRecord(record);
  if (founder && founder->id == seat_.card().id) {
    obstacle_.clear();
    application_.reset();
    if (founding_.size == 1) founding_.view = View{0, {seat_.card()}};
    return;
  }
  if (!founder) {
    obstacle_ = record.empty() ? "" : "its record was written by an incompatible release";
    if (founding_.rank == 0 && clerk_) clerk_->replace(record);
    return;
  }
  const bool underWay = application_ && (application_->stage() == Stage::kDialing ||
                                         application_->stage() == Stage::kWaiting);
  if (underWay && record == record_) return;
  record_ = record;
  application_.emplace(seat_, *founder, founding_, [this] { onApplicationChange(); });
}

void Rendezvous::onApplicationChange() {
  if (founding_.settled()) return changed_.notify_all();
  if (!application_ || !clerk_) return;
  obstacle_ = application_->obstacle();
  metFounder_ = metFounder_ || application_->stage() == Stage::kWaiting;
  if (founding_.rank == 0 && application_->stage() == Stage::kDead) clerk_->replace(record_);
}

std::string Rendezvous::whyNot() {
  Roster& roster = founding_.roster;
  if (gathering_) {
    gathering_->takeRoster();
  } else if (!application_ || !application_->isAttended()) {
    std::vector<int>& list = metFounder_ ? roster.cameAndWent : roster.neverCame;
    list.insert(list.begin(), 0);
  }
  std::string why = "the join timed out";
  if (!roster.neverCame.empty())
    why += concat("; ", describeRanks(roster.neverCame), " never came");
  if (!roster.cameAndWent.empty()) {
    why += concat("; ", describeRanks(roster.cameAndWent), " came and went");
  }
  return obstacle_.empty() ? why : concat(why, "; ", obstacle_);
}

}  // namespace multiworld::control
