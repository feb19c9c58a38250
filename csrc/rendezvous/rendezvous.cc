#include "rendezvous/rendezvous.h"

#include <algorithm>
#include <system_error>

#include "base/log.h"
#include "base/timing.h"
#include "net/control_connection.h"

namespace multiworld::rendezvous {

using Stage = BootstrapClient::Stage;

namespace {

std::string addressOf(const MemberInfo& member) {
  return joinHostPort(member.ip, member.port);
}

std::string describeReport(const DialReport& report, const MemberInfo& root) {
  return concat(report.rank == kAnyRank ? "a member" : concat("rank ", report.rank), ", at ",
                report.ip, ", says that this one cannot be reached at ", addressOf(root), " (",
                report.why, ")");
}

}  // namespace

void throwUnlessMember(const View& view, MemberId id) {
  if (view.rankOf(id) < 0) {
    throw EvictedError("its members admitted this one, and then went on without it");
  }
}

Rendezvous::~Rendezvous() {
  auto lock = localMember_.plane().loop.lock();
  client_.reset();
  root_.reset();
  // A spare keeps its request, but not the handler that refers to this object.
  const MembershipNode& node = membership_.node();
  runLogged([&] { membership_.requestJoin(node.isSpare() ? node.view() : nullptr, {}); });
  if (!watcher_) return;
  watcher_->stop(true);
  if (dialReports_) dialReports_->stop();
  watcher_->await(lock);
  if (dialReports_) dialReports_->await(lock);
  watcher_.reset();
  dialReports_.reset();
}

std::optional<View> Rendezvous::run(std::shared_ptr<store::Store> store, bool keepsRecord,
                                    Time deadline, const Interrupt& interrupt) {
  auto lock = localMember_.plane().loop.lock();
  state_.checksPeers = address_.mayChangeAgain();
  if (state_.request.mayBeRoot()) {
    root_.emplace(localMember_, state_, [this] { changed_.notify_all(); });
  }
  store_ = store;
  const std::string storeAddress = store->restartAddress();
  problem_ =
      concat("the store", storeAddress.empty() ? "" : " at ", storeAddress, " does not answer");
  // Only the default arbiter of a rank 0 depends on who hosts the store.
  const bool asksIfStandalone = state_.request.rank == 0 && !state_.request.arbiter;
  RecordWatcher& watcher = watcher_.emplace(
      localMember_, store, std::bind_front(&Rendezvous::onReport, this), asksIfStandalone);
  DialReports& dialReports = dialReports_.emplace(localMember_, std::move(store),
                                                  std::bind_front(&Rendezvous::onDialReport, this));

  const Time start = Clock::now();
  for (Duration nextLog = kFirstJoinLogDelay;;) {
    changed_.wait_until(lock, std::min(deadline, deadlineIn(kInterruptPeriod)),
                        [this] { return state_.isDone(); });
    if (membership_.node().isSpare()) return std::nullopt;
    if (state_.view) {
      watcher.stop(!keepsRecord);
      dialReports.stop();
      throwUnlessMember(*state_.view, localMember_.info().id);
      return state_.view;
    }
    if (state_.error) throw JoinError(withLabels(*state_.error, state_.labelOf()));
    if (state_.addressChange) throw AddressChange(*state_.addressChange);
    if (isRoot_) dialReports.start();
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
  if (isOver()) return;
  isStoreUnreachable_ = report.isUnreachable;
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
  if (request.acceptsAnyRank()) {
    followLiveView(live ? record->view : nullptr);
    if (state_.isDone()) return;
  }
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
    state_.labels[0] = localMember_.info().label;
    if (root_) root_->onOwnRecord(recordSince_);
  } else if (record && record->state == store::WorldRecord::State::kForming) {
    joinRoot(record->root);
  } else if (!record || record->view || Clock::now() > recordSince_ + kBusyPortTimeout) {
    onVacantRecord(record);
  }
}

// `view` is null if no live world has the name. A newcomer that needs another address to reach the
// members changes it before it asks to be admitted.
void Rendezvous::followLiveView(ViewPtr view) {
  if (std::string conflict = view ? state_.request.stated.conflictWith(view->config) : "";
      !conflict.empty()) {
    state_.error = std::move(conflict);
    return;
  }
  if (view && !awaitsAdmission_) {
    state_.addressChange = addressTowards(localMember_, view->members);
    if (state_.addressChange) return;
  }
  awaitsAdmission_ = view != nullptr;
  requestAdmission(std::move(view));
}

void Rendezvous::onVacantRecord(const std::optional<store::WorldRecord>& record) {
  const bool acceptsAnyRank = state_.request.acceptsAnyRank();
  problem_ = acceptsAnyRank ? "the store knows no live world of this name" : "";
  if (!record && !record_.empty()) problem_ = "its record is unreadable";
  if (record && record->view && acceptsAnyRank && !confirmEnded(*record->view)) return;
  claimRecord();
}

// Members that cannot be reached look the same as members that have ended. Returns false while
// those on another host's loopback may still say that they live.
bool Rendezvous::confirmEnded(const View& view) {
  const std::string address = addressOf(view.members.front());
  state_.labels[0] = view.members.front().label;
  if (!LoopbackQuery::isNeeded(view, localMember_.info())) {
    problem_ += concat("; the rank 0 in its record cannot be reached at ", address, "; ",
                       net::kUnreachableRemedy);
    return true;
  }
  const std::string where =
      concat("its rank 0 listens on another host's loopback, at ", address,
             ". To admit other hosts, start its members with MULTIWORLD_SOCKET_IFNAME set to an "
             "interface that those reach");
  problem_ = "it may have ended; " + where;
  using enum LoopbackQuery::Result;
  const auto result = loopbackQuery_.onRecord(view.config.generation, store::isQueried(record_),
                                              localMember_.heartbeatTimeout(), Clock::now());
  if (result == kSend && watcher_) watcher_->query(record_);
  if (result == kAlive) state_.error = "a world of this name is running, but " + where;
  if (result == kEnded && !std::exchange(warnedOfLoopback_, true)) {
    logLine(LogLevel::kWarning,
            view.withLabels(concat(
                "world ", quote(localMember_.world()),
                " counts as ended, because it does not answer through the store, and ", where)));
  }
  return result == kEnded;
}

// The first choice is the address of this host's name, which is the one that Gloo would use.
void Rendezvous::onDialReport(const std::optional<DialReport>& report,
                              const std::vector<std::string>& hostIps) {
  dialReport_ = report;
  if (report) state_.labels[report->rank] = report->label;
  const bool joinsAnother = awaitsAdmission_ || (client_ && client_->stage() == Stage::kWaiting);
  if (!report || state_.isDone() || joinsAnother || !localMember_.mayChangeAddress() ||
      !address_.mayChangeAgain()) {
    return;
  }
  std::vector<std::string> candidates =
      address_.hasChanged() ? std::vector<std::string>() : hostIps;
  if (!address_.hasChanged() && !localMember_.fallbackIp().empty()) {
    candidates.push_back(localMember_.fallbackIp());
  }
  for (std::string& ip : ipsTowards(report->ip)) candidates.push_back(std::move(ip));
  for (const std::string& ip : candidates) {
    if (isLoopback(ip) || ip == localMember_.info().ip) continue;
    state_.addressChange.emplace(
        ip, withLabels(describeReport(*report, localMember_.info()), state_.labelOf()));
    return changed_.notify_all();
  }
}

void Rendezvous::joinRoot(const MemberInfo& root) {
  state_.labels[0] = root.label;
  const bool inProgress =
      client_ && (client_->stage() == Stage::kConnecting || client_->stage() == Stage::kWaiting);
  if (inProgress && root.id == rootId_) return;
  const bool isNew = std::exchange(rootId_, root.id) != root.id;
  client_.emplace(localMember_, root, state_, [this] { onClientChange(); });
  if (isNew) problem_ = client_->problem();
}

void Rendezvous::requestAdmission(ViewPtr view) {
  membership_.requestJoin(std::move(view), [this](const ViewPtr& admitted) {
    if (!state_.isDone()) state_.view = *admitted;
    changed_.notify_all();
  });
}

void Rendezvous::claimRecord() {
  if (watcher_ && state_.request.mayBeRoot() && !isOver()) watcher_->replace(record_);
}

void Rendezvous::onClientChange() {
  if (state_.isDone()) return changed_.notify_all();
  if (!client_) return;
  problem_ = client_->problem();
  reachedRoot_ = reachedRoot_ || client_->stage() == Stage::kWaiting;
  if (dialReports_) {
    const DialReport report{rootId_, state_.request.rank, localMember_.info().ip,
                            client_->dialFailure(), localMember_.info().label};
    dialReports_->send(report.why.empty() ? std::nullopt : std::optional(report));
  }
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

// Says what the join is waiting for, in clauses that each start with "; ", and then the labels.
// `absentPhrase` describes the ranks that have never connected.
std::string Rendezvous::describeDelay(std::string_view absentPhrase) {
  const auto [neverCame, cameAndWent] = missingRanks();
  const net::Listener& listener = localMember_.plane().listener;
  std::string text;
  if (!neverCame.empty()) text += concat("; ", describeRanks(neverCame), " ", absentPhrase);
  if (!cameAndWent.empty()) text += concat("; ", describeRanks(cameAndWent), " came and went");
  for (const std::string& clause :
       {problem_, describeOwnAddress(!neverCame.empty()), listener.acceptError(),
        listener.refusedRelease(localMember_.info().id)}) {
    if (!clause.empty()) text += "; " + clause;
  }
  return withLabels(text, state_.labelOf());
}

// A clause if this member's address or its store's may be what holds up the join. Otherwise empty.
std::string Rendezvous::describeOwnAddress(bool awaitsRanks) const {
  const MemberInfo& self = localMember_.info();
  const auto store = store_.lock();
  if (store && isStoreUnreachable_) return store->remedy();
  if (dialReport_) return concat(describeReport(*dialReport_, self), "; ", net::kUnreachableRemedy);
  // A member connects to a newcomer as soon as it gets the request, in order to acknowledge it.
  if (awaitsAdmission_ &&
      !localMember_.plane().heartbeatSender.isWatched({self.id, net::kAnyEpoch})) {
    return concat("none has connected to this one, so perhaps it cannot be reached at ",
                  addressOf(self), "; ", net::kUnreachableRemedy);
  }
  if (!isRoot_ || !awaitsRanks) return "";
  if (store && store->isHostedOnLoopback()) {
    return "its store listens only on loopback, so for ranks on other hosts give rank 0 an address "
           "that they can reach, or 0.0.0.0";
  }
  if (isLoopback(self.ip)) return "";
  return concat("the others must be able to reach the store, and this member at ", addressOf(self));
}

}  // namespace multiworld::rendezvous
