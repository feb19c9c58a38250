// The path of a failure:
//
//   1. A neighbour's control connection closes before it has left, or falls silent, and onLoss() is
//      called. Or an engine finds a mismatch or a missed deadline, and calls revoke().
//   2. applyGossip() records the first cause and sends it to this member's watchers, which do the
//      same. The gossip is sent before any local thread can see the error, so a process that dies
//      of the exception has already named the culprit.
//   3. The EpochStatus ends, and the Epoch tells its engines. Under the same lock the failure
//      reaches the groups of a mesh and their parent. No callback takes part, so user code cannot
//      delay it.
//   4. Each engine closes its links, and then fails its pending operations. Only then does the
//      program hear of the failure. It may then reuse a buffer, which a peer that has not heard yet
//      must not read as data.
//
// A closed data link blames nobody at first, since the peer may have left or be reacting to another
// member's failure. reportLostLink() blames the peer only if no gossip explains the loss within two
// heartbeat timeouts.

#include "control/session.h"

#include <algorithm>
#include <new>
#include <system_error>

#include "base/timing.h"
#include "membership/neighbours.h"
#include "net/listen_options.h"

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
  notWatchingUs_ = unconfirmed_ = {neighbours.begin(), neighbours.end()};

  registrations_.published =
      plane_.heartbeatSender.publish({localMember_->info().id, view_.epoch},
                                     [this](MemberId watcher) { return onNewWatcher(watcher); });
  registrations_.outOfMemory = plane_.loop.onOutOfMemory([this] { onOutOfMemory(); });
  registrations_.connector = std::make_unique<LinkConnector>(
      *localMember_, view_, rank_,
      LinkConnector::Handlers{handlers_.onLink,
                              [this](const std::string& why) { fail(Cause::kAborted, rank_, why); },
                              [this](int peer, const std::string& why) { suspect(peer, why); }});
  localMember_->statusServer().onStart(*this);
  if (Observer* observer = localMember_->observer()) observer->onStart(*this);
  watchNeighbours();
}

void Session::awaitNeighbours(Time deadline, const Interrupt& interrupt) {
  auto lock = plane_.loop.lock();
  // Even after a failure, wait briefly for the neighbours that can still connect. Otherwise they
  // would find this member gone, and blame it instead of the culprit.
  for (;;) {
    if (!localMember_) throw JoinError("this member has left it");
    std::set<int> missing = unconfirmed_;
    missing.insert(notWatchingUs_.begin(), notWatchingUs_.end());
    isConnected_ = missing.empty();
    if (isConnected_) return;  // Even if the epoch is revoked, the join has succeeded.

    const bool lingers = awaitsUnreachableMember();
    if (status_.ended()) {
      const Duration grace = std::clamp<Duration>(heartbeatTimeout_ / 5, kMinUnreachableGracePeriod,
                                                  kMaxUnreachableGracePeriod);
      deadline = std::min(deadline, deadlineIn(lingers ? grace : kLeaveTimeout));
    }
    if ((!lingers && std::ranges::includes(gone_, missing)) || Clock::now() >= deadline) {
      if (gossip_.failedInUse()) return;  // A faster member has already used the epoch.
      failUnconnected(*missing.begin());
      const std::string acceptError = plane_.listener.acceptError();
      throw JoinError(view_.withLabels(status_.endError()->failure.detail +
                                       (acceptError.empty() ? "" : "; " + acceptError)));
    }
    changed_.wait_until(lock, std::min(deadline, deadlineIn(kInterruptPeriod)));
    lock.unlock();
    if (interrupt) interrupt();
    lock.lock();
  }
}

// A member that takes no connections may still make them, and only its watch can tell it why the
// world does not form. In a later epoch every member has been reached before, so it has died.
bool Session::awaitsUnreachableMember() const {
  return view_.epoch == 0 && std::ranges::any_of(unreachable_, [this](int peer) {
           return notWatchingUs_.contains(peer) && !status_.hasLeft(peer);
         });
}

void Session::failUnconnected(int peer) {
  if (status_.hasLeft(peer)) return fail(Cause::kLeft, peer, "gave up joining");
  // A peer that has connected is running, so the address that does not work is its own.
  const bool hasConnected = !notWatchingUs_.contains(peer);
  const MemberInfo& target = view_.members[hasConnected ? peer : rank_];
  const std::string address = joinHostPort(target.ip, target.port);
  fail(Cause::kTimeout, peer,
       hasConnected ? concat("cannot be reached at ", address, " (No answer) from rank ", rank_,
                             "; ", net::kUnreachableRemedy)
                    : concat("did not connect to rank ", rank_, " at ", address));
}

