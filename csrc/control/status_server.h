#pragma once

#include <deque>
#include <map>
#include <set>

#include "control/control_plane.h"
#include "control/status_report.h"

namespace multiworld::control {

class Session;

// Answers `multiworld status --live` for one member, on the control thread. It reads only what that
// thread owns and the sessions' WaitLogs, so neither the program nor an engine can hold it up.
//
// Guarded by the loop's lock.
class StatusServer {
 public:
  StatusServer(ControlPlane& plane, const net::Key& key);
  StatusServer(StatusServer&&) = delete;
  ~StatusServer() { plane_.statusServers.erase(this); }

  void answer(net::IncomingConnection incoming);

  // The events of the member's sessions. A session starts before the previous one has been left.
  void onStart(Session& session);
  void onLoss(const Session& session, int peer, net::LossReason reason);
  void onLeave(const Session& session);

 private:
  struct Loss {
    Cause cause{};
    Time time;
  };

  struct Departure {
    StatusReport::Departure report;
    Time time;
  };

  struct Reply {
    Connection connection;
    Subscription deadline;
  };

  StatusReport report() const;
  void addOutsideWaits(StatusReport& report, const std::set<const Session*>& own, Time now) const;
  static Departure explainDeparture(const Session& session, const std::map<int, Loss>& losses,
                                    int rank);

  ControlPlane& plane_;
  const net::Key key_;
  const Time start_ = Clock::now();
  const Session* session_ = nullptr;  // The latest, until the member leaves it.
  std::map<int, Loss> losses_;        // The neighbours that session_ has lost, by rank.
  std::deque<Departure> departures_;
  std::map<uint64_t, Reply> replies_;  // Those that did not fit into their socket, oldest first.
  uint64_t nextId_ = 0;
};

}  // namespace multiworld::control
