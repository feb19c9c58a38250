#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "control/control_plane.h"
#include "membership/gossip.h"

namespace multiworld::control {

class Session;

// Hears what a seat's sessions find. It is called under the loop's lock, from inside a session, and
// must not call back into one.
class Observer {
 public:
  virtual ~Observer() = default;

  virtual void onStart(Session& session) = 0;
  virtual void onGossip(const Session& session, const GossipUpdate& update) = 0;
  virtual void onLoss(const Session& session, int peer, net::LossReason loss) = 0;
  virtual void onSevered(const Session& session, int peer) = 0;

  // Returns whether the goodbye may say that this member never voted on the next view.
  virtual bool onLeave(const Session& session) = 0;
};

struct MemberOptions {
  std::string world;
  std::string secret{};
  std::string ip{};  // The one address to listen on and to advertise. Without one, it is alone.
  bool sharesMemory = true;
  Duration heartbeatTimeout{};
  std::string metadata{};
  MemberId id = randomId();
};

// One member's place in its process, from before it joins until it has left: its identity, its
// listeners, and the routing of those who dial it.
//
// The constructor and destructor take the loop's lock. The accessors need none; the rest needs it.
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

  net::Hello hello(net::Purpose purpose, MemberId to, uint64_t epoch) const {
    return {purpose, world_, epoch, info_.id, to};
  }

  Observer* observer() const { return observer_; }
  Subscription observe(Observer& observer);

  // Without a handler, would-be founders are told that the world has formed.
  Subscription takeJoiners(Handler handler);

  // Links that came before their epoch started here are handed over at once.
  Subscription takeLinks(uint64_t epoch, Handler handler);

 private:
  // What the seat holds in the plane. It is made and destroyed under the lock.
  struct Registrations {
    std::vector<std::shared_ptr<net::Listener::ListenSocket>> doors;
    Subscription withListener;
    Subscription withHeartbeatSender;
    std::multimap<uint64_t, net::IncomingConnection> earlyLinks;  // By epoch.
  };

  void route(net::IncomingConnection incoming);

  ControlPlane& plane_;
  const std::string world_;
  const net::Key key_;
  const Duration heartbeatTimeout_;
  MemberInfo info_;
  Registrations registrations_;
  Observer* observer_ = nullptr;
  Handler onJoiner_;
  std::map<uint64_t, Handler> onLink_;  // By epoch.
  uint64_t nextEpoch_ = 0;
};

// Says, once per process, that links use TCP where they could have used shared memory.
void warnOfNoSharedMemory(const std::string& why);

}  // namespace multiworld::control
