#pragma once

// Puts a world's record back into a store arbiter that has lost it.
//
// The lost record may have held the next view, and then the store must not choose another. So the
// record of epoch e goes back only if no successor of e has ever been stored:
//
//   1. The restorer puts a claim under the world's key: a value that is never used again, and on
//      which no proposal can succeed.
//   2. Every member confirms that it is in e, and that no proposal of its own can have been stored.
//      A member that has left said so when it abstained. A dead one cannot, which ends the attempt.
//   3. The restorer replaces the claim with the record, by a compare-and-set.
//
// If step 3 succeeds, the claim has been in place since step 1, so no view was stored meanwhile.
// Step 2 shows that none was stored earlier. That holds however late a write arrives, and however
// often the store is lost. Without the claim, a late write could put e back after a second loss,
// when the world has moved on.
//
// The members are asked before step 1 too, so that a world that cannot be restored leaves the key
// to its successor. That cannot replace step 2: until the claim arrives, another member may put the
// record back, the world may move on, and the store may be lost again.

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "membership/coordinator.h"

namespace multiworld {

// Without a claim, this asks for step 1, and with one for step 3.
struct RestoreRequest {
  ViewPtr view;
  std::optional<uint64_t> claim{};
};

// If both fields are empty, the store holds the world's record.
struct RestoreReply {
  std::optional<uint64_t> claim{};  // The claim that step 1 has put in place.
  std::string error{};
};

// One member's part in one epoch: it confirms, and it restores when it is told to. Several members
// may restore at once, which costs time but is safe.
class RecordRestorer {
 public:
  struct Output {
    std::vector<std::pair<int, MembershipMessage>> messages;  // With the recipient's rank.
    std::optional<RestoreRequest> request;
    bool ended = false;
    std::string error;  // Why the attempt that ended has failed, if it has.
  };

  // `peers` must outlive the restorer.
  RecordRestorer(ViewPtr view, Duration heartbeatTimeout, const PeerStates& peers)
      : view_(std::move(view)), heartbeatTimeout_(heartbeatTimeout), peers_(peers) {}

  // This member's own proposals to the store, of which one is under way at a time.
  void onProposal() { proposing_ = true; }
  void onProposalFailed(bool mayBeStored);
  bool mayHaveStoredView() const { return proposing_ || mayBeStored_; }

  // Begins an attempt, unless one is under way.
  void start();

  // Handles a kConfirmRequest or a kConfirmReply from a member of the view.
  void receive(const MembershipMessage& message);
  void onReply(const RestoreReply& reply);

  // Call this after every event, and at nextStep().
  void step(Time now);
  Time nextStep() const { return stage_ == Stage::kAsking ? nextStep_ : kNever; }

  bool isActive() const { return stage_ != Stage::kIdle; }

  Output takeOutput() { return std::exchange(output_, {}); }

 private:
  enum class Stage : uint8_t { kIdle, kAsking, kWriting };

  void beginRound(std::optional<uint64_t> claim);
  void advanceRound(Time now);
  std::string findObstacle() const;
  void end(std::string error);

  const ViewPtr view_;
  const Duration heartbeatTimeout_;
  const PeerStates& peers_;

  // As a member that confirms.
  bool proposing_ = false;
  bool mayBeStored_ = false;
  std::map<int, uint64_t> unanswered_;  // The latest round of each rank that has asked.

  // As the member that restores.
  Stage stage_ = Stage::kIdle;
  std::optional<uint64_t> claim_;
  uint64_t round_ = 0;
  std::set<int> unconfirmed_;
  std::map<int, std::string> objections_;  // By rank. An objection holds for the whole epoch.
  std::optional<Time> roundStart_;
  int requestsSent_ = 0;
  Time nextRequest_{};
  Time nextStep_{};
  Output output_;
};

}  // namespace multiworld
