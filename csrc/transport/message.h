#pragma once

// Point-to-point messages, and their frames on a link.
//
// A small message is sent at once (kEager) against the sender's credit, which bounds what a
// receiver may have to hold for receives it has not posted. Any other is only announced (kOffer)
// and follows (kData) once a receive has matched it (kAccept). A receiver can therefore always read
// on, and no message ever waits behind one that nobody wants yet.
//
// Offer and acceptance would cost a large message a round trip, so a receive that is posted first
// accepts the peer's next offer in advance (kInvite), if that turns out to be what it expects.
// Should the receive be cancelled, that message comes all the same and is held, and no other is
// invited meanwhile.

#include <climits>
#include <cstdint>
#include <memory>
#include <string>

#include "base/bytes.h"
#include "base/dtype.h"
#include "base/operation.h"

namespace multiworld::transport {

inline constexpr int kAnySource = -1;

// Those below are for the engines' own messages.
inline constexpr int kLowestUserTag = INT_MIN + 64;

inline constexpr size_t kEagerLimit = kMiB;
inline constexpr size_t kCreditWindow = 4 * kMiB;

// This bounds what a cancelled receive leaves held. Beside more, a round trip hardly counts.
inline constexpr size_t kLargestInvited = 64 * kMiB;

// What an eager message costs besides its bytes: about what it takes to keep one.
inline constexpr size_t kMessageCharge = 256;

// Further sends to the same peer wait in the sender until one of these is accepted.
inline constexpr size_t kMaxOffers = 65536;

struct Message : Operation {
  Message(bool outgoing, int peer, int tag, DType dtype, Bytes buffer)
      : outgoing(outgoing), peer(peer), tag(tag), dtype(dtype), buffer(buffer) {}

  // Such as "send(float32[8], dst=1, tag=0)".
  std::string describe() const;

  const bool outgoing;
  int peer;  // A receive from kAnySource learns its source here.
  const int tag;
  const DType dtype;
  Bytes buffer;  // Fixed once the message is posted.
};

using MessagePtr = std::shared_ptr<Message>;

enum class FrameType : uint8_t { kEager, kOffer, kAccept, kData, kCredit, kInvite };

struct Frame {
  FrameType type{};
  DType dtype{};
  uint16_t unused = 0;
  int32_t tag = 0;
  uint64_t offer = 0;  // Its number on this link.
  uint64_t bytes = 0;  // The size of the message, or of the credit.

  bool invites(const Frame& offered) const {
    return offer == offered.offer && tag == offered.tag && dtype == offered.dtype &&
           bytes == offered.bytes;
  }
};

// A message that arrived, or was offered, before its receive.
struct UnexpectedMessage {
  Frame frame;
  std::unique_ptr<std::byte[]> data{};  // Null for an offer that has yet to be accepted.
};

// Throws the Fault for a mismatch unless `frame`, from rank `source`, fits `receive` exactly.
void checkFit(const Message& receive, int rank, const Frame& frame, int source);

}  // namespace multiworld::transport
