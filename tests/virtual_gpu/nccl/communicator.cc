#include "nccl/communicator.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <set>

#include "nccl/order.h"

namespace virtual_gpu {
namespace {

std::mutex detailMutex;
char lastDetail[256];

using Notes = std::vector<Fabric::Note>;

Result await(Communicator& self, Signal& signal, const auto& condition) {
  signal.await([&] { return self.aborted || condition(); });
  if (condition()) return kSuccess;
  changes.await([] { return knobs.ignore_abort == 0; });
  return fail(kInternalError, "the communicator was aborted");
}

Result awaitPeers(Communicator& self, const auto& condition) {
  return await(self, self.fabric.load()->members[self.rank].signal, condition);
}

void notifyPeers(const Communicator& self) {
  for (int peer = 0; peer < self.size; ++peer) self.fabric.load()->members[peer].signal.notify();
}

// An all-gather between the hosts. No rank can get two exchanges ahead, so two slots are enough.
Result exchange(Communicator& self, const Fabric::Note& note, Notes& all) {
  Fabric::Member* const members = self.fabric.load()->members;
  const uint64_t round = members[self.rank].exchanges;
  members[self.rank].notes[round % 2] = note;
  ++members[self.rank].exchanges;
  notifyPeers(self);
  const Result result = awaitPeers(self, [&] {
    return std::all_of(members, members + self.size, [&](auto& m) { return m.exchanges > round; });
  });
  all.clear();
  for (int peer = 0; peer < self.size; ++peer) all.push_back(members[peer].notes[round % 2]);
  return result;
}

uint64_t placeOf(int device) {
  const char* const host = std::getenv("NCCL_HOSTID");
  return std::hash<std::string>()(host != nullptr ? host : "") + physicalDevice(device);
}

}  // namespace

Result fail(Result result, const std::string& detail) {
  const std::lock_guard lock(detailMutex);
  std::strncpy(lastDetail, detail.c_str(), sizeof lastDetail - 1);
  return result;
}

const char* lastErrorDetail() {
  return lastDetail;
}

Visit::Visit(Communicator& communicator, const char* call, bool alone)
    : valid((++communicator.visitors, !communicator.freed)), communicator_(communicator) {
  if (!valid) complain("a communicator was used after it was freed");
  if (!alone) return;
  const char* other = nullptr;
  isSoleCall_ = communicator.soleCall.compare_exchange_strong(other, call);
  if (!isSoleCall_) {
    complain(std::string("two threads used a communicator at once: ") + call + " began during " +
             other);
  }
}

Visit::~Visit() {
  if (isSoleCall_) communicator_.soleCall = nullptr;
  --communicator_.visitors;
  if (communicator_.freed) changes.notify();
}

Result Communicator::join(const UniqueId& id) {
  fabric = attachFabric(id);
  if (fabric == nullptr) return fail(kSystemError, "the rank that made the unique id is gone");
  if (const Result held = await(*this, changes, [] { return knobs.hold_init == 0; })) return held;
  Notes notes;
  if (const Result met = exchange(*this, {placeOf(device), 0, 0, {}}, notes)) return met;
  std::set<uint64_t> places;
  for (const Fabric::Note& note : notes) {
    if (!places.insert(note.place).second) {
      return fail(kInvalidUsage, "Duplicate GPU detected: two ranks are on one device");
    }
  }
  if (size > 1) trackOrder(*fabric, device);
  return knobs.fail_init != 0 ? fail(kSystemError, "said the imitation") : kSuccess;
}

Result Communicator::split(int color, int key, Communicator* child) {
  Notes notes;
  if (const Result met = exchange(*this, {0, color, key, {}}, notes)) return met;
  std::vector<std::pair<int, int>> members;  // Keys and ranks.
  for (int peer = 0; peer < size; ++peer) {
    if (notes[peer].color == color) members.emplace_back(notes[peer].key, peer);
  }
  std::ranges::sort(members);
  const int leader = members[0].second;
  Fabric::Note note{};
  if (child != nullptr && leader == rank) createFabric(note.id);
  if (const Result met = exchange(*this, note, notes)) return met;
  if (child == nullptr) return kSuccess;
  child->size = static_cast<int>(members.size());
  child->rank =
      static_cast<int>(std::ranges::find(members, std::pair(key, rank)) - members.begin());
  return child->join(notes[leader].id);
}

void Communicator::offerConnections(const std::vector<Call>& calls) {
  Fabric::Member& own = fabric.load()->members[rank];
  for (const Call& call : calls) {
    auto& offered = call.kind == Call::kSend   ? own.sendsConnected
                    : call.kind == Call::kRecv ? own.receivesConnected
                                               : own.collectivesConnected;
    const uint32_t bit = 1U << (call.isTransfer() ? call.peer : call.kind);
    if ((offered.fetch_or(bit) & bit) == 0) notifyPeers(*this);
  }
}

// The first collective of each kind needs every rank's host, and the first transfer in each
// direction needs the host of the other end.
Result Communicator::awaitConnections(const std::vector<Call>& calls) {
  const Fabric::Member* const members = fabric.load()->members;
  const auto isConnected = [&](const Call& call) -> bool {
    if (call.kind == Call::kSend) return members[call.peer].receivesConnected >> rank & 1;
    if (call.kind == Call::kRecv) return members[call.peer].sendsConnected >> rank & 1;
    return std::all_of(members, members + size, [&](const Fabric::Member& member) {
      return member.collectivesConnected >> call.kind & 1;
    });
  };
  return awaitPeers(*this, [&] { return std::ranges::all_of(calls, isConnected); });
}

Result Communicator::launch(const char* name, Stream* stream, std::vector<Call> calls) {
  if (const auto open = [this] { return knobs.hold_enqueue == 0 || kernels == 0; }; !open()) {
    ++knobs.blocked_calls;
    changes.await(open);
  }
  std::shared_ptr<void> inGraph;
  if (isCapturing(stream)) {
    ++captured;
    inGraph.reset(this, [](Communicator* self) {
      --self->captured;
      changes.notify();
    });
  }
  const bool ordered = size > 1 && !std::ranges::all_of(calls, &Call::isTransfer);
  Work work{name, {}, accessesOf(calls, rank, size), true, order};
  work.launched = [this, ordered] {
    ++knobs.kernels;
    knobs.most_kernels = std::max<long>(knobs.most_kernels, ++kernels);
    if (ordered) checkOrder(*fabric, device, rank, size, ++collectivesLaunched);
  };
  work.run = [this, inGraph, calls = std::move(calls)] {
    runKernel(calls, *fabric, rank, size, aborted);
    ++knobs.kernels_ended;
    --knobs.kernels;
    --kernels;
    changes.notify();
  };
  const Error error = virtual_gpu::launch(stream, std::move(work));
  if (error == kOk) return kSuccess;
  return fail(kUnhandledCudaError, "Cuda failure " + std::to_string(error));
}

void Communicator::awaitKernels() {
  changes.await([this] { return kernels == 0; });
}

void Communicator::startJob(std::function<Result()> work) {
  const std::lock_guard lock(jobMutex);
  if (job.joinable()) job.join();
  state = kInProgress;
  job = std::thread([this, work = std::move(work)] { state = work(); });
}

void Communicator::joinJob() {
  const std::lock_guard lock(jobMutex);
  if (job.joinable()) job.join();
}

void Communicator::raiseAbortFlag() {
  aborted = true;
  ++knobs.aborts_begun;
  changes.notify();
  if (Fabric* const shared = fabric) shared->members[rank].signal.notify();
}

// It ends as NCCL's cudaFreeHost does, by waiting for every kernel on the device.
Result Communicator::free() {
  if (freed.exchange(true)) {
    complain("a communicator was freed twice");
    return kInvalidArgument;
  }
  if (visitors > 0) complain("a communicator was freed while another thread was inside it");
  changes.await([this] { return visitors == 0; });
  joinJob();
  changes.await([this] { return kernels == 0 && captured == 0; });
  if (enter(device, "freeing a communicator") == kOk) awaitDevice(device, knobs.free_locks != 0);
  detachFabric(fabric.exchange(nullptr));
  --knobs.communicators;
  return kSuccess;
}

}  // namespace virtual_gpu
