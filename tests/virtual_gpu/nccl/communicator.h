#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <thread>

#include "cuda/knobs.h"
#include "nccl/kernel.h"

namespace virtual_gpu {

// The values are those of ncclResult_t.
enum Result : int {
  kSuccess,
  kUnhandledCudaError,
  kSystemError,
  kInternalError,
  kInvalidArgument,
  kInvalidUsage,
  kRemoteError,
  kInProgress,
};

// Keeps `detail` for ncclGetLastError, which has one text for the whole process.
Result fail(Result result, const std::string& detail);
const char* lastErrorDetail();

// It is never deleted, so that a use after its end is a report and not a crash.
struct Communicator {
  // The first steps block until the peers have taken them too, or until the abort flag is up.
  Result join(const UniqueId& id);
  Result split(int color, int key, Communicator* child);
  void offerConnections(const std::vector<Call>& calls);
  Result awaitConnections(const std::vector<Call>& calls);

  Result launch(const char* name, Stream* stream, std::vector<Call> calls);
  void awaitKernels();

  // Runs `job` on a thread, and keeps its result as the state.
  void startJob(std::function<Result()> job);
  void joinJob();

  void raiseAbortFlag();
  Result free();

  int rank;
  int size;
  const int device;
  const bool blocking;
  const long number = ++knobs.communicators_made;

  std::atomic<Result> state = kSuccess;
  std::atomic<bool> aborted = false;
  std::atomic<bool> freed = false;
  std::atomic<int> visitors = 0;                // The threads that are inside a call.
  std::atomic<const char*> soleCall = nullptr;  // The call in progress that must be the only one.
  std::map<int, Factor> factors{};
  int nextOp = kPreMulSum;

  std::atomic<Fabric*> fabric = nullptr;
  std::atomic<long> kernels = 0;
  std::atomic<int> captured = 0;
  uint64_t collectivesLaunched = 0;
  const std::shared_ptr<Mark> order = std::make_shared<Mark>();
  std::mutex jobMutex{};
  std::thread job{};
};

// A thread's time inside a call. NCCL has no lock of its own, and its abort frees the handle.
class Visit {
 public:
  Visit(Communicator& communicator, const char* call, bool alone = true);
  Visit(const Visit&) = delete;
  ~Visit();

  const bool valid;

 private:
  Communicator& communicator_;
  bool isSoleCall_ = false;
};

}  // namespace virtual_gpu
