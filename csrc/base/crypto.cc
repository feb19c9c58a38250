#include "base/crypto.h"

#include <sys/random.h>

#include <bit>
#include <cerrno>
#include <cmath>
#include <string>

#include "base/error.h"

namespace multiworld {
namespace {

constexpr size_t kBlock = 64;
using State = std::array<uint32_t, 8>;

// FIPS 180-4 defines its constants as the first 32 fractional bits of roots of the first primes.
struct Constants {
  Constants() {
    const auto fraction = [](double root) {
      return static_cast<uint32_t>(std::ldexp(root - std::floor(root), 32));
    };
    size_t found = 0;
    for (int candidate = 2; found < rounds.size(); ++candidate) {
      int divisor = 2;
      while (candidate % divisor != 0) ++divisor;
      if (divisor < candidate) continue;
      if (found < initial.size()) initial[found] = fraction(std::sqrt(candidate));
      rounds[found++] = fraction(std::cbrt(candidate));
    }
  }

  State initial{};
  std::array<uint32_t, 64> rounds{};
};

const Constants kConstants;

void compress(State& state, std::string_view block) {
  using std::rotr;
  std::array<uint32_t, 64> words{};
  for (size_t i = 0; i < kBlock; ++i) {
    words[i / 4] = words[i / 4] << 8 | static_cast<uint8_t>(block[i]);
  }
  for (size_t i = 16; i < words.size(); ++i) {
    const uint32_t far = words[i - 15];
    const uint32_t near = words[i - 2];
    words[i] = words[i - 16] + (rotr(far, 7) ^ rotr(far, 18) ^ far >> 3) + words[i - 7] +
               (rotr(near, 17) ^ rotr(near, 19) ^ near >> 10);
  }

  State mixed = state;
  for (size_t i = 0; i < words.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = mixed;
    const uint32_t choice = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                            kConstants.rounds[i] + words[i];
    const uint32_t majority =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    mixed = {choice + majority, a, b, c, d + choice, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += mixed[i];
}

template <typename T>
T fromKernel() {
  T value{};
  while (getrandom(&value, sizeof value, 0) != sizeof value) {
    if (errno != EINTR) throwErrno("get random bytes");
  }
  return value;
}

}  // namespace

Digest sha256(std::string_view message) {
  std::string padded(message);
  padded += '\x80';
  while (padded.size() % kBlock != kBlock - 8) padded += '\0';
  const uint64_t bits = message.size() * 8;
  for (int shift = 56; shift >= 0; shift -= 8) padded += static_cast<char>(bits >> shift);

  State state = kConstants.initial;
  for (size_t at = 0; at < padded.size(); at += kBlock) {
    compress(state, std::string_view(padded).substr(at, kBlock));
  }
  Digest digest{};
  for (size_t i = 0; i < digest.size(); ++i) {
    digest[i] = static_cast<uint8_t>(state[i / 4] >> (24 - 8 * (i % 4)));
  }
  return digest;
}

Digest hmacSha256(const Digest& key, std::string_view message) {
  const auto keyBlock = [&key](char pad) {
    std::string block(kBlock, pad);
    for (size_t i = 0; i < key.size(); ++i) block[i] = static_cast<char>(pad ^ key[i]);
    return block;
  };
  const Digest inner = sha256(keyBlock(0x36).append(message));
  return sha256(keyBlock(0x5c).append(inner.begin(), inner.end()));
}

bool sameDigest(const Digest& left, const Digest& right) {
  unsigned difference = 0;
  for (size_t i = 0; i < left.size(); ++i) difference |= left[i] ^ right[i];
  return difference == 0;
}

Nonce randomNonce() {
  return fromKernel<Nonce>();
}

uint64_t randomId() {
  return fromKernel<uint64_t>();
}

}  // namespace multiworld
