#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "io/event_loop.h"
#include "io/fd.h"

namespace multiworld {

// Length-prefixed frames over a socket that an EventLoop serves. Guarded by the loop's lock.
//
// Only the loop calls the handlers, never a method of this class, and a handler may move or destroy
// the Connection. Reads stop at the end of the current frame, so the socket can be released for
// another use between frames.
class Connection {
 public:
  struct Handlers {
    // May throw ProtocolError to end the connection.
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

  // Never blocks: bytes that the socket cannot take yet are queued. `pass` is a descriptor to send
  // along, which works only on a Unix socket with an empty queue.
  void send(std::string_view frame, int pass = -1);

  // Whether the socket's connect has completed.
  bool isConnected() const;

  // Whether frames are queued because the peer has not read earlier ones.
  bool hasBacklog() const;

  // Takes the last descriptor that the peer sent, if any.
  Fd takeReceivedFd();

  // Stops the handlers and returns the socket.
  Fd release();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace multiworld
