#include "io/connection.h"

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/error.h"
#include "base/wire.h"
#include "io/socket.h"

namespace multiworld {
namespace {

constexpr size_t kPrefixSize = sizeof(uint32_t);
constexpr size_t kInitialBufferSize = 4 * kKiB;

// The limit keeps one busy peer from starving the loop's other sockets.
constexpr int kMaxReadsPerEvent = 64;

}  // namespace

struct Connection::State : std::enable_shared_from_this<State> {
  State(EventLoop& loop, Fd socket) : loop(loop), socket(std::move(socket)) {}

  void watch() {
    subscription = {};
    watchingWrites = !outbound.empty();
    subscription = loop.watch(socket.get(), watchingWrites ? EPOLLIN | EPOLLOUT : EPOLLIN,
                              [self = shared_from_this()] {
                                self->flush(-1);
                                self->read();
                              });
  }

  void flush(int pass) {
    if (!outbound.empty()) {
      const std::array parts{std::as_bytes(std::span(outbound))};
      const IoResult sent = sendSome(socket, parts, pass);
      // read() reports a write error, after it has delivered the peer's remaining frames.
      if (!sent && writeError == 0) writeError = errno;
      outbound.erase(0, sent.value_or(outbound.size()));
    }
    if (subscription && watchingWrites == outbound.empty()) watch();
  }

  void read() {
    for (int reads = 0; reads < kMaxReadsPerEvent && subscription; ++reads) {
      const Bytes unfilled = std::as_writable_bytes(std::span(inbound)).subspan(filled);
      const IoResult got = receiveSome(socket, unfilled, &passed);
      if (!got) return end(writeError != 0 ? writeError : errno);
      if (*got == 0) return;
      filled += *got;
      if (filled < inbound.size()) continue;
      try {
        const size_t size = Reader(inbound).get<uint32_t>();
        const bool isComplete = size > 0 && filled == kPrefixSize + size;
        isComplete ? deliver() : growBuffer(size);
      } catch (const ProtocolError&) {
        return end(EPROTO);
      }
    }
  }

  // The buffer grows with the bytes received, so a false length cannot cause a large allocation.
  void growBuffer(size_t size) {
    if (size == 0 || size > handlers->frameLimit) throw ProtocolError("a frame has a bad length");
    inbound.resize(std::min(kPrefixSize + size, std::max(kInitialBufferSize, 2 * filled)));
  }

  void deliver() {
    const std::string frame = std::exchange(inbound, std::string(kPrefixSize, '\0'));
    filled = 0;
    std::shared_ptr(handlers)->onFrame(std::string_view(frame).substr(kPrefixSize));
  }

  void end(int error) {
    if (!subscription) return;
    subscription = {};
    std::shared_ptr(handlers)->onEnd(error);
  }

  EventLoop& loop;
  Fd socket;
  Fd passed;
  std::shared_ptr<const Handlers> handlers;  // Each call holds a copy: it may replace them.
  Subscription subscription;                 // Empty once the connection is over.
  bool watchingWrites = false;
  int writeError = 0;
  std::string outbound;
  std::string inbound = std::string(kPrefixSize, '\0');  // Never longer than the current frame.
  size_t filled = 0;
};

Connection::Connection(EventLoop& loop, Fd socket, Handlers handlers)
    : state_(std::make_shared<State>(loop, std::move(socket))) {
  setHandlers(std::move(handlers));
  state_->watch();
}

Connection& Connection::operator=(Connection&& other) noexcept {
  if (this != &other) {
    release();
    state_ = std::move(other.state_);
  }
  return *this;
}

void Connection::setHandlers(Handlers handlers) {
  state_->handlers = std::make_shared<const Handlers>(std::move(handlers));
}

void Connection::send(std::string_view frame, int pass) {
  const bool queued = hasBacklog();
  state_->outbound += encode(frame);
  if (!queued) state_->flush(pass);
}

bool Connection::isConnected() const {
  return state_ && multiworld::isConnected(state_->socket);
}

bool Connection::hasBacklog() const {
  return !state_->outbound.empty();
}

Fd Connection::takeReceivedFd() {
  return std::move(state_->passed);
}

Fd Connection::release() {
  if (!state_) return {};
  const auto state = std::move(state_);
  state->subscription = {};
  return std::move(state->socket);
}

}  // namespace multiworld
