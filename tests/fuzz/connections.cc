// Targets for both sides of the handshake, the bootstrap and the control connections. The input is
// what the other side sends.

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
#include "transport/shm/shm_transport.h"
#include "world/runtime.h"

namespace multiworld::fuzz {
namespace {

using namespace control;
using namespace net;
using namespace rendezvous;
using namespace store;

constexpr MemberId kLocalId = 2;

// One member serves all inputs, so that its listening sockets stay open.
LocalMember& localMember() {
  static LocalMember& kept =
      *new LocalMember(Runtime::get().plane,
                       {.world = "w", .ip = "127.0.0.1", .heartbeatTimeout = 60s, .id = kLocalId});
  return kept;
}

Address localAddress() {
  return transport::ShmTransport::addressOf(localMember().plane().process);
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

// A Harness holds the loop's lock, so declare it before any object that the lock guards.
class Harness {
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

  // Dials the local member with the right secret, and sends it the pieces of `input` as frames.
  void sendAsDialer(Purpose purpose, std::string_view input) {
    Fd socket;
    const Dialer dialer(plane.loop, localAddress(), localMember().hello(purpose, kLocalId, 0),
                        localMember().key(), [&](Dialer::Result result) {
                          socket = result.connection.release();
                          end();
                        });
    awaitEnd();
    if (!socket) return;
    unlocked([&] {
      sendAndFinish(socket, framesOf(input));
      awaitClose(socket);
    });
  }

  // Registers a member that has the right secret, and sends `input` to whoever dials it.
  MemberInfo sendAsListener(std::string_view input) {
    MemberInfo info = localMember().info();
    ++info.id;
    registration_ = plane.listener.add(
        info.id, {"w", localMember().key(), [this, input](IncomingConnection incoming) {
                    accepted_ = std::move(incoming).accept().release();
                    sendAndFinish(accepted_, framesOf(input));
                  }});
    return info;
  }

  ~Harness() { closeWithReset(std::move(accepted_)); }

  // Closes a socket by a reset, so that a long run does not fill the host's ports with TIME_WAIT.
  static void closeWithReset(Fd socket) {
    const linger none{1, 0};
    setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &none, sizeof none);
  }

 private:
  EventLoop::Lock lock_ = plane.loop.lock();
  std::counting_semaphore<> ended_{0};
  Subscription registration_;
  Fd accepted_;
};

Fd awaitConnection(const Fd& listener) {
  pollfd watched{listener.get(), POLLIN, 0};
  while (poll(&watched, 1, -1) <= 0) {
  }
  return acceptFrom(listener);
}

// The listener's side of the handshake. The input is not split into frames.
const Target kListener(
    "listener",
    [] {
      const std::string hello = encodeHello({Purpose::kLink, "w", 0, 1, 1});
      return Inputs{encode(hello, encode(Digest{})), "GET / HTTP/1.1\r\n\r\n"};
    },
    [](std::string_view input) {
      Harness harness;
      const Subscription registration = harness.plane.listener.add(
          1, {"w", keyFor("secret"), [](IncomingConnection) { MULTIWORLD_ASSERT(false); }});
      harness.unlocked([&] {
        const Fd socket = connectTo(localAddress());
        sendAndFinish(socket, input);
        awaitClose(socket);
      });
    });

// The dialer's side of the handshake. The socket stops listening, so that a retry fails at once.
const Target kDialer(
    "dialer",
    [] {
      return Inputs{encode(newChallenge(), Transcript::refusal(HandshakeStatus::kAccepted)),
                    encode(busyFrame())};
    },
    [](std::string_view input) {
      Harness harness;
      const Address address = Address::abstract(concat("multiworld-fuzz/", randomId()));
      Fd listener = listenOn(address);
      const Dialer dialer(harness.plane.loop, address, {}, keyFor("secret"),
                          [&](Dialer::Result result) {
                            MULTIWORLD_ASSERT(result.status != HandshakeStatus::kAccepted);
                            harness.end();
                          });
      const Fd socket = awaitConnection(listener);
      listener.reset();
      sendAndFinish(socket, input);
      harness.awaitEnd();
    });

const Target kBootstrapRoot(
    "bootstrap_root",
    [] {
      const auto joinRequest = [](int rank) {
        return encodeWith(MemberInfo{.id = 9}, BootstrapFrame::kJoinRequest, rank, 2, true,
                          Arbiter::kStore) +
               encode(2, true, true);
      };
      return Inputs{joined({"0", joinRequest(1)}), joined({"1", joinRequest(kAnyRank)})};
    },
    [](std::string_view input) {
      const auto pieces = piecesOf(input);
      if (pieces.size() < 2) return;
      Harness harness;
      BootstrapState state{{pieces[0] == "1" ? kAnyRank : 0, pieces[0] == "2" ? 3 : 2}};
      const BootstrapRoot root(localMember(), state, [] {});
      harness.sendAsDialer(Purpose::kJoin, input.substr(pieces[1].data() - input.data()));
      if (state.view) {
        MULTIWORLD_ASSERT(state.view->size() == state.request.size);
        MULTIWORLD_ASSERT(state.view->members[0] == localMember().info());
      }
    });

const Target kBootstrapClient(
    "bootstrap_client",
    [] {
      return Inputs{joined({encode(BootstrapFrame::kHeartbeat),
                            encode(BootstrapFrame::kMissingRanks, std::vector{2}, std::vector{0},
                                   std::string("label")),
                            encodeWith(viewOfSize(3), BootstrapFrame::kView)}),
                    encode(BootstrapFrame::kReject, std::string("no"))};
    },
    [](std::string_view input) {
      Harness harness;
      BootstrapState state{{1, 3}};
      const BootstrapClient client(localMember(), harness.sendAsListener(input), state, [&] {
        if (client.stage() == BootstrapClient::Stage::kEnded) harness.end();
      });
      harness.awaitEnd();
      MULTIWORLD_ASSERT(!state.view || state.view->rankOf(kLocalId) == 1);
    });

const Target kHeartbeatSender(
    "heartbeat_sender",
    [] {
      const auto watch = [](uint64_t id, uint64_t epoch) {
        return encode(ControlFrame::kWatch, id, kLocalId, epoch, MemberId{9}, Duration(1s).count());
      };
      return Inputs{joined({watch(1, 1), watch(2, 0), watch(3, 2),
                            encode(ControlFrame::kMembership, uint64_t{1}, std::string("message")),
                            encode(ControlFrame::kUnwatch, uint64_t{3})})};
    },
    [](std::string_view input) {
      Harness harness;
      const Subscription published = harness.plane.heartbeatSender.publish(
          {kLocalId, 1}, [](MemberId) { return "gossip"; }, [](std::string_view) {});
      harness.sendAsDialer(Purpose::kWatch, input);
    });

// A HeartbeatMonitor numbers its watches from 0.
const Target kHeartbeatMonitor(
    "heartbeat_monitor",
    [] {
      return Inputs{joined({encode(ControlFrame::kHeartbeat),
                            encode(ControlFrame::kGossip, uint64_t{0}, std::string("gossip")),
                            encode(ControlFrame::kGone, uint64_t{0})})};
    },
    [](std::string_view input) {
      Harness harness;
      HeartbeatMonitor heartbeatMonitor(harness.plane.loop);
      const MemberInfo info = harness.sendAsListener(input);
      const HeartbeatMonitor::Handle handle = heartbeatMonitor.watch(
          info, localMember().key(),
          {localMember().hello(Purpose::kWatch, info.id, 0), 60s, [](std::string_view) {},
           [&](LossReason, const std::string&) { harness.end(); }});
      harness.awaitEnd();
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
      } catch (const TcpStoreClient::Unreachable&) {
      }
      Harness::closeWithReset(served.get());
    });

}  // namespace
}  // namespace multiworld::fuzz
