// Only nonblocking communicators are imitated.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

#include "device.h"
#include "kernel.h"

namespace imitation {
namespace {

enum Result { kSuccess, kSystemError = 2, kInvalidArgument = 4, kRemoteError = 6, kInProgress = 7 };

struct UniqueId {
  char path[128];
};

struct Config {
  size_t size;
  unsigned magic;
  unsigned version;
  int blocking, cgaClusterSize, minCTAs, maxCTAs;
};

struct Comm {
  int rank;
  int size;
  Fabric* fabric;
  long number = ++knob("communicators_made");
  std::atomic<int> state = kInProgress;
  std::atomic<bool> aborted = false;
  std::atomic<int> visitors = 0;
  std::atomic<int> kernels = 0;
  std::thread job{};
};

// NCCL has no lock of its own, and its abort frees the handle.
class Visit {
 public:
  explicit Visit(Comm& comm) : comm_(comm) {
    if (++comm.visitors > 1) complain("two threads used a communicator at once");
    if (comm.aborted) complain("a communicator was used after its abort");
    std::this_thread::yield();
  }
  ~Visit() { --comm_.visitors; }

 private:
  Comm& comm_;
};

struct Group {
  bool open = false;
  Comm* comm = nullptr;
  Stream* stream = nullptr;
  std::vector<Call> calls;
  Comm* aborted = nullptr;
};

thread_local Group group;

bool awaitUnlessAborted(const Comm& comm, const auto& condition) {
  while (!comm.aborted && !condition()) nap();
  return !comm.aborted;
}

// Any failed call, even for a bad argument, ruins the communicator.
int add(const Call& call, Comm* comm, Stream* stream) {
  const Visit visit(*comm);
  stream->check("an NCCL call");
  const char* const problem =
      !group.open                                   ? "a call outside a group"
      : group.comm != nullptr && group.comm != comm ? "two communicators in one group"
      : comm->state != kSuccess                     ? "a call while the last is in progress"
      : sizeOfType(call.type) == 0 || call.op > 4   ? "an unknown type or reduction"
      : call.peer < 0 || call.peer >= comm->size    ? "a peer that does not exist"
                                                    : nullptr;
  if (problem != nullptr) {
    complain(problem);
    return comm->state = kInvalidArgument;
  }
  if (knob("refuse_calls") != 0) return comm->state = kInvalidArgument;
  group.comm = comm;
  group.stream = stream;
  group.calls.push_back(call);
  return kSuccess;
}

// The first transfer in each direction needs the host of the other end to make its call too.
void launchLate(const Group& launched) {
  Comm& comm = *launched.comm;
  std::this_thread::sleep_for(std::chrono::microseconds(100 + knob("launch_delay_us")));
  std::vector<std::atomic<bool>*> others;
  for (const Call& call : launched.calls) {
    if (call.kind == Call::kSend) {
      Fabric::Pipe& pipe = comm.fabric->transfers[comm.rank][call.peer];
      pipe.senderCame = true;
      others.push_back(&pipe.receiverCame);
    } else if (call.kind == Call::kRecv) {
      Fabric::Pipe& pipe = comm.fabric->transfers[call.peer][comm.rank];
      pipe.receiverCame = true;
      others.push_back(&pipe.senderCame);
    }
  }
  const auto hasCome = [](const std::atomic<bool>* came) { return came->load(); };
  if (!awaitUnlessAborted(comm, [&] { return std::ranges::all_of(others, hasCome); })) return;

  ++knob("kernels");
  knob("most_kernels") = std::max<long>(knob("most_kernels"), ++comm.kernels);
  launched.stream->enqueue([&comm, calls = launched.calls] {
    runKernel(calls, *comm.fabric, comm.rank, comm.size, comm.aborted);
    ++knob("kernels_ended");
    --comm.kernels;
    --knob("kernels");
  });
  comm.state = kSuccess;
}

// Like cudaFreeHost, it waits for every kernel on the device.
int reclaim(Comm& comm) {
  useDevice();
  while (knob("kernels") > 0) nap();
  munmap(comm.fabric, sizeof(Fabric));
  --knob("communicators");
  return kSuccess;
}

}  // namespace

extern "C" {

int ncclGetVersion(int* version) {
  *version = knob("version") != 0 ? static_cast<int>(knob("version")) : 22809;
  return kSuccess;
}

const char* ncclGetErrorString(int result) {
  return result == kRemoteError       ? "remote process exited or there was a network error"
         : result == kInvalidArgument ? "invalid argument"
                                      : "unhandled system error";
}

const char* ncclGetLastError(Comm* /*comm*/) {
  return "said the imitation";
}

// The fabric is a file without a name, which the others open through this process.
int ncclGetUniqueId(UniqueId* id) {
  useDevice();
  const int file = memfd_create("imitation-fabric", MFD_CLOEXEC);
  if (file < 0 || ftruncate(file, sizeof(Fabric)) != 0) return kSystemError;
  std::snprintf(id->path, sizeof id->path, "/proc/%d/fd/%d", getpid(), file);
  return kSuccess;
}

int ncclCommInitRankConfig(Comm** made, int size, UniqueId id, int rank, Config* config) {
  useDevice();
  if (config->magic != 0xcafebeef || config->blocking != 0) complain("a blocking communicator");
  knob("max_ctas") = config->maxCTAs;
  const int file = open(id.path, O_RDWR | O_CLOEXEC);
  if (file < 0) return kSystemError;
  void* const fabric = mmap(nullptr, sizeof(Fabric), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);

  Comm* const comm = *made = new Comm{rank, size, static_cast<Fabric*>(fabric)};
  ++knob("communicators");
  comm->job = std::thread([comm] {
    if (!awaitUnlessAborted(*comm, [] { return knob("hold_init") == 0; })) return;
    ++comm->fabric->arrived;
    if (!awaitUnlessAborted(*comm, [comm] { return comm->fabric->arrived == comm->size; })) return;
    comm->state = knob("fail_init") != 0 ? kSystemError : kSuccess;
  });
  return kInProgress;
}

// "network_error" names a communicator by the order of creation. The error sticks, and does not
// release a kernel.
int ncclCommGetAsyncError(Comm* comm, int* result) {
  const Visit visit(*comm);
  *result = comm->state;
  if (*result != kInProgress && comm->job.joinable()) comm->job.join();
  if (*result == kSuccess && knob("network_error") == comm->number) *result = kRemoteError;
  return kSuccess;
}

// In a group, the flag rises at once and the rest is left to the group's end.
int ncclCommAbort(Comm* comm) {
  const Visit visit(*comm);
  comm->aborted = true;
  ++knob("aborts_begun");
  if (comm->job.joinable()) comm->job.join();
  if (!group.open) return reclaim(*comm);
  group.aborted = comm;
  return kSuccess;
}

int ncclGroupStart() {
  if (std::exchange(group.open, true)) complain("a group was left open");
  return kSuccess;
}

int ncclGroupEnd() {
  const Group launched = std::exchange(group, {});
  if (launched.aborted != nullptr) return reclaim(*launched.aborted);
  if (launched.calls.empty()) return kSuccess;
  Comm& comm = *launched.comm;
  const Visit visit(comm);
  if (comm.state != kSuccess) return comm.state;
  ++knob("groups");
  comm.state = kInProgress;
  comm.job = std::thread(launchLate, launched);
  return kInProgress;
}

int ncclAllReduce(const char* in, char* out, size_t count, int type, int op, Comm* comm,
                  Stream* stream) {
  return add({Call::kAllReduce, in, out, count, type, op}, comm, stream);
}

int ncclBroadcast(const char* in, char* out, size_t count, int type, int root, Comm* comm,
                  Stream* stream) {
  return add({Call::kBroadcast, in, out, count, type, 0, root}, comm, stream);
}

int ncclReduce(const char* in, char* out, size_t count, int type, int op, int root, Comm* comm,
               Stream* stream) {
  return add({Call::kReduce, in, out, count, type, op, root}, comm, stream);
}

int ncclAllGather(const char* in, char* out, size_t count, int type, Comm* comm, Stream* stream) {
  return add({Call::kAllGather, in, out, count, type}, comm, stream);
}

int ncclReduceScatter(const char* in, char* out, size_t count, int type, int op, Comm* comm,
                      Stream* stream) {
  return add({Call::kReduceScatter, in, out, count, type, op}, comm, stream);
}

int ncclSend(const char* in, size_t count, int type, int peer, Comm* comm, Stream* stream) {
  return add({Call::kSend, in, nullptr, count, type, 0, peer}, comm, stream);
}

int ncclRecv(char* out, size_t count, int type, int peer, Comm* comm, Stream* stream) {
  return add({Call::kRecv, nullptr, out, count, type, 0, peer}, comm, stream);
}

}  // extern "C"

}  // namespace imitation
