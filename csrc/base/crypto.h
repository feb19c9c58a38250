#pragma once

// The little cryptography that handshakes need. It is here, and not taken from OpenSSL, so that
// installing needs nothing but a compiler.

#include <array>
#include <cstdint>
#include <string_view>

namespace multiworld {

using Digest = std::array<uint8_t, 32>;
using Nonce = std::array<uint8_t, 16>;

Digest sha256(std::string_view message);
Digest hmacSha256(const Digest& key, std::string_view message);

// Takes the same time wherever the two differ.
bool sameDigest(const Digest& left, const Digest& right);

// Both come from the kernel, so that forked processes do not repeat each other.
Nonce randomNonce();
uint64_t randomId();

}  // namespace multiworld
