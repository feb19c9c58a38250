// Each end of each kind of control connection, with the input for its peer.

#include <poll.h>

#include <future>
#include <semaphore>

#include "base/timing.h"
#include "io/socket.h"
#include "net/control_connection.h"
#include "rendezvous/bootstrap_client.h"
#include "rendezvous/bootstrap_root.h"
#include "store/tcp_store_client.h"
#include "target.h"
#include "world/runtime.h"

namespace multiworld::fuzz {
namespace {

using namespace control;
using namespace net;
using namespace rendezvous;
using namespace store;

constexpr MemberId kOwn = 2;

// It keeps the doors open from one input to the next.
LocalMember& localMember() {
  static LocalMember& kept = *new LocalMember(
      Runtime::get().plane, {.world = "w", .ip = "127.0.0.1", .heartbeatTimeout = 60s, .id = kOwn});
  return kept;
}

Address localDoor() {
  return localAddressOf(localMember().plane().process);
}

std::string framesOf(std::string_view input) {
  std::string stream;
  for (const std::string_view piece : piecesOf(input)) stream += encode(piece);
  return stream;
}

template <typename... Fields>
std::string encodeWith(const auto& last, const Fields&... fields) {
  Writer out;
  last.write(out.put(fields...));
  return out.take();
}

// Holds the loop's lock, so declare it before whatever that guards.
class Scene {
 public:
  ControlPlane& plane = localMember().plane();

  void unlocked(const std::function<void()>& action) {
    lock_.unlock();
    action();
    lock_.lock();
  }

  void end() { ended_.release(); }
  void awaitEnd() {
    unlocked([this] { ended_.acquire(); });
  }

  // Dials the seat with its secret, and plays `input` to it.
  void playDialer(Purpose purpose, std::string_view input) {
    Fd socket;
    const Dialer dial(plane.loop, localDoor(), localMember().hello(purpose, kOwn, 0),
                      localMember().key(), [&](Dialer::Result result) {
                        socket = result.connection.release();
                        end();
                      });
    awaitEnd();
    if (!socket) return;
    unlocked([&] {
      sendAndFinish(socket, framesOf(input));
      awaitHangUp(socket);
    });
  }

  // A member with the secret, who plays `input` to whoever dials it.
  MemberInfo playAcceptor(std::string_view input) {
    MemberInfo info = localMember().info();
    ++info.id;
    acceptor_ = plane.listener.add(
        info.id, {"w", localMember().key(), [this, input](IncomingConnection incoming) {
                    accepted_ = std::move(incoming).accept().release();
                    sendAndFinish(accepted_, framesOf(input));
                  }});
    return info;
  }

  ~Scene() { abandon(std::move(accepted_)); }

  // Closes a socket by a reset, so that a long run does not fill the host's ports with TIME_WAIT.
  static void abandon(Fd socket) {
    const linger none{1, 0};
    setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &none, sizeof none);
  }