void Session::revoke(Failure failure) {
  const auto lock = plane_.loop.lock();
  revokeLocked(std::move(failure));
}

void Session::revokeLocked(Failure failure) {
  if (active()) applyGossip({.failure = std::move(failure), .inUse = isConnected_});
}

void Session::leave(std::vector<Fd> unflushed) {
  // Declared before `lock`, because the LocalMember's destructor takes the same lock.
  std::shared_ptr<LocalMember> localMember;
  const auto lock = plane_.loop.lock();
  for (Fd& socket : unflushed) plane_.closer.close(std::move(socket));
  if (!localMember_) return;
  localMember_->statusServer().onLeave(*this);
  if (registrations_.published) {
    GossipUpdate update{.departed = {rank_}};
    Observer* observer = localMember_->observer();
    if (observer != nullptr && observer->onLeave(*this)) update.abstained = {rank_};
    gossip_.merge(update, 0);
    flushGossip();
  }
  const char* why = superseded_ ? "this member has regrouped since" : "this member has left it";
  status_.end({world_, view_.epoch, {Cause::kLeft, {rank_}, why}, view_.labelOf()}, false);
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

void Session::reportTimeout(uint64_t number, std::vector<int> awaited, std::string what) {
  const auto lock = plane_.loop.lock();
  if (!active() || registrations_.stragglerQuery) return;
  applyGossip(gossip_.newStragglerQuery(number));
  registrations_.stragglerQuery = plane_.loop.after(
      kStragglerQueryTimeout, [this, awaited = std::move(awaited), what = std::move(what)] {
        const std::vector<int> late = gossip_.stragglers();
        const std::string detail =
            late.empty()
                ? concat(what, " on rank ", rank_, ", waiting for ", describeRanks(awaited))
                : concat(what, ": ", describeRanks(late), " did not call it");
        applyGossip({.failure = Failure{Cause::kTimeout, late.empty() ? awaited : late, detail},
                     .inUse = true});
      });
}

std::string Session::onNewWatcher(MemberId watcher) {
  if (notWatchingUs_.erase(view_.rankOf(watcher)) > 0) onNeighbourConnected();
  return encodeGossip(gossip_.snapshot());
}

// While all is well, only the last of these ends the wait, so the others need not wake the caller.
void Session::onNeighbourConnected() {
  if (!gone_.empty() || (unconfirmed_.empty() && notWatchingUs_.empty())) changed_.notify_all();
}

void Session::watchNeighbours() {
  if (localMember_->isAlone()) return;
  for (const int peer : neighboursOf(rank_, gossip_.departed())) {
    if (status_.ended() || registrations_.watches.contains(peer)) continue;
    if (!unconfirmed_.contains(peer)) replacements_.insert(peer);
    const MemberInfo& info = view_.members[peer];
    try {
      registrations_.watches[peer] = plane_.heartbeatMonitor.watch(
          info, localMember_->key(),
          {localMember_->hello(net::Purpose::kWatch, info.id, view_.epoch), heartbeatTimeout_,
           std::bind_front(&Session::onGossip, this, peer),
           std::bind_front(&Session::onLoss, this, peer)});
    } catch (const std::system_error& error) {
      fail(Cause::kAborted, rank_, error.what());
    }
  }
}

// Prefixes the generation. A watch names only a member and an epoch number, and two members that
// were forced into different views may agree on both.
std::string Session::encodeGossip(const GossipUpdate& update) const {
  return encode(view_.config.generation) + update.encode();
}

void Session::onGossip(int peer, std::string_view bytes) {
  if (Reader(bytes).get<uint64_t>() != view_.config.generation) {
    gone_.insert(peer);
    changed_.notify_all();
    if (Observer* observer = localMember_->observer()) observer->onConflict(*this, peer);
    return applyGossip(
        {Failure{Cause::kMismatch,
                 {std::min(rank_, peer), std::max(rank_, peer)},
                 concat("rank ", peer, " has another list of members than rank ", rank_)}});
  }
  const GossipUpdate update = GossipUpdate::decode(bytes.substr(sizeof(uint64_t)), view_.size());
  replacements_.erase(peer);
  if (unconfirmed_.erase(peer) > 0) onNeighbourConnected();
  applyGossip(update);
}

void Session::onLoss(int peer, net::LossReason reason, const std::string& why) {
  const MemberInfo& info = view_.members[peer];
  gone_.insert(peer);
  changed_.notify_all();
  localMember_->statusServer().onLoss(*this, peer, reason);
  if (Observer* observer = localMember_->observer()) observer->onLoss(*this, peer, reason);
  const auto failUnreachable = [&](Cause cause) {
    unreachable_.insert(peer);
    fail(cause, peer,
         concat("cannot be reached at ", joinHostPort(info.ip, info.port), " (", why,
                ") from rank ", rank_, "; ", net::kUnreachableRemedy));
  };
  if (reason == net::LossReason::kSilent) {
    why.empty() ? fail(Cause::kSilent, peer, "has been silent for " + describe(heartbeatTimeout_))
                : failUnreachable(Cause::kSilent);
  } else if (replacements_.contains(peer)) {
    // The peer was gone before this watch began, and its leave may have been lost with the members
    // between us. Had it crashed, one of its own neighbours would have revoked the epoch.
    applyGossip({.departed = {peer}});
  } else if (reason == net::LossReason::kGone) {
    fail(Cause::kLeft, peer, "gave up joining");
  } else if (!why.empty()) {
    failUnreachable(Cause::kExited);
  } else {
    fail(Cause::kExited, peer, "exited");
  }
}

// Blames `peer` for a lost data link, unless gossip explains the loss first. The wait is longer
// than it takes to detect a frozen member, since one may be holding up the gossip.
void Session::suspect(int peer, const std::string& why) {
  if (!active() || status_.hasLeft(peer) || registrations_.suspicions.contains(peer)) return;
  const Time deadline = later(deadlineIn(heartbeatTimeout_), heartbeatTimeout_);
  registrations_.suspicions[peer] = plane_.loop.at(deadline, [this, peer, why] {
    if (status_.ended()) return;
    if (Observer* observer = localMember_->observer()) observer->onConflict(*this, peer);
    fail(Cause::kExited, peer, concat("has no data link to rank ", rank_, " (", why, ")"));
  });
}

void Session::fail(Cause cause, int culprit, const std::string& what) {
  applyGossip({Failure{cause, {culprit}, concat("rank ", culprit, " ", what)}});
}

// The allocation may have failed inside applyGossip(), after the failure was merged but before it
// was acted on. A second merge would find nothing new, so the remaining steps are repeated here.
void Session::onOutOfMemory() {
  fail(Cause::kAborted, rank_, explain(std::bad_alloc()));
  const GossipUpdate all = gossip_.snapshot();
  if (!all.failure) return;
  broadcast(all);
  status_.end({world_, view_.epoch, *all.failure, view_.labelOf()}, true);
  changed_.notify_all();
  handlers_.onStatusChange();
}

void Session::applyGossip(const GossipUpdate& update) {
  const GossipUpdate fresh = gossip_.merge(update, collectivesCalled());
  if (fresh.empty()) return;

  // A failure must be sent before any local thread can see it. A process that exits on the error
  // has then named the culprit before its own sockets close. Other updates are batched.
  if (fresh.failure) {
    flushGossip();
  } else if (!registrations_.gossipTimer) {
    registrations_.gossipTimer = plane_.loop.after(kGossipDelay, [this] { flushGossip(); });
  }

  for (const int peer : fresh.departed) {
    // A neighbour's leave, relayed by others, can arrive before its confirmation of our watch.
    if (!status_.ended() && !fresh.failure) unconfirmed_.erase(peer);
    gone_.insert(peer);
    registrations_.watches.erase(peer);
    registrations_.suspicions.erase(peer);
    if (status_.ended()) continue;
    status_.departed_[peer] = true;
    registrations_.connector->departed(peer);
  }
  if (fresh.failure) status_.end({world_, view_.epoch, *fresh.failure, view_.labelOf()}, true);
  status_.waiting_ = gossip_.waiting();
  if (Observer* observer = localMember_->observer()) observer->onGossip(*this, fresh);
  if (!fresh.departed.empty()) watchNeighbours();
  if (fresh.failure || !fresh.departed.empty()) {
    changed_.notify_all();
    handlers_.onStatusChange();
  }
}

void Session::flushGossip() {
  registrations_.gossipTimer = {};
  broadcast(gossip_.takeUnsent());
}

void Session::broadcast(const GossipUpdate& update) {
  plane_.heartbeatSender.broadcast({localMember_->info().id, view_.epoch}, encodeGossip(update));
}

}  // namespace multiworld::control
