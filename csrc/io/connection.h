#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "io/event_loop.h"
#include "io/fd.h"

namespace multiworld {

// Length-prefixed frames over a socket that an EventLoop serves. Guarded by the loop's lock.
//
// Handlers are called only by the loop, never from inside a method, and may move or destroy the
// Connection. Nothing beyond the current frame is read, so the socket can be released for other
// use between two frames.
class Connection {
 public:
  struct Handlers {
    // Throws ProtocolError to end the connection.
    std::function<void(std::string_view frame)> onFrame;
    // Called at most once, with errno: 0 for an orderly close, EPROTO for a bad frame.
    std::function<void(int error)> onEnd;
    size_t frameLimit = 0;
  };

  Connection() = default;
  Connection(EventLoop& loop, Fd socket, Handlers handlers);
  Connection(Connection&&) noexcept = default;
  Connection& operator=(Connection&& other) noexcept;
  ~Connection() { release(); }

  explicit operator bool() const { return state_ != nullptr; }

  void setHandlers(Handlers handlers);

  // Never blocks: what the socket does not take is queued. A descriptor can be passed only on a
  // Unix socket with nothing queued.
  void send(std::string_view frame, int pass = -1);

  // Whether frames are waiting for the peer to read earlier ones.
  bool backedUp() const;

  // The descriptor that the peer last passed, if any.
  Fd takePassed();

  // Stops all handlers and gives the socket up.
  Fd release();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace multiworld
