#pragma once

// Point-to-point messages, and the frames that carry them over a link. There are two protocols, as
// in MPI:
//
//   - Eager. A small message is sent at once (kEager) and uses up some of the sender's credit,
//     which bounds what the receiver must buffer for receives that it has not posted yet.
//   - Rendezvous. For any other message, the sender first sends a request to send (kRts). The data
//     (kData) follows once a receive has matched it and answered clear to send (kCts).
//
// A receiver can therefore always keep reading, and no message waits behind an unmatched one.
//
// To save the rendezvous its round trip, a receive that is posted first sends an early CTS
// (kEarlyCts). It answers the peer's next RTS, provided that the tag, dtype and size agree. If that
// receive is cancelled, the data still comes and is buffered, and no further early CTS is sent
// until another receive takes it.

#include <climits>
#include <cstdint>
#include <memory>

#include "base/bytes.h"
#include "base/dtype.h"
#include "base/operation.h"
#include "transport/message_buffer.h"

namespace multiworld::transport {

// Lower tags are reserved for the engines' own messages.
inline constexpr int kLowestUserTag = INT_MIN + 64;

inline constexpr size_t kEagerLimit = kMiB;
inline constexpr size_t kCreditWindow = 4 * kMiB;

// Bounds what a cancelled receive can leave buffered. Above it, a round trip is negligible.
inline constexpr size_t kMaxEarlyCtsBytes = 64 * kMiB;

// The credit that an eager message costs on top of its size: about the overhead of buffering it.
inline constexpr size_t kMessageCharge = 256;

// The most unanswered RTS frames per peer. Further sends wait in the sender.
inline constexpr size_t kMaxUnansweredRts = 65536;

// A send or a receive on the host. Its arguments must not change once it has been posted.
struct Message : Operation, Transfer {
  Message(bool outgoing, int peer, int tag, DType dtype, Bytes buffer)
      : Transfer{outgoing, peer, tag, dtype, buffer} {}
  Transfer* transfer() override { return this; }
  std::string describe() const override { return Transfer::describe(); }

  // A receive that may adopt does not copy an eager message that came before it. The data is then
  // in `adopted` once the receive is done, and `buffer` is untouched.
  bool mayAdopt = false;
  MessageBuffer adopted;
};
using MessagePtr = std::shared_ptr<Message>;

enum class FrameType : uint8_t { kEager, kRts, kCts, kData, kCredit, kEarlyCts };

struct Frame {
  FrameType type{};
  DType dtype{};
  uint16_t unused = 0;
  int32_t tag = 0;
  uint64_t rtsId = 0;  // Counts the RTS frames on this link. CTS and data frames refer to it.
  uint64_t bytes = 0;  // The size of the message, or of the credit.

  // Whether this early CTS answers `rts`.
  bool clears(const Frame& rts) const {
    return rtsId == rts.rtsId && tag == rts.tag && dtype == rts.dtype && bytes == rts.bytes;
  }
};

// An eager message or an RTS that arrived before its receive was posted.
struct UnexpectedMessage {
  Frame frame;
  MessageBuffer data{};  // Null for an RTS that has not been answered.
};

}  // namespace multiworld::transport
