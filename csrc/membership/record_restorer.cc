#include "membership/record_restorer.h"

#include "base/text.h"
#include "base/timing.h"

namespace multiworld {
namespace {

using Kind = MembershipMessage::Kind;

// A round asks twice per heartbeat timeout, and fails once this many requests have had no answer.
constexpr int kMaxRequestsPerRound = 4;

}  // namespace

void RecordRestorer::onProposalFailed(bool mayBeStored) {
  proposing_ = false;
  mayBeStored_ = mayBeStored_ || mayBeStored;
}

void RecordRestorer::start() {
  if (stage_ == Stage::kIdle) beginRound(std::nullopt);
}

void RecordRestorer::receive(const MembershipMessage& message) {
  if (message.kind == Kind::kConfirmRequest) {
    unanswered_[message.rank] = message.round;
  } else if (!message.refusal.why.empty()) {
    objections_[message.rank] = message.refusal.why;
  } else if (message.round == round_) {
    unconfirmed_.erase(message.rank);
  }
}

void RecordRestorer::onReply(const RestoreReply& reply) {
  if (stage_ != Stage::kWriting) return;
  reply.claim ? beginRound(reply.claim) : end(reply.error);
}

void RecordRestorer::step(Time now) {
  // The answers wait for the result of a proposal, which mostly is that the record is missing.
  if (!proposing_) {
    const Refusal objection{mayBeStored_ ? "proposed a view that the store may have taken" : ""};
    for (const auto& [rank, round] : std::exchange(unanswered_, {})) {
      output_.messages.push_back(
          {rank, {.kind = Kind::kConfirmReply, .refusal = objection, .round = round}});
    }
  }
  if (stage_ == Stage::kAsking) advanceRound(now);
}

void RecordRestorer::beginRound(std::optional<uint64_t> claim) {
  stage_ = Stage::kAsking;
  claim_ = claim;
  ++round_;
  for (int rank = 0; rank < view_->size(); ++rank) unconfirmed_.insert(rank);
  roundStart_.reset();
  requestsSent_ = 0;
  nextRequest_ = nextStep_ = {};
}

void RecordRestorer::advanceRound(Time now) {
  if (!roundStart_) roundStart_ = now;
  // A member abstains only if none of its proposals can have been stored, which is a confirmation.
  for (const int rank : peers_.abstained) unconfirmed_.erase(rank);
  if (unconfirmed_.empty()) {
    stage_ = Stage::kWriting;
    output_.request = {view_, claim_};
    return;
  }
  if (std::string obstacle = findObstacle(); !obstacle.empty()) {
    // The abstention of a member that has left may still be on its way.
    nextStep_ = *roundStart_ + kCoordinatorGracePeriod;
    if (now >= nextStep_) end(std::move(obstacle));
    return;
  }
  if (now >= nextRequest_) {
    if (requestsSent_++ == kMaxRequestsPerRound) {
      const std::vector<int> silent(unconfirmed_.begin(), unconfirmed_.end());
      return end(describeRanks(silent) + " did not answer");
    }
    for (const int rank : unconfirmed_) {
      output_.messages.push_back({rank, {.kind = Kind::kConfirmRequest, .round = round_}});
    }
    nextRequest_ = later(now, heartbeatTimeout_ / 2);
  }
  nextStep_ = nextRequest_;
}

// Returns a clause that says why this round cannot finish, or an empty string.
std::string RecordRestorer::findObstacle() const {
  for (const auto& [rank, objection] : objections_) {
    if (unconfirmed_.contains(rank))
      return concat(describeRanks(std::vector{rank}), " ", objection);
  }
  std::vector<int> dead;
  for (const auto& [rank, state] : peers_.lost) {
    if (state == MemberState::kDead && unconfirmed_.contains(rank)) dead.push_back(rank);
  }
  return dead.empty() ? "" : describeRanks(dead) + " ended without confirming the record";
}

void RecordRestorer::end(std::string error) {
  stage_ = Stage::kIdle;
  output_.ended = true;
  output_.error = std::move(error);
}

}  // namespace multiworld
