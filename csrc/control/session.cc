#include "control/session.h"

#include <algorithm>
#include <new>
#include <system_error>

#include "base/timing.h"
#include "membership/neighbours.h"

namespace multiworld::control {

Session::Session(std::shared_ptr<LocalMember> localMember, View view)
    : plane_(localMember->plane()),
      world_(localMember->world()),
      heartbeatTimeout_(localMember->heartbeatTimeout()),
      view_(std::move(view)),
      rank_(view_.rankOf(localMember->info().id)),
      status_(view_.size()),
      localMember_(std::move(localMember)),
      gossip_(rank_, view_.size()) {
  MULTIWORLD_ASSERT(rank_ >= 0);
}

void Session::start(Handlers handlers) {
  const auto lock = plane_.loop.lock();
  handlers_ = std::move(handlers);
  const std::vector<int> neighbours = neighboursOf(rank_, gossip_.departed());
  unwatching_ = unheard_ = {neighbours.begin(), neighbours.end()};

  registrations_.published = plane_.heartbeatSender.publish(
      {localMember_->info().id, view_.epoch}, [this](MemberId watcher) { return greet(watcher); });
  registrations_.outOfMemory = plane_.loop.onOutOfMemory([this] { onOutOfMemory(); });
  registrations_.connector = std::make_unique<LinkConnector>(
      *localMember_, view_, rank_,
      LinkConnector::Handlers{handlers_.onLink,
                              [this](const std::string& why) { fail(Cause::kAborted, rank_, why); },
                              [this](int peer, const std::string& why) { suspect(peer, why); }});
  if (Observer* observer = localMember_->observer()) observer->onStart(*this);
  watchNeighbours();
}

void Session::awaitNeighbours(Time deadline, const Interrupt& interrupt) {
  auto lock = plane_.loop.lock();
  // Even after a failure this waits for the neighbours who can still come, or they would find this
  // member gone and blame it instead of the culprit.
  for (;;) {
    if (!localMember_) throw JoinError("this member has left it");
    std::set<int> unlinked = unheard_;
    unlinked.insert(unwatching_.begin(), unwatching_.end());
    isLinked_ = unlinked.empty();
    if (isLinked_) return;  // A failure now belongs to the world, not to the join.

    if (status_.ended()) deadline = std::min(deadline, deadlineIn(kLeaveTimeout));
    if (std::ranges::includes(lost_, unlinked) || Clock::now() >= deadline) {
      if (gossip_.failedInUse()) return;  // So does this one: a quicker member has had the world.
      const int peer = *unlinked.begin();
      status_.hasLeft(peer)
          ? fail(Cause::kLeft, peer, "gave up joining")
          : fail(Cause::kTimeout, peer, concat("did not connect to rank ", rank_));
      const std::string shortage = plane_.listener.shortage();
      throw JoinError(status_.ending()->failure.detail + (shortage.empty() ? "" : "; " + shortage));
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
  std::shared_ptr<LocalMember>
      localMember;  // Its destructor takes the lock, so it must outlive ours.
  const auto lock = plane_.loop.lock();
  for (Fd& socket : unflushed) plane_.closer.close(std::move(socket));
  if (!localMember_) return;
  if (registrations_.published) {
    GossipUpdate goodbye{.departed = {rank_}};
    if (localMember_->observer() != nullptr && localMember_->observer()->onLeave(*this))
      goodbye.abstained = {rank_};
    gossip_.learn(goodbye, 0);
    tell();
  }
  const char* why = superseded_ ? "this member has regrouped since" : "this member has left it";
  status_.end({world_, view_.epoch, {Cause::kLeft, {rank_}, why}}, false);
  registrations_ = {};
  handlers_ = {};
  localMember = std::move(localMember_);
}

void Session::openLink(int peer, Lane lane) {
  const auto lock = plane_.loop.lock();
  if (active()) registrations_.connector->open(peer, lane);
}

void Session::reportLostLink(int peer) {
  const auto lock = plane_.loop.lock();
  suspect(peer, "Connection closed");
}

void Session::reportOverdue(uint64_t number, std::vector<int> awaited, std::string what) {
  const auto lock = plane_.loop.lock();
  if (!active() || registrations_.stragglerQuery) return;
  learn(gossip_.stragglerQueryFor(number));
  registrations_.stragglerQuery = plane_.loop.after(
      kStragglerQueryTimeout, [this, awaited = std::move(awaited), what = std::move(what)] {
        const std::vector<int> late = gossip_.absent();
        const std::string detail =
            late.empty()
                ? concat(what, " on rank ", rank_, ", waiting for ", describeRanks(awaited))
                : concat(what, ": ", describeRanks(late), " did not call it");
        learn({.failure = Failure{Cause::kTimeout, late.empty() ? awaited : late, detail},
               .inUse = true});
      });
}

std::string Session::greet(MemberId watcher) {
  unwatching_.erase(view_.rankOf(watcher));
  wakeJoiner();
  return seal(gossip_.everything());
}

void Session::watchNeighbours() {
  if (localMember_->isAlone()) return;
  for (const int peer : neighboursOf(rank_, gossip_.departed())) {
    if (status_.ended() || registrations_.watches.contains(peer)) continue;
    if (!unheard_.contains(peer)) standIns_.insert(peer);
    const MemberInfo& info = view_.members[peer];
    try {
      registrations_.watches[peer] = plane_.heartbeatMonitor.watch(
          info, localMember_->key(),
          {localMember_->hello(net::Purpose::kWatch, info.id, view_.epoch), heartbeatTimeout_,
           [this, peer](std::string_view bytes) { onGossip(peer, bytes); },
           [this, peer](net::LossReason loss, const std::string& why) {
             onLoss(peer, loss, why);
           }});
    } catch (const std::system_error& error) {
      fail(Cause::kAborted, rank_, error.what());
    }
  }
}

// A watch names only a member and an epoch's number, which views of two generations may share.
std::string Session::seal(const GossipUpdate& update) const {
  return encode(view_.config.generation) + update.encode();
}

void Session::onGossip(int peer, std::string_view sealed) {
  if (Reader(sealed).get<uint64_t>() != view_.config.generation) {
    lost_.insert(peer);
    wakeJoiner();
    if (Observer* observer = localMember_->observer()) observer->onSevered(*this, peer);
    return learn(
        {Failure{Cause::kMismatch,
                 {std::min(rank_, peer), std::max(rank_, peer)},
                 concat("rank ", peer, " has another list of members than rank ", rank_)}});
  }
  const GossipUpdate update = GossipUpdate::decode(sealed.substr(sizeof(uint64_t)), view_.size());
  standIns_.erase(peer);
  if (unheard_.erase(peer) > 0) wakeJoiner();
  learn(update);
}

void Session::onLoss(int peer, net::LossReason loss, const std::string& why) {
  const MemberInfo& info = view_.members[peer];
  lost_.insert(peer);
  wakeJoiner();
  if (Observer* observer = localMember_->observer()) observer->onLoss(*this, peer, loss);
  if (loss == net::LossReason::kSilent) {
    fail(Cause::kSilent, peer, "has been silent for " + describe(heartbeatTimeout_));
  } else if (standIns_.contains(peer)) {
    // It was gone before we came to watch it, and its goodbye may have been lost with the members
    // between us. Had it died, any neighbour it still had would have revoked the epoch.
    learn({.departed = {peer}});
  } else if (loss == net::LossReason::kGone) {
    fail(Cause::kLeft, peer, "gave up joining");
  } else if (!why.empty()) {
    fail(Cause::kExited, peer,
         concat("cannot be reached at ", joinHostPort(info.ip, info.port), " (", why, ")"));
  } else {
    fail(Cause::kExited, peer, "exited");
  }
}

void Session::suspect(int peer, const std::string& why) {
  if (!active() || status_.hasLeft(peer) || registrations_.suspicions.contains(peer)) return;
  // Longer than it takes to find a frozen member, who might be the one holding up the news.
  const Time status = later(deadlineIn(heartbeatTimeout_), heartbeatTimeout_);
  registrations_.suspicions[peer] = plane_.loop.at(status, [this, peer, why] {
    if (status_.ended()) return;
    if (Observer* observer = localMember_->observer()) observer->onSevered(*this, peer);
    fail(Cause::kExited, peer, concat("has no data link to rank ", rank_, " (", why, ")"));
  });
}

void Session::fail(Cause cause, int culprit, const std::string& predicate) {
  learn({Failure{cause, {culprit}, concat("rank ", culprit, " ", predicate)}});
}

// The handler that failed may have been inside learn(), so its last steps are repeated.
void Session::onOutOfMemory() {
  fail(Cause::kAborted, rank_, explain(std::bad_alloc()));
  const GossipUpdate all = gossip_.everything();
  if (!all.failure) return;
  plane_.heartbeatSender.tell({localMember_->info().id, view_.epoch}, seal(all));
  status_.end({world_, view_.epoch, *all.failure}, true);
  wakeJoiner();
  handlers_.onStatusChange();
}

void Session::learn(const GossipUpdate& update) {
  const GossipUpdate fresh = gossip_.learn(update, collectivesCalled());
  if (fresh.empty()) return;

  // A failure goes out before anyone here can see it, so that a process which exits on the error
  // has named the culprit before its own sockets close. Other news is gathered for a moment.
  if (fresh.failure) {
    tell();
  } else if (!registrations_.telling) {
    registrations_.telling = plane_.loop.after(kGossipDelay, [this] { tell(); });
  }

  for (const int peer : fresh.departed) {
    // News of a first neighbour's goodbye can overtake its confirmation of our watch.
    if (!status_.ended() && !fresh.failure) unheard_.erase(peer);
    lost_.insert(peer);
    registrations_.watches.erase(peer);
    registrations_.suspicions.erase(peer);
    if (status_.ended()) continue;
    status_.departed_[peer] = true;
    registrations_.connector->departed(peer);
  }
  if (fresh.failure) status_.end({world_, view_.epoch, *fresh.failure}, true);
  status_.waiting_ = gossip_.waiting();
  if (Observer* observer = localMember_->observer()) observer->onGossip(*this, fresh);
  if (!fresh.departed.empty()) watchNeighbours();
  if (fresh.failure || !fresh.departed.empty()) {
    wakeJoiner();
    handlers_.onStatusChange();
  }
}

void Session::wakeJoiner() {
  joinerHasNews_ = true;
  changed_.notify_all();
}

void Session::tell() {
  registrations_.telling = {};
  plane_.heartbeatSender.tell({localMember_->info().id, view_.epoch}, seal(gossip_.takeUnsent()));
}

}  // namespace multiworld::control
