#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>

#include "base/bytes.h"
#include "base/clock.h"
#include "io/fd.h"

namespace multiworld::transport {

// The largest element that Link::peek must keep in one piece.
inline constexpr size_t kLargestElement = 16;

// A reliable stream of bytes in each direction between two members. No method blocks, and each call
// moves a bounded amount, 1 MiB at most. One thread uses it at a time.
class Link {
 public:
  Link() = default;
  Link(Link&&) = delete;
  virtual ~Link() = default;

  virtual std::string_view kind() const = 0;

  // Takes as much of `head` and then `body` as it can, and returns how much that was.
  virtual size_t write(ConstBytes head, ConstBytes body) = 0;

  // The same for a `body` that the peer may read where it lies. Until the link has taken all of it
  // or is destroyed, it must stay as it is, and the only thing written must be the rest of it,
  // here.
  virtual size_t lend(ConstBytes head, ConstBytes body) { return write(head, body); }

  // Fills the start of `into`, which is not empty, and returns how much that was.
  virtual size_t read(Bytes into) = 0;

  // Shows the next bytes where they lie: at least `element` of them, or none. They stay valid and
  // unread until consume().
  virtual ConstBytes peek(size_t element) = 0;
  virtual void consume(size_t count) = 0;

  // Asks for an event on socket() when there is more to read, or room to write. What came before
  // this call raises none, so try once more before sleeping.
  virtual void expect(bool /*readable*/, bool /*writable*/) {}

  // Receives the edge-triggered epoll events of socket().
  virtual void onEvents(uint32_t /*events*/) {}

  // Whether data moves only after onEvents() has reported the socket readable or writable. A thread
  // that spins on such a link must keep polling. Other links use events only for wake-ups and EOF.
  virtual bool needsPolling() const { return false; }

  // The peer has left the world, so heartbeats no longer cover it. If its host now vanishes, the
  // link must end by itself within about `timeout`. May be called more than once.
  virtual void onPeerLeft(Duration /*timeout*/) {}

  // Called before a leaving member destroys the link. If closing the socket could drop data that
  // was written, returns the socket, to be kept open until the peer has acknowledged that data.
  virtual Fd releaseUnflushed() { return {}; }

  // The peer takes nothing more.
  bool writeEnded() const { return writeEnded_; }

  // The peer sends nothing more, and a read or peek has found the last of what it sent.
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

// Stands for a link that could not be opened.
class ClosedLink final : public Link {
 public:
  ClosedLink() { writeEnded_ = readEnded_ = true; }

  std::string_view kind() const override { return "closed"; }
  size_t write(ConstBytes /*head*/, ConstBytes /*body*/) override { return 0; }
  size_t read(Bytes /*into*/) override { return 0; }
  ConstBytes peek(size_t /*element*/) override { return {}; }
  void consume(size_t /*count*/) override {}
};

// Writes what is left of a header and its body, of which `done` bytes are out already. Returns
// whether anything moved.
inline bool writeFramed(Link& link, ConstBytes head, ConstBytes body, size_t& done,
                        bool lends = false) {
  const size_t headDone = std::min(done, head.size());
  head = head.subspan(headDone);
  body = body.subspan(done - headDone);
  const size_t count = lends ? link.lend(head, body) : link.write(head, body);
  done += count;
  return count > 0;
}

}  // namespace multiworld::transport
