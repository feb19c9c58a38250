#include "transport/copy.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <cstdint>
#include <cstring>

namespace multiworld::transport {
namespace {

// AMD's cores may lie on different dies, between which a line moves slower than through memory.
bool hasDistantCaches() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

void copy(std::byte* to, ConstBytes piece, [[maybe_unused]] bool streams) {
  size_t done = 0;
#ifdef __SSE2__
  constexpr size_t kLine = 64;
  constexpr size_t kAhead = 2 * kKiB;
  if (streams && piece.size() >= kLine) {
    done = -reinterpret_cast<uintptr_t>(to) % kLine;
    std::memcpy(to, piece.data(), done);
    for (; done + kLine <= piece.size(); done += kLine) {
      // Not past the piece, where a peer may be writing.
      if (done + kAhead < piece.size()) __builtin_prefetch(&piece[done + kAhead], 0, 2);
      // All the loads come first. One that follows a streaming store to the same offset in another
      // page is taken to depend on it, and the copy is then twenty times slower.
      const auto* const source = reinterpret_cast<const __m128i*>(&piece[done]);
      const __m128i line[] = {_mm_loadu_si128(source), _mm_loadu_si128(source + 1),
                              _mm_loadu_si128(source + 2), _mm_loadu_si128(source + 3)};
      auto* target = reinterpret_cast<__m128i*>(to + done);
#pragma GCC unroll 4
      for (const __m128i& part : line) _mm_stream_si128(target++, part);
    }
    _mm_sfence();  // No lock or atomic is promised to order these stores.
  }
#endif
  std::memcpy(to + done, piece.data() + done, piece.size() - done);
}

}  // namespace

void copyPiece(std::byte* to, ConstBytes piece, size_t remaining) {
  copy(to, piece, remaining > kBeyondCache);
}

void copyToReader(std::byte* to, ConstBytes piece, size_t remaining) {
  copy(to, piece, remaining > kMiB && hasDistantCaches());
}

}  // namespace multiworld::transport
