// The kernels that sum, on as much as stays in cache between a ring and a tensor.

#include "collectives/kernels.h"

#include <cstdio>
#include <cstring>

#include "bench.h"

namespace multiworld::bench {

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
  world->destroy();
}

}  // namespace multiworld::bench
