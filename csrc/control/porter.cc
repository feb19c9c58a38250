#include "control/porter.h"

#include <cerrno>
#include <system_error>

#include "base/log.h"
#include "base/timing.h"
#include "io/socket.h"

namespace multiworld::control {
namespace {

// Past this many unfinished handshakes the oldest is dropped, so that silent connections cannot use
// up the descriptors of the process.
constexpr size_t kMaxStrangers = 256;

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
    : porter_(porter), local_(address.family() == AF_UNIX), socket_(listenOn(address)) {
  listen();
}

void Porter::Door::listen() {
  waiting_ = porter_.loop_.watch(socket_.get(), EPOLLIN, [this] { accept(); });
}

void Porter::Door::accept() {
  if (Fd socket = acceptFrom(socket_)) {
    if (!local_ || peerIsSameUser(socket)) porter_.greet(std::move(socket));
  } else if (const int error = errno; error != EAGAIN && error != ECONNABORTED) {
    logLine(LogLevel::kInfo,
            "cannot accept a connection: " + std::generic_category().message(error));
    waiting_ = porter_.loop_.after(kAcceptPause, [this] { listen(); });
  }
}

std::shared_ptr<Porter::Door> Porter::door(const Address& address) {
  auto& known = doors_[{reinterpret_cast<const char*>(address.raw()), address.length()}];
  std::shared_ptr<Door> door = known.lock();
  if (!door) known = door = std::make_shared<Door>(*this, address);
  return door;
}

Subscription Porter::enrol(MemberId id, Resident resident) {
  residents_.emplace(id, std::move(resident));
  return Subscription([this, id] { residents_.erase(id); });
}

void Porter::greet(Fd socket) {
  if (strangers_.size() >= kMaxStrangers) strangers_.erase(strangers_.begin());
  const uint64_t id = nextStranger_++;
  Connection connection(loop_, std::move(socket),
                        {[this, id](std::string_view frame) { onFrame(id, frame); },
                         [this, id](int) { strangers_.erase(id); }, kHandshakeFrameLimit});
  Stranger& stranger = strangers_[id];
  stranger.connection = std::move(connection);
  stranger.deadline = loop_.after(kStrangerPatience, [this, id] { strangers_.erase(id); });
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
  Transcript transcript(found->second.key, stranger.hello, stranger.challenge);
  if (!transcript.verify(proof)) {
    return stranger.connection.send(Transcript::refusal(Verdict::kWrongSecret));
  }
  found->second.onArrival(
      Arrival(std::move(hello), std::move(transcript), std::move(stranger.connection)));
}

}  // namespace multiworld::control
