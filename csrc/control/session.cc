#include "control/session.h"

#include <algorithm>
#include <new>
#include <system_error>

#include "base/timing.h"
#include "membership/neighbours.h"

namespace multiworld::control {

Session::Session(std::shared_ptr<Seat> seat, View view)
    : plane_(seat->plane()),
      world_(seat->world()),
      heartbeatTimeout_(seat->heartbeatTimeout()),
      view_(std::move(view)),
      rank_(view_.rankOf(seat->card().id)),
      fate_(view_.size()),
      seat_(std::move(seat)),
      ledger_(rank_, view_.size()) {
  MULTIWORLD_ASSERT(rank_ >= 0);
}

void Session::start(Handlers handlers) {
  const auto lock = plane_.loop.lock();
  handlers_ = std::move(handlers);
  const std::vector<int> neighbours = neighboursOf(rank_, ledger_.departed());
  unwatching_ = unheard_ = {neighbours.begin(), neighbours.end()};

  presence_.published = plane_.beacon.publish({seat_->card().id, view_.epoch},
                                              [this](MemberId watcher) { return greet(watcher); });
  presence_.outOfMemory = plane_.loop.onOutOfMemory([this] { onOutOfMemory(); });
  presence_.linker = std::make_unique<Linker>(
      *seat_, view_, rank_,
      Linker::Handlers{handlers_.onLink,
                       [this](const std::string& why) { fail(Cause::kAborted, rank_, why); },
                       [this](int peer, const std::string& why) { suspect(peer, why); }});
  if (Observer* observer = seat_->observer()) observer->onStart(*this);
  watchNeighbours();
}

void Session::awaitNeighbours(Time deadline, const Interrupt& interrupt) {
  auto lock = plane_.loop.lock();
  // Even after a failure this waits for the neighbours who can still come, or they would find this
  // member gone and blame it instead of the culprit.
  for (;;) {
    if (!seat_) throw JoinError("this member has left it");
    std::set<int> unlinked = unheard_;
    unlinked.insert(unwatching_.begin(), unwatching_.end());
    isLinked_ = unlinked.empty();
    if (isLinked_) return;  // A failure now belongs to the world, not to the join.

    if (fate_.ended()) deadline = std::min(deadline, deadlineIn(kFarewellPatience));
    if (std::ranges::includes(lost_, unlinked) || Clock::now() >= deadline) {
      if (ledger_.failedInUse()) return;  // So does this one: a quicker member has had the world.
      const int peer = *unlinked.begin();
      fate_.hasLeft(peer) ? fail(Cause::kLeft, peer, "gave up joining")
                          : fail(Cause::kTimeout, peer, concat("did not connect to rank ", rank_));
      const std::string shortage = plane_.porter.shortage();
      throw JoinError(fate_.ending()->failure.detail + (shortage.empty() ? "" : "; " + shortage));
    }
    changed_.wait_until(lock, std::min(deadline, deadlineIn(kInterruptPeriod)),
                        [this] { return std::exchange(joinerHasNews_, false); });
    lock.unlock();
    if (interrupt) interrupt();
    lock.lock();
  }
}

void Session::revoke(Failure failure) {
  const auto lock = plane_.loop.lock();
  revokeLocked(std::move(failure));
}

void Session::revokeLocked(Failure failure) {
  if (active()) learn({.failure = std::move(failure), .inUse = isLinked_});
}

void Session::leave(std::vector<Fd> unflushed) {
  std::shared_ptr<Seat> seat;  // Its destructor takes the lock, so it must outlive ours.
  const auto lock = plane_.loop.lock();
  for (Fd& socket : unflushed) plane_.lingerer.close(std::move(socket));
  if (!seat_) return;
  if (presence_.published) {
    News goodbye{.departed = {rank_}};
    if (seat_->observer() != nullptr && seat_->observer()->onLeave(*this))
      goodbye.abstained = {rank_};
    ledger_.learn(goodbye, 0);
    tell();
  }
  const char* why = superseded_ ? "this member has regrouped since" : "this member has left it";
  fate_.end({world_, view_.epoch, {Cause::kLeft, {rank_}, why}}, false);
  presence_ = {};
  handlers_ = {};
  seat = std::move(seat_);
}

void Session::openLink(int peer, Lane lane) {
  const auto lock = plane_.loop.lock();
  if (active()) presence_.linker->open(peer, lane);
}

void Session::reportLostLink(int peer) {
  const auto lock = plane_.loop.lock();
  suspect(peer, "Connection closed");
}

void Session::reportOverdue(uint64_t number, std::vector<int> awaited, std::string what) {
  const auto lock = plane_.loop.lock();
  if (!active() || presence_.rollCall) return;
  learn(ledger_.rollCallFor(number));
  presence_.rollCall = plane_.loop.after(kRollCallPatience, [this, awaited = std::move(awaited),
                                                             what = std::move(what)] {
    const std::vector<int> late = ledger_.absent();
    const std::string detail =
        late.empty() ? concat(what, " on rank ", rank_, ", waiting for ", describeRanks(awaited))
                     : concat(what, ": ", describeRanks(late), " did not call it");
    learn({.failure = Failure{Cause::kTimeout, late.empty() ? awaited : late, detail},
           .inUse = true});
  });
}

std::string Session::greet(MemberId watcher) {
  unwatching_.erase(view_.rankOf(watcher));
  wakeJoiner();
  return seal(ledger_.everything());
}

void Session::watchNeighbours() {
  if (seat_->isAlone()) return;
  for (const int peer : neighboursOf(rank_, ledger_.departed())) {
    if (fate_.ended() || presence_.watches.contains(peer)) continue;
    if (!unheard_.contains(peer)) standIns_.insert(peer);
    const Card& card = view_.members[peer];
    try {
      presence_.watches[peer] = plane_.lookout.watch(
          card, seat_->key(),
          {seat_->hello(net::Purpose::kWatch, card.id, view_.epoch), heartbeatTimeout_,
           [this, peer](std::string_view bytes) { onNews(peer, bytes); },
           [this, peer](net::Loss loss, const std::string& why) { onLoss(peer, loss, why); }});
    } catch (const std::system_error& error) {
      fail(Cause::kAborted, rank_, error.what());
    }
  }
}

// A watch names only a member and an epoch's number, which views of two generations may share.
std::string Session::seal(const News& news) const {
  return encode(view_.charter.generation) + news.encode();
}

void Session::onNews(int peer, std::string_view sealed) {
  if (Reader(sealed).get<uint64_t>() != view_.charter.generation) {
    lost_.insert(peer);
    wakeJoiner();
    if (Observer* observer = seat_->observer()) observer->onSevered(*this, peer);
    return learn(
        {Failure{Cause::kMismatch,
                 {std::min(rank_, peer), std::max(rank_, peer)},
                 concat("rank ", peer, " has another list of members than rank ", rank_)}});
  }
  const News news = News::decode(sealed.substr(sizeof(uint64_t)), view_.size());
  standIns_.erase(peer);
  if (unheard_.erase(peer) > 0) wakeJoiner();
  learn(news);
}

void Session::onLoss(int peer, net::Loss loss, const std::string& why) {
  const Card& card = view_.members[peer];
  lost_.insert(peer);
  wakeJoiner();
  if (Observer* observer = seat_->observer()) observer->onLoss(*this, peer, loss);
  if (loss == net::Loss::kSilent) {
    fail(Cause::kSilent, peer, "has been silent for " + describe(heartbeatTimeout_));
  } else if (standIns_.contains(peer)) {
    // It was gone before we came to watch it, and its goodbye may have been lost with the members
    // between us. Had it died, any neighbour it still had would have revoked the epoch.
    learn({.departed = {peer}});
  } else if (loss == net::Loss::kGone) {
    fail(Cause::kLeft, peer, "gave up joining");
  } else if (!why.empty()) {
    fail(Cause::kExited, peer,
         concat("cannot be reached at ", joinHostPort(card.ip, card.port), " (", why, ")"));
  } else {
    fail(Cause::kExited, peer, "exited");
  }
}

void Session::suspect(int peer, const std::string& why) {
  if (!active() || fate_.hasLeft(peer) || presence_.suspicions.contains(peer)) return;
  // Longer than it takes to find a frozen member, who might be the one holding up the news.
  const Time verdict = later(deadlineIn(heartbeatTimeout_), heartbeatTimeout_);
  presence_.suspicions[peer] = plane_.loop.at(verdict, [this, peer, why] {
    if (fate_.ended()) return;
    if (Observer* observer = seat_->observer()) observer->onSevered(*this, peer);
    fail(Cause::kExited, peer, concat("has no data link to rank ", rank_, " (", why, ")"));
  });
}

void Session::fail(Cause cause, int culprit, const std::string& predicate) {
  learn({Failure{cause, {culprit}, concat("rank ", culprit, " ", predicate)}});
}

// The handler that failed may have been inside learn(), so its last steps are repeated.
void Session::onOutOfMemory() {
  fail(Cause::kAborted, rank_, explain(std::bad_alloc()));
  const News all = ledger_.everything();
  if (!all.failure) return;
  plane_.beacon.tell({seat_->card().id, view_.epoch}, seal(all));
  fate_.end({world_, view_.epoch, *all.failure}, true);
  wakeJoiner();
  handlers_.onFate();
}

void Session::learn(const News& news) {
  const News fresh = ledger_.learn(news, collectivesCalled());
  if (fresh.empty()) return;

  // A failure goes out before anyone here can see it, so that a process which exits on the error
  // has named the culprit before its own sockets close. Other news is gathered for a moment.
  if (fresh.failure) {
    tell();
  } else if (!presence_.telling) {
    presence_.telling = plane_.loop.after(kGossipDelay, [this] { tell(); });
  }

  for (const int peer : fresh.departed) {
    // News of a first neighbour's goodbye can overtake its confirmation of our watch.
    if (!fate_.ended() && !fresh.failure) unheard_.erase(peer);
    lost_.insert(peer);
    presence_.watches.erase(peer);
    presence_.suspicions.erase(peer);
    if (fate_.ended()) continue;
    fate_.departed_[peer] = true;
    presence_.linker->departed(peer);
  }
  if (fresh.failure) fate_.end({world_, view_.epoch, *fresh.failure}, true);
  fate_.waiting_ = ledger_.waiting();
  if (Observer* observer = seat_->observer()) observer->onNews(*this, fresh);
  if (!fresh.departed.empty()) watchNeighbours();
  if (fresh.failure || !fresh.departed.empty()) {
    wakeJoiner();
    handlers_.onFate();
  }
}

void Session::wakeJoiner() {
  joinerHasNews_ = true;
  changed_.notify_all();
}

void Session::tell() {
  presence_.telling = {};
  plane_.beacon.tell({seat_->card().id, view_.epoch}, seal(ledger_.takeUntold()));
}

}  // namespace multiworld::control
