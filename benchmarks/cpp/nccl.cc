// multiworld_bench_nccl LIBNCCL LIBCUDART RANKS [BYTES...]
//
// all_reduce through the NCCL engine, beside NCCL alone: a blocking communicator with default
// settings, which nobody watches. It starts its own ranks, and needs neither MPI nor a toolkit.

#include <dlfcn.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>

#include "bench.h"
#include "nccl/engine.h"
#include "nccl/watchdog.h"

namespace multiworld::bench {
namespace {

using collectives::Kind;
using nccl::Cuda;
using nccl::Result;

// Floats on the GPU. The engine never allocates or copies, so its table of CUDA lacks these calls.
class DeviceBuffer {
 public:
  explicit DeviceBuffer(size_t count) : host_(count) { call("cudaMalloc", &data_, bytes().size()); }
  DeviceBuffer(DeviceBuffer&&) = delete;
  ~DeviceBuffer() { find<void*>("cudaFree")(data_); }

  Bytes bytes() const { return {static_cast<std::byte*>(data_), host_.size() * sizeof(float)}; }

  void fill(float value) {
    std::ranges::fill(host_, value);
    call("cudaMemcpy", data_, host_.data(), bytes().size(), kAnyDirection);
    holds(value);  // A copy to the GPU may return early, but one from it does not.
  }

  bool holds(float value) {
    call("cudaMemcpy", host_.data(), data_, bytes().size(), kAnyDirection);
    return std::ranges::count(host_, value) == std::ssize(host_);
  }

 private:
  static constexpr int kAnyDirection = 4;

  template <typename... Arguments>
  static auto find(const char* name) -> int (*)(Arguments...) {
    static void* const library = dlopen(Cuda::get().path.c_str(), RTLD_NOW);
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
  }

  template <typename... Arguments>
  static void call(const char* name, Arguments... arguments) {
    Cuda::get().check(find<Arguments...>(name)(arguments...), name);
  }

  std::vector<float> host_;
  void* data_ = nullptr;
};

class RawNccl {
 public:
  explicit RawNccl(const Epoch& epoch) {
    nccl::UniqueId id{};
    if (epoch.rank() == 0) check(nccl_.ncclGetUniqueId(&id));
    const collectives::Call share{Kind::kBroadcast, DType::kOpaque, Reduction::kNone, 0,
                                  bytesOf(id)};
    await(epoch, epoch.host().run(share, kForever));
    nccl::Config config{.blocking = 1};
    check(nccl_.ncclCommInitRankConfig(&handle_, epoch.size(), id, epoch.rank(), &config));
  }
  RawNccl(RawNccl&&) = delete;
  ~RawNccl() { nccl_.ncclCommAbort(handle_); }

  void allReduce(Bytes data, nccl::StreamHandle stream) const {
    nccl_.ncclGroupStart();
    check(nccl_.ncclAllReduce(data.data(), data.data(), data.size() / sizeof(float),
                              nccl::Type::kFloat32, nccl::Op::kSum, handle_, stream));
    check(nccl_.ncclGroupEnd());
  }

 private:
  // NCCL_COMM_BLOCKING can overrule the setting above.
  void check(Result result) const {
    while (result == Result::kInProgress) nccl_.ncclCommGetAsyncError(handle_, &result);
    if (result != Result::kSuccess) throw std::runtime_error(nccl_.describe(result));
  }

