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
  virtual void onNews(const Session& session, const News& news) = 0;
  virtual void onLoss(const Session& session, int peer, net::Loss loss) = 0;
  virtual void onSevered(const Session& session, int peer) = 0;

  // Returns whether the goodbye may say that this member never voted on the next view.
  virtual bool onLeave(const Session& session) = 0;
};

struct SeatOptions {
  std::string world;
  std::string secret{};
  std::string ip{};  // The one address to listen on and to advertise. Without one, it is alone.
  bool sharesMemory = true;
  Duration heartbeatTimeout{};
  std::string note{};
  MemberId id = randomId();
};

// One member's place in its process, from before it joins until it has left: its identity, its
// listeners, and the routing of those who dial it.
//
// The constructor and destructor take the loop's lock. The accessors need none; the rest needs it.
class Seat {
 public:
  using Handler = std::function<void(net::Arrival)>;

  // Throws std::system_error if it cannot listen.
  Seat(Plane& plane, const SeatOptions& options);
  Seat(Seat&&) = delete;
  ~Seat();

  Plane& plane() const { return plane_; }
  const Card& card() const { return card_; }
  const std::string& world() const { return world_; }
  const net::Key& key() const { return key_; }
  Duration heartbeatTimeout() const { return heartbeatTimeout_; }

  bool isAlone() const { return card_.ip.empty(); }

  net::Hello hello(net::Purpose purpose, MemberId to, uint64_t epoch) const {
    return {purpose, world_, epoch, card_.id, to};
  }

  Observer* observer() const { return observer_; }
  Subscription observe(Observer& observer);

  // Without a handler, would-be founders are told that the world has formed.
  Subscription takeJoiners(Handler handler);

  // Links that came before their epoch started here are handed over at once.
  Subscription takeLinks(uint64_t epoch, Handler handler);

 private:
  // What the seat holds in the plane. It is made and destroyed under the lock.
  struct Presence {
    std::vector<std::shared_ptr<net::Porter::Door>> doors;
    Subscription withPorter;
    Subscription withBeacon;
    std::multimap<uint64_t, net::Arrival> earlyLinks;  // By epoch.
  };

  void route(net::Arrival arrival);

  Plane& plane_;
  const std::string world_;
  const net::Key key_;
  const Duration heartbeatTimeout_;
  Card card_;
  Presence presence_;
  Observer* observer_ = nullptr;
  Handler onJoiner_;
  std::map<uint64_t, Handler> onLink_;  // By epoch.
  uint64_t nextEpoch_ = 0;
};

// Says, once per process, that links use TCP where they could have used shared memory.
void warnOfNoSharedMemory(const std::string& why);

}  // namespace multiworld::control
