#include "transport/copy.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace multiworld::transport {
namespace {

bool isAmd() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace

// Just above 2 KiB, glibc's memcpy changes from vector instructions to `rep movsb`. On AMD's Zen 3
// that is slower for data in the core's own cache, and four times slower if the destination's
// offset in its page is just after the source's. Those copies go in parts.
void copyCached(std::byte* to, ConstBytes piece, size_t remaining) {
  const size_t distance =
      (reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(piece.data())) % (4 * kKiB);
  const bool prefersVectors = remaining <= 256 * kKiB || (distance > 0 && distance < 32);
  const size_t part = prefersVectors && isAmd() ? 2 * kKiB : piece.size();
  for (size_t done = 0; done < piece.size(); done += part) {
    std::memcpy(to + done, piece.data() + done, std::min(part, piece.size() - done));
  }
}

void copyNonTemporal(std::byte* to, ConstBytes piece) {
  size_t done = 0;
#ifdef __SSE2__
  constexpr size_t kCacheLine = 64;
  constexpr size_t kPrefetchDistance = 2 * kKiB;
  if (piece.size() >= kCacheLine) {
    done = -reinterpret_cast<uintptr_t>(to) % kCacheLine;
    std::memcpy(to, piece.data(), done);
    for (; done + kCacheLine <= piece.size(); done += kCacheLine) {
      // Never prefetch past the piece: a peer may be writing there.
      if (done + kPrefetchDistance < piece.size())
        __builtin_prefetch(&piece[done + kPrefetchDistance], 0, 2);
      // Do all the loads first. The processor assumes that a load depends on an earlier
      // non-temporal store to the same offset in any page (4K aliasing), which makes the copy 20
      // times slower.
      const auto* const source = reinterpret_cast<const __m128i*>(&piece[done]);
      const __m128i line[] = {_mm_loadu_si128(source), _mm_loadu_si128(source + 1),
                              _mm_loadu_si128(source + 2), _mm_loadu_si128(source + 3)};
      auto* target = reinterpret_cast<__m128i*>(to + done);
#pragma GCC unroll 4
      for (const __m128i& part : line) _mm_stream_si128(target++, part);
    }
    _mm_sfence();  // Locks and atomics are not guaranteed to order non-temporal stores.
  }
#endif
  std::memcpy(to + done, piece.data() + done, piece.size() - done);
}

}  // namespace multiworld::transport