 private:
  EventLoop::Lock lock_ = plane.loop.lock();
  std::counting_semaphore<> ended_{0};
  Subscription acceptor_;
  Fd accepted_;
};

Fd awaitConnection(const Fd& listener) {
  pollfd watched{listener.get(), POLLIN, 0};
  while (poll(&watched, 1, -1) <= 0) {
  }
  return acceptFrom(listener);
}

// The acceptor's side of a handshake, on raw bytes.
const Target kDoor(
    "door",
    [] {
      const std::string hello = encodeHello({Purpose::kLink, "w", 0, 1, 1});
      return Inputs{encode(hello, encode(Digest{})), "GET / HTTP/1.1\r\n\r\n"};
    },
    [](std::string_view input) {
      Scene scene;
      const Subscription guarded = scene.plane.listener.add(
          1, {"w", keyFor("secret"), [](IncomingConnection) { MULTIWORLD_ASSERT(false); }});
      scene.unlocked([&] {
        const Fd socket = connectTo(localDoor());
        sendAndFinish(socket, input);
        awaitHangUp(socket);
      });
    });

// The dialer's side. When it dials again, nobody listens.
const Target kDial(
    "dial",
    [] {
      return Inputs{encode(newChallenge(), Transcript::refusal(HandshakeStatus::kAccepted)),
                    encode(dismissal())};
    },
    [](std::string_view input) {
      Scene scene;
      const Address address = Address::abstract(concat("multiworld-fuzz/", randomId()));
      Fd listener = listenOn(address);
      const Dialer dial(scene.plane.loop, address, {}, keyFor("secret"),
                        [&](Dialer::Result result) {
                          MULTIWORLD_ASSERT(result.status != HandshakeStatus::kAccepted);
                          scene.end();
                        });
      const Fd socket = awaitConnection(listener);
      listener.reset();
      sendAndFinish(socket, input);
      scene.awaitEnd();
    });

const Target kFounder(
    "founder",
    [] {
      const auto apply = [](int rank) {
        return encodeWith(MemberInfo{.id = 9}, BootstrapFrame::kApply, rank, 2, true,
                          Arbiter::kStore);
      };
      return Inputs{joined({"0", apply(1)}), joined({"1", apply(kAnyRank)})};
    },
    [](std::string_view input) {
      const auto pieces = piecesOf(input);
      if (pieces.size() < 2) return;
      Scene scene;
      BootstrapState state{{pieces[0] == "1" ? kAnyRank : 0, pieces[0] == "2" ? 3 : 2}};
      const BootstrapRoot gathering(localMember(), state, [] {});
      scene.playDialer(Purpose::kJoin, input.substr(pieces[1].data() - input.data()));
      if (state.view) {
        MULTIWORLD_ASSERT(state.view->size() == state.request.size);
        MULTIWORLD_ASSERT(state.view->members[0] == localMember().info());
      }
    });

const Target kJoiner(
    "applicant",
    [] {
      return Inputs{joined({encode(BootstrapFrame::kHeartbeat),
                            encode(BootstrapFrame::kMissingRanks, std::vector{2}, std::vector{0}),
                            encodeWith(viewOfSize(3), BootstrapFrame::kWelcome)}),
                    encode(BootstrapFrame::kReject, std::string("no"))};
    },
    [](std::string_view input) {
      Scene scene;
      BootstrapState state{{1, 3}};
      const BootstrapClient application(localMember(), scene.playAcceptor(input), state, [&] {
        if (application.stage() == BootstrapClient::Stage::kEnded) scene.end();
      });
      scene.awaitEnd();
      MULTIWORLD_ASSERT(!state.view || state.view->rankOf(kOwn) == 1);
    });

const Target kBeacon(
    "beacon",
    [] {
      const auto watch = [](uint64_t id, uint64_t epoch) {
        return encode(ControlFrame::kWatch, id, kOwn, epoch, MemberId{9}, Duration(1s).count());
      };
      return Inputs{joined({watch(1, 1), watch(2, 0), watch(3, 2),
                            encode(ControlFrame::kMembership, uint64_t{1}, std::string("mail")),
                            encode(ControlFrame::kUnwatch, uint64_t{3})})};
    },
    [](std::string_view input) {
      Scene scene;
      const Subscription published = scene.plane.heartbeatSender.publish(
          {kOwn, 1}, [](MemberId) { return "news"; }, [](std::string_view) {});
      scene.playDialer(Purpose::kWatch, input);
    });

// A HeartbeatMonitor numbers its watches from 0.
const Target kLookout(
    "lookout",
    [] {
      return Inputs{joined({encode(ControlFrame::kHeartbeat),
                            encode(ControlFrame::kGossip, uint64_t{0}, std::string("news")),
                            encode(ControlFrame::kGone, uint64_t{0})})};
    },
    [](std::string_view input) {
      Scene scene;
      HeartbeatMonitor heartbeatMonitor(scene.plane.loop);
      const MemberInfo info = scene.playAcceptor(input);
      const HeartbeatMonitor::Handle handle = heartbeatMonitor.watch(
          info, localMember().key(),
          {localMember().hello(Purpose::kWatch, info.id, 0), 60s, [](std::string_view) {},
           [&](LossReason, const std::string&) { scene.end(); }});
      scene.awaitEnd();
    });

// The replies of a TCPStore.
const Target kStore(
    "store",
    [] {
      const std::string value = encode(uint64_t{5}) + "value";
      return Inputs{"\r\n\r\n" + value + value + encode(int64_t{1})};
    },
    [](std::string_view input) {
      static const Fd listener = listenOn(*Address::parse("127.0.0.1", 0));
      TcpStoreClient client("127.0.0.1", Address::of(listener.get()).port());
      std::future<Fd> served = std::async(std::launch::async, [input] {
        Fd socket = awaitConnection(listener);
        sendAndFinish(socket, input);
        return socket;
      });
      try {
        MULTIWORLD_ASSERT(client.read("key").size() < input.size());
        client.replace("key", "", "value");
        client.erase("key");
      } catch (const JoinError&) {
      } catch (const TcpStoreClient::Absent&) {
      }
      Scene::abandon(served.get());
    });

}  // namespace
}  // namespace multiworld::fuzz