  const nccl::Nccl& nccl_ = nccl::Nccl::get();
  nccl::CommHandle handle_ = nullptr;
};

void allReduce(DeviceEngine& engine, Bytes data, nccl::StreamHandle stream, int calls) {
  std::vector<OperationPtr> tasks(calls);
  for (OperationPtr& task : tasks) {
    Request sum = Collective{{Kind::kAllReduce, DType::kFloat32, Reduction::kSum, -1, data}};
    task = engine.submit({&sum, 1}, {.synchronous = true, .stream = stream});
  }
  for (const OperationPtr& task : tasks) {
    engine.wait(task, kNever);
    if (task->error()) std::rethrow_exception(task->error());
  }
}

void compare(Epoch& epoch, int device, const std::vector<size_t>& sizes) {
  const Cuda& cuda = Cuda::get();
  const nccl::Stream owned = nccl::createStream();
  nccl::StreamHandle stream = owned.get();
  const RawNccl raw(epoch);
  const auto engine = epoch.startDeviceEngine(device, {});
  if (epoch.rank() == 0) {
    std::printf("%d ranks, float32, microseconds per all_reduce\n%11s%12s%12s%12s%13s\n",
                epoch.size(), "bytes", "in flight", "multiworld", "NCCL", "NCCL / ours");
  }
  for (const size_t size : sizes) {
    DeviceBuffer buffer(std::max<size_t>(size / sizeof(float), 1));
    const auto contestants = [&](int calls) -> std::vector<std::function<void()>> {
      return {[&, calls] { allReduce(*engine, buffer.bytes(), stream, calls); },
              [&, calls] {
                for (int i = 0; i < calls; ++i) raw.allReduce(buffer.bytes(), stream);
                cuda.check(cuda.cudaStreamSynchronize(stream), "wait for NCCL");
              }};
    };
    for (const auto& once : contestants(1)) {
      buffer.fill(static_cast<float>(2 * epoch.rank() + 1));
      once();
      if (!buffer.holds(static_cast<float>(epoch.size() * epoch.size()))) {
        throw std::runtime_error(concat("a sum is wrong at ", size, " bytes"));
      }
    }
    buffer.fill(0);  // Zeros can be summed again and again.
    for (const int calls : {1, 16}) {
      const std::vector<double> times = race(epoch, contestants(calls));
      if (epoch.rank() != 0) continue;
      std::printf("%11zu%12d%12.1f%12.1f%13.3f\n", buffer.bytes().size(), calls,
                  times[0] * 1e6 / calls, times[1] * 1e6 / calls, times[1] / times[0]);
      std::fflush(stdout);
    }
  }
}

void runRank(const Settings& settings, const std::string& cudart) {
  const Cuda& cuda = Cuda::get(cudart);
  int devices = 0;
  cuda.check(cuda.cudaGetDeviceCount(&devices), "find a GPU");
  if (settings.size > devices) {  // NCCL lets ranks share a GPU only if they seem to be apart.
    setenv("NCCL_HOSTID", concat("benchmark-", settings.rank).c_str(), 1);
    setenv("NCCL_NET", "Socket", 1);
    setenv("NCCL_MAX_CTAS", "2", 1);
    for (const char* name : {"NCCL_MNNVL_ENABLE", "NCCL_NVLS_ENABLE"}) setenv(name, "0", 1);
    if (settings.rank == 0)
      std::puts("Ranks share a GPU, so the times are mostly its time slices.");
  }
  const int device = settings.rank % devices;
  cuda.check(cuda.cudaSetDevice(device), "select a GPU");
  const auto world = makeWorld(settings, "nccl");
  compare(*world->epoch(), device, settings.sizes);
  world->destroy();
  nccl::Watchdog::get().stop();  // Or the teardown could be in CUDA while that is unloaded.
}

// Whether all ranks succeeded. NCCL alone would wait for ever for one that has not, so the others
// end with this process.
bool runRanks(Settings settings, const std::string& cudart) {
  for (settings.rank = 0; settings.rank < settings.size; ++settings.rank) {
    if (fork() != 0) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    runRank(settings, cudart);
    std::exit(0);
  }
  int status = 0;
  while (status == 0 && wait(&status) > 0) {
  }
  return status == 0;
}

}  // namespace
}  // namespace multiworld::bench

int main(int count, char** words) try {
  using namespace multiworld::bench;
  if (count < 4) throw std::invalid_argument("expected LIBNCCL LIBCUDART RANKS [BYTES...]");
  setenv("MULTIWORLD_NCCL_LIBRARY", words[1], 1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 0);  // All ranks are on this host.
  setenv("NCCL_IB_DISABLE", "1", 0);
  setenv("NCCL_RAS_ENABLE", "0", 0);
  Settings settings;
  settings.size = static_cast<int>(parseCount(words[3]));
  for (const char* word : std::span(words, count).subspan(4)) {
    settings.sizes.push_back(parseCount(word));
  }
  if (settings.sizes.empty()) settings.sizes = {4, 1 << 12, 1 << 20, 1 << 24};
  settings.folder = makeFolder();
  const bool succeeded = runRanks(settings, words[2]);
  std::filesystem::remove_all(settings.folder);
  return succeeded ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "multiworld_bench_nccl: %s\n", error.what());
  return 1;
}
