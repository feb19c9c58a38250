#include "net/dialer.h"

#include <cerrno>
#include <system_error>

#include "base/timing.h"
#include "io/socket.h"

namespace multiworld::net {

Dialer::Dialer(EventLoop& loop, std::optional<Address> address, Hello hello, const Key& key,
               Done done, Fd fdToPass)
    : loop_(loop),
      address_(address),
      hello_(std::move(hello)),
      key_(key),
      fdToPass_(std::move(fdToPass)),
      done_(std::move(done)) {
  connect();
}

std::string Dialer::fatalReason(const Result& result) {
  if (result.status == HandshakeStatus::kWrongSecret) return "has another secret";
  if (result.status != HandshakeStatus::kIncompatible) return "";
  return "runs an incompatible release of multiworld: " + result.why;
}

void Dialer::connect() {
  transcript_.reset();
  connection_ = {};

  Fd socket = address_ ? connectTo(*address_) : Fd();
  int error = address_ ? errno : EADDRNOTAVAIL;
  if (socket && address_ && address_->family() == AF_UNIX && !peerIsSameUser(socket)) {
    socket.reset();
    error = EACCES;
  }
  if (!socket) {
    // Report the error from the loop, because `done_` must not run inside the constructor.
    timer_ = loop_.after({}, [this, error] { onEnd(error); });
    return;
  }
  connection_ = Connection(loop_, std::move(socket),
                           {[this](std::string_view frame) { onFrame(frame); },
                            [this](int error) { onEnd(error); }, kHandshakeFrameLimit});
  sentHello_ = encodeHello(hello_);
  connection_.send(sentHello_);
}

void Dialer::reconnect() {
  try {
    connect();
  } catch (const std::system_error& error) {
    finish({HandshakeStatus::kUnreachable, error.what()});
  }
}

void Dialer::onFrame(std::string_view frame) {
  wasAnswered_ = true;
  if (frame == busyFrame()) {
    connection_ = {};
    timer_ = loop_.after(kReconnectDelay, [this] { reconnect(); });
  } else if (transcript_) {
    Result result{transcript_->readStatus(frame)};
    if (result.status == HandshakeStatus::kAccepted) result.connection = std::move(connection_);
    finish(std::move(result));
  } else if (const uint16_t version = versionOf(frame); version != kProtocolVersion) {
    finish({HandshakeStatus::kIncompatible, describeOtherProtocol(version)});
  } else if (address_) {
    connection_.send(transcript_.emplace(key_, *address_, sentHello_, frame).proof(),
                     fdToPass_.get());
  }
}

void Dialer::onEnd(int error) {
  // A busy listener's reset can overtake its Busy frame, so a close does not prove that the peer is
  // dead. Try again: if the peer has exited, the next attempt is refused.
  const bool closedByPeer = error == 0 || error == ECONNRESET || error == EPIPE;
  if (closedByPeer && --attemptsLeft_ > 0) return reconnect();
  finish({HandshakeStatus::kUnreachable,
          error == 0 ? "Connection closed" : std::generic_category().message(error),
          closedByPeer || error == ECONNREFUSED, closedByPeer});
}

void Dialer::finish(Result result) {
  connection_ = {};
  std::exchange(done_, nullptr)(std::move(result));
}

}  // namespace multiworld::net
