// The kernels that sum, on as much as stays in cache between a ring and a tensor; and what the
// 16-bit ones cost an all_reduce of the same bytes.

#include "collectives/kernels.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "bench.h"

namespace multiworld::bench {
namespace {

void measureNarrowFloats(const Epoch& epoch, const std::vector<size_t>& sizes) {
  if (epoch.rank() == 0) {
    std::printf("%-25s%12s%12s\n", "all_reduce, float32 = 1", "float16", "bfloat16");
  }
  for (const size_t size : sizes) {
    std::vector<float> zeros(std::max<size_t>(size / sizeof(float), 1));
    const Bytes data = std::as_writable_bytes(std::span(zeros));
    const auto summing = [&](DType dtype) {
      return [&, dtype] {
        const collectives::Call call{collectives::Kind::kAllReduce, dtype, Reduction::kSum, -1,
                                     data};
        await(epoch, epoch.host().run(call, kForever));
      };
    };
    const std::vector<double> times = race(
        epoch, {summing(DType::kFloat32), summing(DType::kFloat16), summing(DType::kBFloat16)});
    if (epoch.rank() != 0) continue;
    std::printf("%25zu%12.2f%12.2f\n", data.size(), times[1] / times[0], times[2] / times[0]);
  }
}

}  // namespace

void measureKernels(const Settings& settings) {
  constexpr size_t kBytes = 128 * kKiB;
  std::vector<std::byte> total(kBytes);
  const std::vector<std::byte> incoming(kBytes);
  const auto summing = [&](const collectives::Kernels& kernels) {
    return [&, kernels] {
      kernels.combine[0][0](total.data(), total.data(), incoming.data(), kBytes / kernels.size, 1);
    };
  };

  const auto world = makeWorld(settings, "kernels");
  if (settings.rank == 0)
    std::printf("%-15s%11s%12s%12s\n", "sum, GB/s", "chosen", "portable", "memcpy");
  for (const DType dtype :
       {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16, DType::kInt32}) {
    const std::vector<double> times =
        race(*world->epoch(), {summing(collectives::kernelsFor(dtype, Reduction::kSum)),
                               summing(collectives::portableKernels(dtype, Reduction::kSum)),
                               [&] { std::memcpy(total.data(), incoming.data(), kBytes); }});
    if (settings.rank != 0) continue;
    std::printf("%-14s", std::string(nameOf(dtype)).c_str());
    for (const double seconds : times) std::printf("%12.1f", kBytes / seconds / 1e9);
    std::puts("");
  }
  measureNarrowFloats(*world->epoch(), settings.sizes);
  world->destroy();
}

}  // namespace multiworld::bench
