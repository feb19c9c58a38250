#include "torch/tracer.h"

#include <torch/version.h>

#include <numeric>
#include <torch/csrc/distributed/c10d/ParamCommsUtils.hpp>

#include "torch/deadline.h"

#if TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 14
#define MULTIWORLD_HAS_FLIGHT_RECORDER
#include <torch/csrc/distributed/c10d/hooks/FlightRecorderHook.hpp>
#endif

namespace multiworld {
namespace {

using c10d::OpType;

// The names that ProcessGroupNCCL uses, which trace analysers expect.
const char* profilerNameOf(OpType type) {
  switch (type) {
    case OpType::SEND: return "send";
    case OpType::RECV: return "recv";
    case OpType::BROADCAST: return "broadcast";
    case OpType::ALLREDUCE: return "allreduce";
    case OpType::ALLREDUCE_COALESCED: return "allreduce_coalesced";
    case OpType::REDUCE: return "reduce";
    case OpType::ALLGATHER: return "all_gather";
    case OpType::_ALLGATHER_BASE: return "_allgather_base";
    case OpType::ALLGATHER_COALESCED: return "allgather_into_tensor_coalesced";
    case OpType::GATHER: return "gather";
    case OpType::SCATTER: return "scatter";
    case OpType::REDUCE_SCATTER: return "reduce_scatter";
    case OpType::_REDUCE_SCATTER_BASE: return "_reduce_scatter_base";
    case OpType::ALLTOALL: return "all_to_all";
    case OpType::ALLTOALL_BASE: return "all_to_allv";
    default: return "coalesced";
  }
}

int64_t elementsIn(c10::ArrayRef<at::Tensor> tensors) {
  int64_t total = 0;
  for (const at::Tensor& tensor : tensors) total += tensor.numel();
  return total;
}

std::vector<int64_t> splitsOf(const collectives::Call& call, const std::vector<Bytes>& blocks) {
  std::vector<int64_t> sizes;
  if (call.kind != collectives::Kind::kAllToAll) return sizes;
  for (const Bytes block : blocks) sizes.push_back(std::ssize(block) / sizeOf(call.dtype));
  return sizes;
}

// The profiler describes a group by its first rank and a stride, which is -1 for uneven ranks.
int strideOf(const std::vector<uint64_t>& ranks) {
  if (ranks.size() < 2) return 0;
  for (size_t i = 1; i < ranks.size(); ++i) {
    if (ranks[i] <= ranks[i - 1] || ranks[i] - ranks[i - 1] != ranks[1] - ranks[0]) return -1;
  }
  return static_cast<int>(ranks[1] - ranks[0]);
}

}  // namespace

std::vector<uint64_t> Tracer::ranksOf(const Epoch& epoch) const {
  if (epoch.view().epoch == firstEpoch_ && std::ssize(globalRanks_) == epoch.size()) {
    return globalRanks_;
  }
  std::vector<uint64_t> ranks(epoch.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

void Tracer::profile(const Epoch& epoch, const CallInfo& call, const Request& first,
                     c10::function_ref<void()> launch) {
  if (!at::hasCallbacks()) return launch();
  const auto* transfer = std::get_if<Transfer>(&first);
  const collectives::Call none;
  const collectives::Call& collective =
      transfer != nullptr ? none : std::get<Collective>(first).call;
  const int peerOrRoot = transfer != nullptr ? transfer->peer : collective.root;
  const std::vector<uint64_t> ranks = ranksOf(epoch);
  const int stride = strideOf(ranks);
  const int start = stride < 0 ? -1 : static_cast<int>(ranks[0]);
  const auto number = static_cast<int64_t>(epoch.session().collectivesCalled()) + 1;
  const at::ScalarType dtype = (call.inputs.empty() ? call.outputs : call.inputs)[0].scalar_type();

  RECORD_PARAM_COMMS_DATA(std::make_tuple(number, transfer != nullptr),
                          std::make_tuple(backend_.getGroupUid(), backend_.getGroupDesc()),
                          call.inputs.vec(), call.outputs.vec(),
                          peerOrRoot >= 0 ? peerOrRoot : epoch.rank(), profilerNameOf(call.type),
                          elementsIn(call.inputs), elementsIn(call.outputs), dtype,
                          splitsOf(collective, collective.sent),
                          splitsOf(collective, collective.received), start, stride, epoch.size());
  launch();
}

#ifdef MULTIWORLD_HAS_FLIGHT_RECORDER

// Torch exports its flight recorder only as a process group hook, which records an operation before
// the call and retires it right after. Attaching the hook to a private group lets us retire the
// entry when the operation succeeds instead, and spares CPU operations the cost of a traceback.
class Tracer::Recorder : public std::enable_shared_from_this<Recorder> {
 public:
  Recorder(c10d::Backend& backend, const Epoch& epoch, std::vector<uint64_t> ranks)
      : epoch_(epoch.view().epoch),
        callbacks_(epoch.runtime().callbacks),
        group_(c10::make_intrusive<c10d::ProcessGroup>(epoch.rank(), epoch.size())) {
    const auto description = c10::make_intrusive<Description>(epoch.rank(), epoch.size());
    description->options = backend.getBackendOptions();
    description->options->global_ranks_in_group = std::move(ranks);
    group_->setDefaultBackend(c10d::ProcessGroup::CUSTOM);
    group_->setBackend(c10::kCUDA, c10d::ProcessGroup::CUSTOM, description);
    // Sequence numbers restart in each epoch, so each epoch must look like a new group to an
    // analyser.
    group_->setGroupName(concat(backend.getGroupUid(), epoch_ > 0 ? concat("@", epoch_) : ""));
    group_->setGroupDesc(backend.getGroupDesc());
    hook_ = c10d::FlightRecorderHook::attach(group_);
  }

  uint64_t epoch() const { return epoch_; }

  void add(const CallInfo& call, const Request& first, Operation& operation) {
    const c10d::HookOpName name = nameOf(first);
    const int64_t id =
        group_->firePreHook(name, !call.synchronous, -1, call.inputs.vec(), call.outputs.vec());
    operation.whenDone([self = shared_from_this(), &operation, name, id] {
      if (!operation.error()) self->retireSoon(name, id);
    });
  }

 private:
  using Name = c10d::HookOpName;

  // The hook reads the group's ranks and timeout from its backend.
  struct Description : c10d::Backend {
    using Backend::Backend;
    c10::intrusive_ptr<Options> getBackendOptions() override { return options; }
    c10::intrusive_ptr<Options> options;
  };

  static Name nameOf(const Request& request) {
    if (const auto* transfer = std::get_if<Transfer>(&request)) {
      return transfer->outgoing ? Name::SEND : Name::RECV;
    }
    using enum collectives::Kind;
    switch (std::get<Collective>(request).call.kind) {
      case kBroadcast: return Name::BROADCAST;
      case kAllReduce: return Name::ALLREDUCE;
      case kReduce: return Name::REDUCE;
      case kAllGather: return Name::ALLGATHER;
      case kGather: return Name::GATHER;
      case kScatter: return Name::SCATTER;
      case kReduceScatter: return Name::REDUCE_SCATTER;
      case kAllToAll: return Name::ALLTOALL;
      default: return Name::UNKNOWN;
    }
  }

  // Retires the entry on a callback thread. The caller may be the watchdog, which must not block on
  // the hook's lock, since another thread may hold that lock while it waits for the GIL.
  void retireSoon(Name name, int64_t id) {
    const std::lock_guard lock(mutex_);
    succeeded_.emplace_back(name, id);
    if (succeeded_.size() == 1)
      callbacks_.post(this, [self = shared_from_this()] { self->retire(); });
  }

  void retire() {
    std::unique_lock lock(mutex_);
    const auto succeeded = std::exchange(succeeded_, {});
    lock.unlock();
    for (const auto& [name, id] : succeeded) group_->firePostHook(name, true, id, {});
  }

  const uint64_t epoch_;
  CallbackExecutor& callbacks_;
  const c10::intrusive_ptr<c10d::ProcessGroup> group_;
  std::shared_ptr<c10d::FlightRecorderHook> hook_;

  std::mutex mutex_;  // Guards succeeded_.
  std::vector<std::pair<Name, int64_t>> succeeded_;
};

void Tracer::record(const Epoch& epoch, const CallInfo& call, const Request& first,
                    Operation& operation) {
  std::unique_lock lock(mutex_);
  if (!recorder_ || recorder_->epoch() != epoch.view().epoch) {
    recorder_ = std::make_shared<Recorder>(backend_, epoch, ranksOf(epoch));
  }
  const std::shared_ptr<Recorder> recorder = recorder_;
  lock.unlock();
  hooks.withoutGil([&] { recorder->add(call, first, operation); });
}

#else

// NOLINTNEXTLINE(readability-convert-member-functions-to-static)
void Tracer::record(const Epoch& /*epoch*/, const CallInfo& /*call*/, const Request& /*first*/,
                    Operation& /*operation*/) {}

#endif

}  // namespace multiworld
