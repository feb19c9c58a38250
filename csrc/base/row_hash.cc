#include "base/row_hash.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <cstring>

namespace multiworld {
namespace {

constexpr size_t kHalfRow = kRowWords / 2;

// Takes a row of any length up to kRowBytes.
RowHash hashRowPortably(ConstBytes bytes, const RowKeys& keys) {
  Row row{};
  std::memcpy(row.data(), bytes.data(), bytes.size());
  RowHash hash{};
  for (size_t key = 0; key < kRowKeys; ++key) {
    for (size_t i = 0; i < kHalfRow; ++i) {
      const uint32_t left = row[i] + keys[key][i];
      const uint32_t right = row[kHalfRow + i] + keys[key][kHalfRow + i];
      hash[key] += uint64_t{left} * right;
    }
  }
  return hash;
}

#ifdef __x86_64__
[[gnu::target("avx2")]] __m256i loadWords(const void* row, size_t first) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(row) + first / 8);
}

// Also fetches the row `next` into the cache. The processor's own prefetcher falls behind, since it
// starts anew in each half of a row.
[[gnu::target("avx2")]] RowHash hashRowWithAvx2(const std::byte* row, const std::byte* next,
                                                const RowKeys& keys) {
  __m256i sums[kRowKeys] = {};
  for (size_t i = 0; i < kHalfRow; i += 8) {
    __builtin_prefetch(next + 2 * i * sizeof(uint32_t));
    const __m256i first = loadWords(row, i);
    const __m256i second = loadWords(row, kHalfRow + i);
#pragma GCC unroll 3
    for (size_t key = 0; key < kRowKeys; ++key) {
      const __m256i left = _mm256_add_epi32(first, loadWords(keys[key].data(), i));
      const __m256i right = _mm256_add_epi32(second, loadWords(keys[key].data(), kHalfRow + i));
      const __m256i even = _mm256_mul_epu32(left, right);
      const __m256i odd =
          _mm256_mul_epu32(_mm256_srli_epi64(left, 32), _mm256_srli_epi64(right, 32));
      sums[key] = _mm256_add_epi64(sums[key], _mm256_add_epi64(even, odd));
    }
  }
  RowHash hash{};
#pragma GCC unroll 3
  for (size_t key = 0; key < kRowKeys; ++key) {
    std::array<uint64_t, 4> lanes{};
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(lanes.data()), sums[key]);
    hash[key] = lanes[0] + lanes[1] + lanes[2] + lanes[3];
  }
  return hash;
}
#endif

RowHash hashFirstRow(ConstBytes data, const RowKeys& keys) {
  if (data.size() < kRowBytes) return hashRowPortably(data, keys);
#ifdef __x86_64__
  const size_t next = data.size() < 2 * kRowBytes ? 0 : kRowBytes;
  if (__builtin_cpu_supports("avx2")) return hashRowWithAvx2(data.data(), &data[next], keys);
#endif
  return hashRowPortably(data.first(kRowBytes), keys);
}

}  // namespace

void hashRows(ConstBytes data, const RowKeys& keys, std::span<RowHash> hashes) {
  alignas(64) const RowKeys aligned = keys;  // So that no load of a key spans two cache lines.
  for (size_t row = 0; row < hashes.size(); ++row) {
    hashes[row] = hashFirstRow(data.subspan(row * kRowBytes), aligned);
  }
}

}  // namespace multiworld
