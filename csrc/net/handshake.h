#pragma once

// How every connection starts:
//
//   dialer                                       acceptor
//     Hello: version, world, epoch, whom, nonce  ->
//                                                <-  Challenge: version, nonce
//     Proof: HMAC(key, "dialer" + both)          ->
//                                                <-  HandshakeStatus, HMAC(key, verdict + both)
//
// The key is derived from the secret, and neither crosses the wire. The dialer proves itself first,
// so a stranger who merely connects learns nothing to guess the secret against. Both proofs also
// cover the acceptor's address. Otherwise anyone could write an address of their own into the
// store, relay the handshake, and own the connection from then on.
//
// In place of either of its frames, an acceptor with too many strangers may send a Dismissal.

#include <cstdint>
#include <string>
#include <string_view>

#include "base/crypto.h"
#include "io/address.h"
#include "membership/view.h"

namespace multiworld::net {

// Raise it with any change to what members send each other, on any connection. The first six bytes
// of Hello and Challenge keep their meaning for ever, so that any two releases can tell they
// differ.
inline constexpr uint16_t kProtocolVersion = 1;

inline constexpr size_t kHandshakeFrameLimit = 1024;

using Key = Digest;
Key keyFor(std::string_view secret);

enum class Purpose : uint8_t { kJoin, kWatch, kLink, kCount };

struct Hello {
  Purpose purpose{};
  std::string world{};
  uint64_t epoch = 0;
  MemberId from = 0;
  MemberId to = 0;
  uint8_t lane = 0;          // For a link.
  uint32_t sharedBytes = 0;  // For a link: the size of the memory passed with the proof, if any.
};

enum class HandshakeStatus : uint8_t {
  kAccepted,
  kUnknown,      // No such member, world or epoch here.
  kWrongSecret,  // Also what a dialer concludes when the acceptor's proof is wrong.
  kFormed,       // The world takes no more founding members.
  kCrossed,      // The acceptor is dialing the same link, and its dial wins.
  kNoMemory,     // The acceptor cannot map the shared memory.
  // The dialer's own conclusions:
  kIncompatible,
  kUnreachable,
  kCount,
};

// The version that a Hello or a Challenge was written by. Throws ProtocolError for anything else.
uint16_t versionOf(std::string_view frame);

std::string encodeHello(const Hello& hello);
Hello decodeHello(std::string_view frame);
std::string newChallenge();
std::string dismissal();

// The rest of a handshake, which both sides compute from its first two frames.
class Transcript {
 public:
  Transcript(const Key& key, const Address& acceptor, std::string_view hello,
             std::string_view challenge);

  std::string proof() const;
  bool verify(std::string_view proof) const;

  std::string signStatus(HandshakeStatus status) const;
  HandshakeStatus readStatus(std::string_view frame) const;

  // A verdict for a dialer that has not proved itself.
  static std::string refusal(HandshakeStatus status);

 private:
  Digest sign(std::string_view role) const;

  Key key_;
  std::string opening_;
};

}  // namespace multiworld::net
