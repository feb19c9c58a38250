#pragma once

#include <functional>
#include <map>
#include <vector>

#include "rendezvous/bootstrap_state.h"
#include "control/local_member.h"

namespace multiworld::rendezvous {

// Rank 0's side of founding a world (bootstrap_state.h). Guarded by the loop's lock.
class Gathering {
 public:
  // Calls `onSettled` when it has given `founding` a view or a refusal.
  Gathering(control::Seat& seat, Founding& founding, std::function<void()> onSettled);
  Gathering(Gathering&&) = delete;

  Roster roster() const;

 private:
  struct Applicant {
    Connection connection;
    int rank = -1;  // Until it has applied.
  };

  void onArrival(net::Arrival arrival);
  void onApplication(uint64_t id, std::string_view frame);
  void onEnd(uint64_t id);
  void onChange();
  void beat();
  void reject(std::string why);
  void sendToAll(const std::string& frame);

  control::Seat& seat_;
  Founding& founding_;
  const std::function<void()> onSettled_;
  std::map<uint64_t, Applicant> applicants_;
  uint64_t nextId_ = 0;
  std::map<int, Card> present_;  // By rank.
  std::vector<bool> seen_;
  Subscription arrivals_;
  Subscription telling_;
  Subscription beating_;
};

}  // namespace multiworld::rendezvous
