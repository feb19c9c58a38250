#include "net/listener.h"

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "base/log.h"
#include "base/text.h"
#include "base/timing.h"
#include "base/wire.h"
#include "io/machine.h"
#include "io/socket.h"

namespace multiworld::net {
namespace {

// Limits unfinished handshakes, so that unauthenticated clients cannot use up our descriptors.
size_t maxPendingConnections() {
  return std::clamp<size_t>(descriptorLimit() / 8, 4, 256);
}

Fd listenWithin(const Address& address, const PortRange& ports) {
  if (ports.first == 0) return listenOn(address);
  for (int port = ports.first; std::cmp_less_equal(port, ports.last); ++port) {
    if (std::cmp_equal(port, ports.reserved)) continue;
    try {
      return listenOn(Address::parse(address.ip(), port).value_or(address));
    } catch (const std::system_error& error) {
      if (error.code() != std::errc::address_in_use) throw;
    }
  }
  throw systemError(EADDRINUSE,
                    concat("listen on ", joinHostPort(address.ip(), ports.first),
                           ports.first == ports.last ? "" : concat("-", ports.last),
                           " (MULTIWORLD_PORTS must have a port for each process of a host)"));
}

}  // namespace

IncomingConnection::IncomingConnection(Hello hello, Transcript transcript, Connection connection)
    : hello_(std::move(hello)),
      transcript_(std::move(transcript)),
      connection_(std::move(connection)) {
  connection_.setHandlers({[](std::string_view) {}, [](int) {}, 0});
}

Connection IncomingConnection::accept() && {
  connection_.send(transcript_.signStatus(HandshakeStatus::kAccepted));
  return std::move(connection_);
}

void IncomingConnection::refuse(HandshakeStatus status) && {
  connection_.send(transcript_.signStatus(status));
  connection_ = {};
}

Listener::ListenSocket::ListenSocket(Listener& listener, Fd socket)
    : listener_(listener), socket_(std::move(socket)), address_(Address::of(socket_.get())) {
  listen();
}

void Listener::ListenSocket::listen() {
  wakeup_ = listener_.loop_.watch(socket_.get(), EPOLLIN, [this] { accept(); });
}

void Listener::ListenSocket::accept() {
  if (Fd socket = acceptFrom(socket_)) {
    if (address_.family() == AF_UNIX && !peerIsSameUser(socket)) return;
    listener_.startHandshake(std::move(socket), address_);
  } else if (const int error = errno; error != EAGAIN && error != ECONNABORTED) {
    listener_.onAcceptError(error);
    wakeup_ = listener_.loop_.after(kAcceptRetryDelay, [this] { listen(); });
  }
}

std::shared_ptr<Listener::ListenSocket> Listener::listenSocket(const Address& address,
                                                               const PortRange& ports) {
  auto& known = sockets_[encode(address.bytes(), ports.first, ports.last)];
  std::shared_ptr<ListenSocket> socket = known.lock();
  if (!socket) known = socket = std::make_shared<ListenSocket>(*this, listenWithin(address, ports));
  return socket;
}

Subscription Listener::add(MemberId id, Registration registration) {
  registrations_.emplace(id, std::move(registration));
  return Subscription([this, id] { registrations_.erase(id); });
}

std::string Listener::acceptError() const {
  if (Clock::now() >= errorExpiry_) return "";
  return systemError(lastError_, "accept a connection").what();
}

void Listener::onAcceptError(int error) {
  const bool isNew = acceptError().empty();
  lastError_ = error;
  errorExpiry_ = deadlineIn(10 * kAcceptRetryDelay);
  if (isNew) logLine(LogLevel::kWarning, acceptError());
}

// The dialer may be a real member. Busy tells it to dial again, rather than report us as dead.
void Listener::closeAsBusy(uint64_t id) {
  pending_.extract(id).mapped().connection.send(busyFrame());
}

void Listener::startHandshake(Fd socket, const Address& localAddress) {
  if (pending_.size() >= maxPendingConnections()) {
    // A real member sends its Hello at once, so prefer to drop a connection that has sent nothing.
    const auto silent = std::ranges::find_if(
        pending_, [](const auto& entry) { return entry.second.hello.empty(); });
    closeAsBusy((silent != pending_.end() ? silent : pending_.begin())->first);
  }
  const uint64_t id = nextId_++;
  Connection connection(loop_, std::move(socket),
                        {[this, id](std::string_view frame) { onFrame(id, frame); },
                         [this, id](int) { pending_.erase(id); }, kHandshakeFrameLimit});
  PendingConnection& pending = pending_[id];
  pending.connection = std::move(connection);
  pending.localAddress = localAddress;
  pending.deadline = loop_.after(kHandshakeTimeout, [this, id] { closeAsBusy(id); });
}

void Listener::onFrame(uint64_t id, std::string_view frame) {
  PendingConnection& pending = pending_.at(id);
  if (!pending.hello.empty()) return authenticate(std::move(pending_.extract(id).mapped()), frame);

  const bool compatible = versionOf(frame) == kProtocolVersion;
  pending.hello = frame;
  pending.challenge = newChallenge();
  pending.connection.send(pending.challenge);  // An incompatible dialer needs our version too.
  if (compatible) return;
  const PendingConnection refused = std::move(pending_.extract(id).mapped());
  noteOtherRelease(refused.hello);
}

// The dialer has not been authenticated, so it must not end a join or fill the log. It is reported
// only if it knows a member's id, and once per member.
void Listener::noteOtherRelease(std::string_view frame) {
  const Hello hello = decodeHello(frame);
  const auto found = registrations_.find(hello.to);
  if (found == registrations_.end() || found->second.world != hello.world) return;
  std::string& clause = found->second.refusedRelease;
  if (!clause.empty()) return;
  clause = "refused a process that runs an incompatible release of multiworld: " +
           describeOtherProtocol(versionOf(frame));
  logLine(LogLevel::kWarning, concat("world ", quote(hello.world), " ", clause));
}

std::string Listener::refusedRelease(MemberId id) const {
  const auto found = registrations_.find(id);
  if (found == registrations_.end() || found->second.refusedRelease.empty()) return "";
  return "this member " + found->second.refusedRelease;
}

void Listener::authenticate(PendingConnection pending, std::string_view proof) {
  Hello hello = decodeHello(pending.hello);
  const auto found = registrations_.find(hello.to);
  if (found == registrations_.end() || found->second.world != hello.world) {
    return pending.connection.send(Transcript::refusal(HandshakeStatus::kUnknown));
  }
  const Address& reached = pending.localAddress;
  const bool isOwnSocket = std::ranges::equal(reached.bytes(), found->second.bound.bytes());
  const Address dialed = isOwnSocket ? found->second.advertised.value_or(reached) : reached;
  Transcript transcript(found->second.key, dialed, pending.hello, pending.challenge);
  if (!transcript.verify(proof)) {
    return pending.connection.send(Transcript::refusal(HandshakeStatus::kWrongSecret));
  }
  found->second.onIncoming(
      IncomingConnection(std::move(hello), std::move(transcript), std::move(pending.connection)));
}

}  // namespace multiworld::net
