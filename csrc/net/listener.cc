#include "net/listener.h"

#include <algorithm>
#include <cerrno>

#include "base/log.h"
#include "base/timing.h"
#include "io/machine.h"
#include "io/socket.h"

namespace multiworld::net {
namespace {

// Unfinished handshakes are limited, so that they cannot use up the descriptors of the process.
size_t mostStrangers() {
  return std::clamp<size_t>(descriptorLimit() / 8, 4, 256);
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

Listener::ListenSocket::ListenSocket(Listener& listener, const Address& address)
    : listener_(listener), socket_(listenOn(address)), address_(Address::of(socket_.get())) {
  listen();
}

void Listener::ListenSocket::listen() {
  waiting_ = listener_.loop_.watch(socket_.get(), EPOLLIN, [this] { accept(); });
}

void Listener::ListenSocket::accept() {
  if (Fd socket = acceptFrom(socket_)) {
    if (address_.family() == AF_UNIX && !peerIsSameUser(socket)) return;
    listener_.greet(std::move(socket), address_);
  } else if (const int error = errno; error != EAGAIN && error != ECONNABORTED) {
    listener_.onShortage(error);
    waiting_ = listener_.loop_.after(kAcceptPause, [this] { listen(); });
  }
}

std::shared_ptr<Listener::ListenSocket> Listener::door(const Address& address) {
  auto& known = doors_[std::string(address.bytes())];
  std::shared_ptr<ListenSocket> door = known.lock();
  if (!door) known = door = std::make_shared<ListenSocket>(*this, address);
  return door;
}

Subscription Listener::add(MemberId id, Registration registration) {
  registrations_.emplace(id, std::move(registration));
  return Subscription([this, id] { registrations_.erase(id); });
}

std::string Listener::shortage() const {
  if (Clock::now() >= shortageEnds_) return "";
  return systemError(shortageError_, "accept a connection").what();
}

void Listener::onShortage(int error) {
  const bool isNew = shortage().empty();
  shortageError_ = error;
  shortageEnds_ = deadlineIn(10 * kAcceptPause);
  if (isNew) logLine(LogLevel::kWarning, shortage());
}

// A member says hello at once, so the silent go first.
void Listener::makeRoom() {
  const auto silent = std::ranges::find_if(
      strangers_, [](const auto& entry) { return entry.second.hello.empty(); });
  dismiss((silent != strangers_.end() ? silent : strangers_.begin())->first);
}

// It may be a member after all, who must not take this for a death.
void Listener::dismiss(uint64_t id) {
  strangers_.extract(id).mapped().connection.send(dismissal());
}

void Listener::greet(Fd socket, const Address& door) {
  if (strangers_.size() >= mostStrangers()) makeRoom();
  const uint64_t id = nextStranger_++;
  Connection connection(loop_, std::move(socket),
                        {[this, id](std::string_view frame) { onFrame(id, frame); },
                         [this, id](int) { strangers_.erase(id); }, kHandshakeFrameLimit});
  PendingConnection& stranger = strangers_[id];
  stranger.connection = std::move(connection);
  stranger.door = door;
  stranger.deadline = loop_.after(kHandshakeTimeout, [this, id] { dismiss(id); });
}

void Listener::onFrame(uint64_t id, std::string_view frame) {
  PendingConnection& stranger = strangers_.at(id);
  if (!stranger.hello.empty()) return judge(std::move(strangers_.extract(id).mapped()), frame);

  const bool compatible = versionOf(frame) == kProtocolVersion;
  stranger.hello = frame;
  stranger.challenge = newChallenge();
  stranger.connection.send(stranger.challenge);  // It tells another release our version, too.
  if (!compatible) strangers_.erase(id);
}

void Listener::judge(PendingConnection stranger, std::string_view proof) {
  Hello hello = decodeHello(stranger.hello);
  const auto found = registrations_.find(hello.to);
  if (found == registrations_.end() || found->second.world != hello.world) {
    return stranger.connection.send(Transcript::refusal(HandshakeStatus::kUnknown));
  }
  Transcript transcript(found->second.key, stranger.door, stranger.hello, stranger.challenge);
  if (!transcript.verify(proof)) {
    return stranger.connection.send(Transcript::refusal(HandshakeStatus::kWrongSecret));
  }
  found->second.onIncoming(
      IncomingConnection(std::move(hello), std::move(transcript), std::move(stranger.connection)));
}

}  // namespace multiworld::net
