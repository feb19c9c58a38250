#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "control/control_plane.h"
#include "control/status_server.h"
#include "membership/gossip.h"

namespace multiworld::control {

class Session;

// Receives the events of a member's sessions. A session calls it under the loop's lock, and it must
// not call back into any session.
class Observer {
 public:
  virtual ~Observer() = default;

  virtual void onStart(Session& session) = 0;
  virtual void onGossip(const Session& session, const GossipUpdate& update) = 0;
  virtual void onLoss(const Session& session, int peer, net::LossReason loss) = 0;
  virtual void onConflict(const Session& session, int peer) = 0;

  // Returns whether the leave message may state that this member never voted on the next view.
  virtual bool onLeave(const Session& session) = 0;
};

struct MemberOptions {
  std::string world;
  std::string secret{};
  std::string ip{};  // The address to listen on. Empty: the member has no peers.
  bool sharesMemory = true;
  Duration heartbeatTimeout{};
  std::string metadata{};
  MemberId id = randomId();
  net::ListenOptions listen{};
  std::string label{};  // Empty: the host's name and the process id.
};

// This process's member of one world, from before it joins until it has left. It holds the member's
// identity and listening sockets, and routes incoming connections by their purpose.
//
// The constructor and destructor take the loop's lock. The accessors of constant state need no
// lock. For every other method, the caller holds it.
class LocalMember {
 public:
  using Handler = std::function<void(net::IncomingConnection)>;

  // Throws std::system_error if it cannot listen.
  LocalMember(ControlPlane& plane, const MemberOptions& options);
  LocalMember(LocalMember&&) = delete;
  ~LocalMember();

  ControlPlane& plane() const { return plane_; }
  const MemberInfo& info() const { return info_; }
  const std::string& world() const { return world_; }
  const net::Key& key() const { return key_; }
  Duration heartbeatTimeout() const { return heartbeatTimeout_; }

  bool isAlone() const { return info_.ip.empty(); }

  // Whether the member's address is a guess, which its join may replace.
  bool mayChangeAddress() const { return mayChangeAddress_; }
  const std::string& fallbackIp() const { return fallbackIp_; }

  net::Hello hello(net::Purpose purpose, MemberId to, uint64_t epoch) const {
    return {purpose, world_, epoch, info_.id, to};
  }

  StatusServer& statusServer() const { return *registrations_.statusServer; }

  Observer* observer() const { return observer_; }
  Subscription observe(Observer& observer);

  // Handles bootstrap connections. Without a handler, they are refused with kFormed.
  Subscription acceptJoiners(Handler handler);

  // Handles the links of `epoch`. Those that arrived before this call are handed over at once.
  Subscription acceptLinks(uint64_t epoch, Handler handler);

 private:
  // What this member has registered with the control plane. Made and destroyed under the lock.
  struct Registrations {
    std::vector<std::shared_ptr<net::Listener::ListenSocket>> sockets;
    std::unique_ptr<StatusServer> statusServer;
    Subscription withListener;
    Subscription withHeartbeatSender;
    std::vector<net::IncomingConnection> earlyLinks;  // For epochs that have not started.
  };

  void route(net::IncomingConnection incoming);

  ControlPlane& plane_;
  const std::string world_;
  const net::Key key_;
  const Duration heartbeatTimeout_;
  const bool mayChangeAddress_;
  const std::string fallbackIp_;
  MemberInfo info_;
  Registrations registrations_;
  Observer* observer_ = nullptr;
  Handler onJoiner_;
  std::map<uint64_t, Handler> onLink_;  // By epoch.
  uint64_t nextEpoch_ = 0;
};

}  // namespace multiworld::control
