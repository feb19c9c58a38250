#include "collectives/kernels.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>

#include "support.h"

namespace multiworld::collectives {
namespace {

using testing::bytesIn;

// Results must not depend on the processor, or on how the data is cut into pieces. Random bits
// cover NaNs, infinities and subnormals.
void expectPortableBits(Kernels (*build)(DType, Reduction)) {
  constexpr size_t kCount = 20011;
  std::mt19937 random(1);
  std::vector<std::byte> a(16 * kCount + 1);
  std::vector<std::byte> b(a.size());
  for (auto* bytes : {&a, &b}) {
    for (std::byte& byte : *bytes) byte = static_cast<std::byte>(random());
  }
  int compared = 0;
  for (uint8_t dtype = 0; dtype < static_cast<uint8_t>(DType::kCount); ++dtype) {
    for (uint8_t reduction = 0; reduction < static_cast<uint8_t>(Reduction::kCount); ++reduction) {
      const Kernels best = build(DType{dtype}, Reduction{reduction});
      const Kernels portable = portableKernels(DType{dtype}, Reduction{reduction});
      for (int form = 0; best.size > 0 && form < 4; ++form) {
        const size_t outSize = form / 2 == 1 ? best.partialSize : best.size;
        const size_t aSize = form % 2 == 1 ? best.partialSize : best.size;
        const int divisor = Reduction{reduction} == Reduction::kAvg ? 3 : 1;
        std::vector<std::byte> whole(a.size());
        std::vector<std::byte> pieces(a.size());
        best.combine[form / 2][form % 2](&whole[1], &a[1], &b[1], kCount, divisor);
        for (size_t at = 0, count = 0; at < kCount; at += count) {
          count = std::min<size_t>(random() % 50, kCount - at);
          portable.combine[form / 2][form % 2](&pieces[1 + at * outSize], &a[1 + at * aSize],
                                               &b[1 + at * best.size], count, divisor);
        }
        EXPECT_TRUE(whole == pieces) << nameOf(DType{dtype}) << " " << nameOf(Reduction{reduction});
        ++compared;
      }
    }
  }
  EXPECT_EQ(compared, 4 * (9 * 7 + 2 + 4 * 5 + 2 * 3));
}

TEST(Kernels, GiveTheSameBitsInEveryBuildAndAtAnyAlignment) {
  expectPortableBits(kernelsFor);
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512bw")) expectPortableBits(avx2Kernels);
#endif
}

TEST(Kernels, EveryNarrowFloatSurvivesTheTripThroughFloat32) {
  std::vector<uint16_t> all(65536);
  std::iota(all.begin(), all.end(), 0);
  for (const auto& [dtype, infinity] :
       {std::pair(DType::kFloat16, 0x7c00), std::pair(DType::kBFloat16, 0x7f80)}) {
    const Kernels kernels = portableKernels(dtype, Reduction::kSum);
    std::vector<float> wide(all.size());
    std::vector<uint16_t> back(all.size());
    kernels.widen(bytesIn(wide).data(), bytesIn(all).data(), all.size());
    kernels.narrow(bytesIn(back).data(), bytesIn(wide).data(), all.size());
    EXPECT_EQ(wide[0x4000], 2.0F);
    for (const uint16_t bits : all) {
      const bool isNan = (bits & 0x7fff) > infinity;
      ASSERT_EQ(wide[bits] != wide[bits], isNan) << bits;
      ASSERT_EQ(back[bits], isNan ? back[0xffff] : bits);
    }
  }
}

}  // namespace
}  // namespace multiworld::collectives
