#pragma once

// The challenge-response handshake that opens every connection:
//
//   Dialer                                            Listener
//     Hello: version, world, epoch, member, nonce  ->
//                                                  <-  Challenge: version, nonce
//     Proof: HMAC(key, "dialer" + transcript)      ->
//                                                  <-  status, HMAC(key, status + transcript)
//
// The key is derived from the secret, and neither is ever sent. The dialer proves itself first, so
// an attacker who merely connects gets no HMAC against which to guess the secret.
//
// The transcript is the address that the listener advertises, the Hello and the Challenge. Without
// the address, an attacker could write their own address into the store, relay the handshake to the
// real listener, and then control the connection.
//
// The listener may send Busy in place of either of its frames. The dialer then connects again.

#include <cstdint>
#include <string>
#include <string_view>

#include "base/crypto.h"
#include "io/address.h"
#include "membership/view.h"

namespace multiworld::net {

// Increment this in a release that changes what members send each other. Members whose versions
// differ refuse each other. So that any two releases can say so, the first six bytes of Hello and
// Challenge (magic and version) must never change, and a Hello may only gain fields at its end.
inline constexpr uint16_t kProtocolVersion = 2;

inline constexpr size_t kHandshakeFrameLimit = 1024;

using Key = Digest;
Key keyFor(std::string_view secret);

enum class Purpose : uint8_t { kJoin, kWatch, kLink, kStatus, kCount };

struct Hello {
  Purpose purpose{};
  std::string world{};
  uint64_t epoch = 0;
  MemberId from = 0;
  MemberId to = 0;
  uint8_t lane = 0;            // For kLink.
  uint32_t transportCode = 0;  // For kLink: transport::Offer::code, which selects the transport.
};

enum class HandshakeStatus : uint8_t {
  kAccepted,
  kUnknown,           // The listener has no such member, world or epoch.
  kWrongSecret,       // The proof of either side is wrong.
  kFormed,            // For kJoin: the world's bootstrap is already over.
  kSimultaneousDial,  // For kLink: both sides are dialing, and the other connection wins.
  kOfferRejected,     // For kLink: none of the listener's transports accepts the offer.
  // The dialer's local results, which are never sent:
  kIncompatible,
  kUnreachable,
  kCount,
};

// Returns the protocol version of a Hello or a Challenge. Throws ProtocolError for other frames.
uint16_t versionOf(std::string_view frame);

// A clause that names another protocol version, its release, and this one's version.
std::string describeOtherProtocol(uint16_t version);

std::string encodeHello(const Hello& hello);
Hello decodeHello(std::string_view frame);
std::string newChallenge();
std::string busyFrame();

// Creates and checks the last two frames of a handshake. Both sides build the same transcript.
class Transcript {
 public:
  Transcript(const Key& key, const Address& listener, std::string_view hello,
             std::string_view challenge);

  std::string proof() const;
  bool verify(std::string_view proof) const;

  std::string signStatus(HandshakeStatus status) const;
  HandshakeStatus readStatus(std::string_view frame) const;

  // An unsigned status frame, for a dialer that has not been authenticated.
  static std::string refusal(HandshakeStatus status);

 private:
  Digest sign(std::string_view role) const;

  Key key_;
  std::string signedBytes_;
};

}  // namespace multiworld::net
