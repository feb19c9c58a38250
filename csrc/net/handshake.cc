#include "net/handshake.h"

#include "base/text.h"
#include "base/wire.h"

namespace multiworld::net {
namespace {

constexpr std::array<uint8_t, 4> kMagic = {'m', 'w', 'l', 'd'};

uint16_t readPreamble(Reader& in) {
  if (in.get<std::array<uint8_t, 4>>() != kMagic) throw ProtocolError("this is not multiworld");
  return in.get<uint16_t>();
}

// Both sides must sign the same bytes, so this drops the IPv6 scope id, which is local to a host.
std::string canonicalAddress(const Address& address) {
  if (address.family() == AF_UNIX) return std::string(address.bytes());
  const std::string ip = address.ip();
  return encode(ip.substr(0, ip.find('%')), address.port());
}

}  // namespace

Key keyFor(std::string_view secret) {
  return hmacSha256(sha256("multiworld secret"), secret);
}

uint16_t versionOf(std::string_view frame) {
  Reader in(frame);
  return readPreamble(in);
}

std::string describeOtherProtocol(uint16_t version) {
  return concat("it speaks protocol ", version,
                version < kProtocolVersion ? " (multiworld 0.3.0)" : " (a later release)",
                " and this release ", kProtocolVersion, ". All members need the same protocol");
}

std::string encodeHello(const Hello& hello) {
  return encode(kMagic, kProtocolVersion, hello.purpose, hello.world, hello.epoch, hello.from,
                hello.to, hello.lane, hello.transportCode, randomNonce());
}

Hello decodeHello(std::string_view frame) {
  Reader in(frame);
  readPreamble(in);
  Hello hello;
  in.into(hello.purpose, hello.world, hello.epoch, hello.from, hello.to, hello.lane,
          hello.transportCode);
  return hello;
}

std::string newChallenge() {
  return encode(kMagic, kProtocolVersion, randomNonce());
}

std::string busyFrame() {
  return encode(kMagic, kProtocolVersion);
}

Transcript::Transcript(const Key& key, const Address& listener, std::string_view hello,
                       std::string_view challenge)
    : key_(key), signedBytes_(encode(canonicalAddress(listener), hello, challenge)) {}

Digest Transcript::sign(std::string_view role) const {
  return hmacSha256(key_, encode(role) + signedBytes_);
}

std::string Transcript::proof() const {
  return encode(sign("dialer"));
}

bool Transcript::verify(std::string_view proof) const {
  return sameDigest(Reader(proof).get<Digest>(), sign("dialer"));
}

std::string Transcript::signStatus(HandshakeStatus status) const {
  return encode(status, sign(encode(status)));
}

HandshakeStatus Transcript::readStatus(std::string_view frame) const {
  Reader in(frame);
  const auto status = in.get<HandshakeStatus>();
  // A listener that does not know the member has no key to sign with.
  const bool valid =
      status == HandshakeStatus::kUnknown || sameDigest(in.get<Digest>(), sign(encode(status)));
  return valid ? status : HandshakeStatus::kWrongSecret;
}

std::string Transcript::refusal(HandshakeStatus status) {
  return encode(status, Digest{});
}

}  // namespace multiworld::net
