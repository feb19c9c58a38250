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

Arrival::Arrival(Hello hello, Transcript transcript, Connection connection)
    : hello_(std::move(hello)),
      transcript_(std::move(transcript)),
      connection_(std::move(connection)) {
  connection_.setHandlers({[](std::string_view) {}, [](int) {}, 0});
}

Connection Arrival::accept() && {
  connection_.send(transcript_.signVerdict(Verdict::kAccepted));
  return std::move(connection_);
}

void Arrival::refuse(Verdict verdict) && {
  connection_.send(transcript_.signVerdict(verdict));
  connection_ = {};
}

Porter::Door::Door(Porter& porter, const Address& address)
    : porter_(porter), socket_(listenOn(address)), address_(Address::of(socket_.get())) {
  listen();
}

void Porter::Door::listen() {
  waiting_ = porter_.loop_.watch(socket_.get(), EPOLLIN, [this] { accept(); });
}

void Porter::Door::accept() {
  if (Fd socket = acceptFrom(socket_)) {
    if (address_.family() == AF_UNIX && !peerIsSameUser(socket)) return;
    porter_.greet(std::move(socket), address_);
  } else if (const int error = errno; error != EAGAIN && error != ECONNABORTED) {
    porter_.onShortage(error);
    waiting_ = porter_.loop_.after(kAcceptPause, [this] { listen(); });
  }
}

std::shared_ptr<Porter::Door> Porter::door(const Address& address) {
  auto& known = doors_[std::string(address.bytes())];
  std::shared_ptr<Door> door = known.lock();
  if (!door) known = door = std::make_shared<Door>(*this, address);
  return door;
}

Subscription Porter::enrol(MemberId id, Resident resident) {
  residents_.emplace(id, std::move(resident));
  return Subscription([this, id] { residents_.erase(id); });
}

std::string Porter::shortage() const {
  if (Clock::now() >= shortageEnds_) return "";
  return systemError(shortageError_, "accept a connection").what();
}

void Porter::onShortage(int error) {
  const bool isNew = shortage().empty();
  shortageError_ = error;
  shortageEnds_ = deadlineIn(10 * kAcceptPause);
  if (isNew) logLine(LogLevel::kWarning, shortage());
}

// A member says hello at once, so the silent go first.
void Porter::makeRoom() {
  const auto silent = std::ranges::find_if(
      strangers_, [](const auto& entry) { return entry.second.hello.empty(); });
  dismiss((silent != strangers_.end() ? silent : strangers_.begin())->first);
}

// It may be a member after all, who must not take this for a death.
void Porter::dismiss(uint64_t id) {
  strangers_.extract(id).mapped().connection.send(dismissal());
}

void Porter::greet(Fd socket, const Address& door) {
  if (strangers_.size() >= mostStrangers()) makeRoom();
  const uint64_t id = nextStranger_++;
  Connection connection(loop_, std::move(socket),
                        {[this, id](std::string_view frame) { onFrame(id, frame); },
                         [this, id](int) { strangers_.erase(id); }, kHandshakeFrameLimit});
  Stranger& stranger = strangers_[id];
  stranger.connection = std::move(connection);
  stranger.door = door;
  stranger.deadline = loop_.after(kStrangerPatience, [this, id] { dismiss(id); });
}

void Porter::onFrame(uint64_t id, std::string_view frame) {
  Stranger& stranger = strangers_.at(id);
  if (!stranger.hello.empty()) return judge(std::move(strangers_.extract(id).mapped()), frame);

  const bool compatible = versionOf(frame) == kProtocolVersion;
  stranger.hello = frame;
  stranger.challenge = newChallenge();
  stranger.connection.send(stranger.challenge);  // It tells another release our version, too.
  if (!compatible) strangers_.erase(id);
}

void Porter::judge(Stranger stranger, std::string_view proof) {
  Hello hello = decodeHello(stranger.hello);
  const auto found = residents_.find(hello.to);
  if (found == residents_.end() || found->second.world != hello.world) {
    return stranger.connection.send(Transcript::refusal(Verdict::kUnknown));
  }
  Transcript transcript(found->second.key, stranger.door, stranger.hello, stranger.challenge);
  if (!transcript.verify(proof)) {
    return stranger.connection.send(Transcript::refusal(Verdict::kWrongSecret));
  }
  found->second.onArrival(
      Arrival(std::move(hello), std::move(transcript), std::move(stranger.connection)));
}

}  // namespace multiworld::net
