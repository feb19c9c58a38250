#pragma once

// The cryptography that handshakes need. It does not use OpenSSL, so that installing multiworld
// needs only a compiler.

#include <array>
#include <cstdint>
#include <string_view>

namespace multiworld {

using Digest = std::array<uint8_t, 32>;
using Nonce = std::array<uint8_t, 16>;

Digest sha256(std::string_view message);
Digest hmacSha256(const Digest& key, std::string_view message);

// Compares in constant time.
bool sameDigest(const Digest& left, const Digest& right);

// Random values come from the kernel, so that forked processes do not repeat each other.
Nonce randomNonce();
uint64_t randomId();

}  // namespace multiworld
