#include "nccl/api.h"

#include <dlfcn.h>

#include <cstdlib>
#include <initializer_list>
#include <stdexcept>

#include "base/text.h"
#include "nccl/limits.h"

namespace multiworld::nccl {
namespace {

constexpr const char* kNcclHint =
    ". Use a CUDA build of torch with nvidia-nccl-cu12 or nvidia-nccl-cu13 2.28 or later, or name "
    "a libnccl.so.2 in MULTIWORLD_NCCL_LIBRARY, or do without NCCL by transport=\"host\"";

// Opens the library at `chosen`. If that is empty, finds one of `names` among the libraries that
// are already loaded, because a copy other than torch's could be built for another CUDA version.
void* openLibrary(const std::string& chosen, std::initializer_list<const char*> names,
                  const char* hint) {
  if (!chosen.empty()) {
    if (void* library = dlopen(chosen.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    // NOLINTNEXTLINE(concurrency-mt-unsafe): glibc keeps the message per thread.
    throw std::runtime_error(concat("cannot load ", quote(chosen), ": ", dlerror(), hint));
  }
  for (const char* name : names) {
    if (void* library = dlopen(name, RTLD_NOW | RTLD_NOLOAD)) return library;
  }
  throw std::runtime_error(concat("torch has not loaded ", *names.begin(), hint));
}

template <typename Function>
void resolve(void* library, const char* name, Function& function, const char* hint) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) throw std::runtime_error(concat("the library lacks ", name, hint));
}

std::string pathOf(auto* function) {
  Dl_info info{};
  return dladdr(reinterpret_cast<void*>(function), &info) != 0 ? info.dli_fname : "";
}

#define MULTIWORLD_RESOLVE(name, ...) resolve(library, #name, api.name, hint);

Nccl loadNccl() {
  const char* const hint = kNcclHint;
  const char* const chosen = std::getenv("MULTIWORLD_NCCL_LIBRARY");  // NOLINT(concurrency-*)
  std::string path = chosen != nullptr ? chosen : "";
  path.erase(path.find_last_not_of(" \t\n") + 1).erase(0, path.find_first_not_of(" \t\n"));
  void* const library = openLibrary(path, {"libnccl.so.2"}, hint);
  Nccl api;
  MULTIWORLD_NCCL_FUNCTIONS(MULTIWORLD_RESOLVE)
  api.path = pathOf(api.ncclGetVersion);
  api.ncclGetVersion(&api.version);
  if (api.version < kOldestVersion) {
    throw std::runtime_error(
        concat("NCCL ", describeVersion(api.version), " at ", api.path, " is too old", hint));
  }
  return api;
}

Cuda loadCuda(const std::string& overridePath) {
  const char* const hint = ". CUDA tensors need a torch that is built for CUDA 12 or 13";
  void* const library = openLibrary(overridePath, {"libcudart.so.13", "libcudart.so.12"}, hint);
  Cuda api;
  MULTIWORLD_CUDA_FUNCTIONS(MULTIWORLD_RESOLVE)
  api.path = pathOf(api.cudaSetDevice);
  return api;
}

}  // namespace

// The two function tables are never destroyed, since the engine's threads may outlive main().
const Nccl& Nccl::get() {
  static const Nccl& api = *new Nccl(loadNccl());
  return api;
}

const Cuda& Cuda::get(const std::string& overridePath) {
  static const Cuda& api = *new Cuda(loadCuda(overridePath));
  return api;
}

std::string Nccl::describe(Result result) const {
  const char* const last = ncclGetLastError(nullptr);
  const bool hasDetail = last != nullptr && *last != '\0';
  if (!hasDetail) return ncclGetErrorString(result);
  return concat(
      ncclGetErrorString(result),
      " (NCCL's latest warning in this process, perhaps for another world: ", printable(last), ")");
}

void Cuda::check(int status, const char* action) const {
  if (status == 0) return;
  cudaGetLastError();  // Clear the error, or torch would report it for its next kernel.
  throw std::runtime_error(concat("cannot ", action, ": ", cudaGetErrorString(status)));
}

void Cuda::initThread(int device) const {
  check(cudaSetDevice(device), "select the world's CUDA device");
  int mode = kCudaCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "set CUDA's capture mode");
}

std::string describeVersion(int version) {
  return concat(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

}  // namespace multiworld::nccl
