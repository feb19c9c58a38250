// The methods of World that move it to the epoch that its arbiter chooses.

#include <unordered_set>

#include "base/log.h"
#include "world/world.h"

namespace multiworld {
namespace {

// A new epoch that fails before its neighbours have connected starts another round, up to this
// many.
constexpr int kMaxRounds = 10;

// For example, "rank 2 of epoch 0 went, 1 joined".
std::string describeChange(const View& before, const View& after) {
  std::unordered_set<MemberId> present;
  for (const MemberInfo& member : after.members) present.insert(member.id);
  std::vector<int> gone;
  for (int rank = 0; rank < before.size(); ++rank) {
    if (!present.contains(before.members[rank].id)) gone.push_back(rank);
  }
  return concat(gone.empty() ? "nobody" : concat(describeRanks(gone), " of epoch ", before.epoch),
                " went, ", after.size() - before.size() + std::ssize(gone), " joined");
}

}  // namespace

void World::regroup(Duration timeout, const Interrupt& interrupt) {
  const auto explain = [this](const std::exception& why) {
    return concat("world ", quote(name_), " did not regroup: ", why.what());
  };
  try {
    changeMembers([&] { membership_ ? runRegroupRounds(timeout, interrupt) : regroupFake(); });
  } catch (const EvictedError& error) {
    destroy();
    throw EvictedError(explain(error));
  } catch (const RegroupError& error) {
    throw RegroupError(explain(error));
  }
}

void World::watchStalls(StallLimits limits) {
  if (membership_ && !runtime_.isInherited()) membership_->watchStalls(limits);
}

void World::setPaused(bool isPaused) {
  if (membership_) membership_->setPaused(isPaused);
}

void World::exclude(MemberId id) {
  if (membership_ && !runtime_.isInherited()) membership_->exclude(id);
}

std::vector<MemberId> World::excluded() {
  if (!membership_ || runtime_.isInherited()) return {};
  return membership_->excluded();
}

void World::changeMembers(const std::function<void()>& change) {
  if (regrouping_.exchange(true)) {
    throw RegroupError("another thread of this member is regrouping it");
  }
  const Subscription clearFlag([this] { regrouping_ = false; });
  const std::shared_ptr<Epoch> before = epoch();
  try {
    change();
  } catch (...) {
    destroyExpiredChildren();  // A change that fails may still have started an epoch.
    throw;
  }
  destroyExpiredChildren();
  const std::shared_ptr<Epoch> after = epoch();
  if (after == before) return;
  const std::string own = concat("this member as rank ", after->rank(), " of ", after->size());
  const std::string others = describeChange(before->view(), after->view());
  logLine(LogLevel::kInfo,
          concat("world ", quote(name_), " regrouped into epoch ", after->view().epoch, ", with ",
                 own, ": ", others, labelsFor(own, after->view().labelOf()),
                 labelsFor(others, before->view().labelOf(), "was")));
}

void World::runRegroupRounds(Duration timeout, const Interrupt& interrupt) {
  for (int round = 1;; ++round) {
    const std::shared_ptr<Epoch> current = epoch();
    control::WaitLog& waits = current->session().waits();
    waits.show({.kind = control::Wait::Kind::kRegroup,
                .describe = [] { return "regroup()"; },
                .since = Clock::now()});
    const Subscription clear([&waits] { waits.clear(control::Wait::Kind::kRegroup); });
    const ViewPtr view =
        membership_->regroup(current->view().epoch, deadlineIn(timeout), interrupt);
    const auto failure = view ? startAndConnectEpoch(*view, std::nullopt, interrupt) : std::nullopt;
    if (!failure) return;
    if (round == kMaxRounds) {
      throw RegroupError(concat(round, " new epochs in a row failed; in the last, ", *failure));
    }
  }
}

// A fake world has no peers, so the next epoch keeps the same view.
void World::regroupFake() {
  const std::shared_ptr<Epoch> before = epoch();
  if (!before->status().ended()) return;
  const std::lock_guard transition(transitionMutex_);
  if (destroyed_) throw RegroupError("this member has left it");
  View view = before->view();
  ++view.epoch;
  before->leave({});
  const MemberInfo& self = view.members[before->rank()];
  const auto localMember = std::make_shared<control::LocalMember>(
      runtime_.plane, control::MemberOptions{.world = name_, .id = self.id, .label = self.label});
  startEpoch(localMember, std::move(view));
}

}  // namespace multiworld
