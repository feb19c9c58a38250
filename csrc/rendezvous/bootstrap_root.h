#pragma once

#include <functional>
#include <map>
#include <vector>

#include "control/local_member.h"
#include "rendezvous/bootstrap_state.h"

namespace multiworld::rendezvous {

// Rank 0's side of founding a world (bootstrap_state.h). Guarded by the loop's lock.
class BootstrapRoot {
 public:
  // Calls `onSettled` when it has given `founding` a view or a refusal.
  BootstrapRoot(control::LocalMember& localMember, BootstrapState& state,
                std::function<void()> onSettled);
  BootstrapRoot(BootstrapRoot&&) = delete;

  MissingRanks roster() const;

 private:
  struct Joiner {
    Connection connection;
    int rank = -1;  // Until it has applied.
  };

  void onIncoming(net::IncomingConnection incoming);
  void onApplication(uint64_t id, std::string_view frame);
  void onEnd(uint64_t id);
  void onChange();
  void beat();
  void reject(std::string why);
  void sendToAll(const std::string& frame);

  control::LocalMember& localMember_;
  BootstrapState& state_;
  const std::function<void()> onSettled_;
  std::map<uint64_t, Joiner> joiners_;
  uint64_t nextId_ = 0;
  std::map<int, MemberInfo> present_;  // By rank.
  std::vector<bool> seen_;
  Subscription incoming_;
  Subscription telling_;
  Subscription beating_;
};

}  // namespace multiworld::rendezvous
