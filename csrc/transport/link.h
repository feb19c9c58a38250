#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "base/bytes.h"
#include "base/clock.h"
#include "io/fd.h"

namespace multiworld::transport {

// The largest element (complex128) that Link::peek() must be able to return in one piece.
inline constexpr size_t kMaxElementSize = 16;

// A reliable byte stream in each direction between two members. No method blocks, and no call moves
// more than 1 MiB. Only one thread may use a link at a time.
class Link {
 public:
  Link() = default;
  Link(Link&&) = delete;
  virtual ~Link() = default;

  // The transport's name, as stats() reports it.
  virtual std::string_view kind() const = 0;

  // Writes as much of `head` and then `body` as fits. Returns the number of bytes written.
  virtual size_t write(ConstBytes head, ConstBytes body) = 0;

  // Like write(), but the peer may read `body` in place. Until all of it is reported written, or
  // the link is destroyed, `body` must not change, and every write must be a call of this method
  // with what remains.
  virtual size_t writeZeroCopy(ConstBytes head, ConstBytes body) { return write(head, body); }

  // Reads into the start of `into`, which must not be empty. Returns the number of bytes read.
  virtual size_t read(Bytes into) = 0;

  // Returns the next bytes without copying them: at least `element` bytes, or none. They stay valid
  // and unread until consume().
  virtual ConstBytes peek(size_t element) = 0;
  virtual void consume(size_t count) = 0;

  // Requests an event on socket() when there is more to read, or room to write. Earlier changes
  // raise no event, so the caller must try to read or write once more before it sleeps.
  virtual void requestWakeup(bool /*readable*/, bool /*writable*/) {}

  // While a link is corked it may put off waking its peer, which then finds all that was written
  // in one piece.
  virtual void setCorked(bool /*corked*/) {}

  // Receives the edge-triggered epoll events of socket().
  virtual void onEvents(uint32_t /*events*/) {}

  // Whether data moves only after onEvents() has reported the socket readable or writable. A thread
  // that spins on such a link must keep polling. Other links use events only for wake-ups and EOF.
  virtual bool needsPolling() const { return false; }

  // Heartbeats use a connection of their own, so they do not show that a link works. A link that a
  // network can drop without notice keeps itself alive from now on, and returns true. Its owner
  // must then call checkAlive() kChecksPerLinkTimeout times per `timeout`.
  virtual bool keepAlive(Duration /*timeout*/) { return false; }

  // Returns false within that timeout of the link's death, whether or not the link is in use. A
  // peer that merely does not read is alive.
  virtual bool checkAlive() { return true; }

  // The peer has left the world, so heartbeats no longer cover it. If its host now vanishes, the
  // link must end by itself within about `timeout`. May be called more than once.
  virtual void onPeerLeft(Duration /*timeout*/) {}

  // Called before a leaving member destroys the link. If closing the socket could drop data that
  // was written, returns the socket, to be kept open until the peer has acknowledged that data.
  virtual Fd releaseUnflushed() { return {}; }

  // Whether the peer has closed, so that nothing more can be written.
  bool writeEnded() const { return writeEnded_; }

  // Whether the peer has closed, and a read or peek has reached the end of its data.
  bool readEnded() const { return readEnded_; }

  const Fd& socket() const { return socket_; }

  uint64_t bytesWritten() const { return written_; }
  uint64_t bytesRead() const { return read_; }

 protected:
  Fd socket_;
  uint64_t written_ = 0;
  uint64_t read_ = 0;
  bool writeEnded_ = false;
  bool readEnded_ = false;
};

// A placeholder for a link that could not be opened.
class ClosedLink final : public Link {
 public:
  ClosedLink() { writeEnded_ = readEnded_ = true; }

  std::string_view kind() const override { return "closed"; }
  size_t write(ConstBytes /*head*/, ConstBytes /*body*/) override { return 0; }
  size_t read(Bytes /*into*/) override { return 0; }
  ConstBytes peek(size_t /*element*/) override { return {}; }
  void consume(size_t /*count*/) override {}
};

// Continues to write a header and its body. `done` counts the bytes of both that have been written.
// Returns whether it grew.
inline bool writeFramed(Link& link, ConstBytes head, ConstBytes body, size_t& done,
                        bool zeroCopy = false) {
  const size_t headDone = std::min(done, head.size());
  head = head.subspan(headDone);
  body = body.subspan(done - headDone);
  const size_t count = zeroCopy ? link.writeZeroCopy(head, body) : link.write(head, body);
  done += count;
  return count > 0;
}

}  // namespace multiworld::transport
