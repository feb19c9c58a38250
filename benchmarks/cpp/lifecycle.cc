// Making a world and breaking it. The ranks share a host, and so a clock.

#include <algorithm>
#include <cstdio>

#include "base/log.h"
#include "bench.h"

namespace multiworld::bench {

void measureLifecycle(const Settings& settings) {
  constexpr int kTrials = 21;
  setLogSink([](LogLevel, const std::string&) {});  // Every trial ends in a warning.
  const auto judge = makeWorld(settings, "judge");
  const auto now = [] {
    return std::chrono::duration<double>(Clock::now().time_since_epoch()).count();
  };
  const auto latest = [&judge](double time) { return largest(*judge->epoch(), time); };

  std::vector<double> creations;
  std::vector<double> aborts;
  for (int trial = 0; trial < kTrials; ++trial) {
    const double began = latest(now());
    const auto world = makeWorld(settings, concat("trial ", trial));
    const auto epoch = world->epoch();
    largest(*epoch, 0);
    creations.push_back(latest(now()) - began);

    const double aborted = settings.rank == 0 ? now() : 0;
    if (settings.rank == 0) world->abort("");
    epoch->host().wait(epoch->host().run({collectives::Kind::kBarrier}, kForever), kNever);
    const double noticed = latest(now());
    aborts.push_back(noticed - latest(aborted));
    world->destroy();
  }
  judge->destroy();
  setLogSink(nullptr);

  if (settings.rank != 0) return;
  for (auto [title, times] : {std::pair("create and all_reduce", creations),
                              std::pair("abort until all have failed", aborts)}) {
    std::ranges::sort(times);
    std::printf("%-30s%8.2f ms\n", title, times[kTrials / 2] * 1e3);
  }
}

}  // namespace multiworld::bench
