#include "nccl/calls.h"

#include <optional>
#include <stdexcept>

#include "base/error.h"

namespace multiworld::nccl {
namespace {

using collectives::Call;
using collectives::Kind;

struct ReduceArgs {
  Type type{};
  size_t size = 1;
  Op op{};
};

std::optional<Op> opFor(DType dtype, Reduction reduction) {
  const bool logical = dtype == DType::kBool;
  const bool complex = dtype == DType::kComplex64 || dtype == DType::kComplex128;
  const auto when = [](bool valid, Op op) { return valid ? std::optional(op) : std::nullopt; };
  switch (reduction) {
    case Reduction::kSum: return logical ? Op::kMax : Op::kSum;
    case Reduction::kAvg: return when(!logical, Op::kAvg);
    case Reduction::kProduct: return when(!complex, Op::kProduct);
    case Reduction::kMin: return when(!complex, Op::kMin);
    case Reduction::kMax: return when(!complex, Op::kMax);
    case Reduction::kAnd: return when(logical, Op::kMin);
    case Reduction::kOr: return when(logical, Op::kMax);
    default: return std::nullopt;
  }
}

std::optional<ReduceArgs> reduceArgsFor(DType dtype, Reduction reduction) {
  const std::optional<Op> op = opFor(dtype, reduction);
  if (!op) return std::nullopt;
  switch (dtype) {
    case DType::kBool:
    case DType::kUInt8: return {{Type::kUInt8, 1, *op}};
    case DType::kInt8: return {{Type::kInt8, 1, *op}};
    case DType::kInt32: return {{Type::kInt32, 4, *op}};
    case DType::kUInt32: return {{Type::kUInt32, 4, *op}};
    case DType::kInt64: return {{Type::kInt64, 8, *op}};
    case DType::kUInt64: return {{Type::kUInt64, 8, *op}};
    case DType::kFloat16: return {{Type::kFloat16, 2, *op}};
    case DType::kBFloat16: return {{Type::kBFloat16, 2, *op}};
    case DType::kFloat32:
    case DType::kComplex64: return {{Type::kFloat32, 4, *op}};
    case DType::kFloat64:
    case DType::kComplex128: return {{Type::kFloat64, 8, *op}};
    default: return std::nullopt;
  }
}

// Issues the NCCL calls of one group. Data that is not reduced is sent as bytes, which works for
// every dtype. Empty buffers are skipped by both the sender and the receiver.
class GroupCalls {
 public:
  GroupCalls(const Members& members, CommHandle comm, StreamHandle stream)
      : members_(members), comm_(comm), stream_(stream) {}

  Result firstError() const { return error_; }

  void operator()(const Transfer& transfer) {
    const Bytes data = transfer.buffer;
    if (data.empty()) return;
    const int peer = members_.indexOf(transfer.peer);
    recordResult(
        transfer.outgoing
            ? nccl_.ncclSend(data.data(), data.size(), Type::kUInt8, peer, comm_, stream_)
            : nccl_.ncclRecv(data.data(), data.size(), Type::kUInt8, peer, comm_, stream_));
  }

  void operator()(const Collective& collective) {
    const Call& call = collective.call;
    ReduceArgs args = reduceArgsFor(call.dtype, call.reduction).value_or(ReduceArgs{});
    // With one rank, NCCL before 2.29.7 can skip the last elements of an average.
    if (args.op == Op::kAvg && members_.size() == 1) args.op = Op::kSum;
    if (!collective.factor) return issue(collective, args);

    Factor factor = *collective.factor;
    const bool onDevice = factor.onDevice != nullptr;
    recordResult(nccl_.ncclRedOpCreatePreMulSum(
        &args.op, onDevice ? factor.onDevice : factor.value.data(), args.type,
        onDevice ? Residence::kDevice : Residence::kHost, comm_));
    if (error_ != Result::kSuccess) return;
    issue(collective, args);
    recordResult(nccl_.ncclRedOpDestroy(args.op, comm_));
  }

 private:
  void recordResult(Result result) {
    if (error_ == Result::kSuccess && result != Result::kInProgress) error_ = result;
  }

  void issue(const Collective& collective, ReduceArgs args) {
    const Call& call = collective.call;
    switch (call.kind) {
      case Kind::kBroadcast: return broadcast(call.own, call.own, call.root);
      case Kind::kAllReduce: return allReduce(call.own, args);
      case Kind::kReduce: return reduce(call.own, call.own, args, call.root);
      case Kind::kAllGather: return allGather(call, collective.flat);
      case Kind::kReduceScatter: return reduceScatter(call, args, collective.flat);
      default: break;
    }
    for (const Transfer& block : transfersOf(call)) (*this)(block);
  }

  void broadcast(Bytes from, Bytes to, int root) {
    if (to.empty()) return;
    recordResult(
        nccl_.ncclBroadcast(from.data(), to.data(), to.size(), Type::kUInt8, root, comm_, stream_));
  }

  void allReduce(Bytes data, ReduceArgs args) {
    if (data.empty()) return;
    recordResult(nccl_.ncclAllReduce(data.data(), data.data(), data.size() / args.size, args.type,
                                     args.op, comm_, stream_));
  }

  // NCCL writes to `to` only on the root.
  void reduce(Bytes from, Bytes to, ReduceArgs args, int root) {
    if (from.empty()) return;
    recordResult(nccl_.ncclReduce(from.data(), to.data(), from.size() / args.size, args.type,
                                  args.op, root, comm_, stream_));
  }

  void allGather(const Call& call, bool flat) {
    if (!flat) {
      for (int root = 0; root < members_.size(); ++root) {
        broadcast(root == members_.commRank ? call.own : call.received[root], call.received[root],
                  root);
      }
    } else if (!call.own.empty()) {
      recordResult(nccl_.ncclAllGather(call.own.data(), call.received[0].data(), call.own.size(),
                                       Type::kUInt8, comm_, stream_));
    }
  }

  void reduceScatter(const Call& call, ReduceArgs args, bool flat) {
    if (!flat) {
      for (int root = 0; root < members_.size(); ++root) {
        reduce(call.sent[root], root == members_.commRank ? call.own : call.sent[root], args, root);
      }
    } else if (!call.own.empty()) {
      recordResult(nccl_.ncclReduceScatter(call.sent[0].data(), call.own.data(),
                                           call.own.size() / args.size, args.type, args.op, comm_,
                                           stream_));
    }
  }

  const Nccl& nccl_ = Nccl::get();
  const Members& members_;
  CommHandle comm_;
  StreamHandle stream_;
  Result error_ = Result::kSuccess;
};

}  // namespace

bool canReduce(DType dtype, Reduction reduction) {
  return reduceArgsFor(dtype, reduction).has_value();
}

void validate(const std::vector<Request>& requests, int rank) {
  std::vector<size_t> sentToSelf;
  std::vector<size_t> receivedFromSelf;
  for (const Request& request : requests) {
    if (const auto* transfer = std::get_if<Transfer>(&request)) {
      if (transfer->peer != rank) continue;
      (transfer->outgoing ? sentToSelf : receivedFromSelf).push_back(transfer->buffer.size());
    } else {
      const Call& call = std::get<Collective>(request).call;
      MULTIWORLD_ASSERT(call.kind != Kind::kBarrier);
      MULTIWORLD_ASSERT(call.reduction == Reduction::kNone ||
                        canReduce(call.dtype, call.reduction));
    }
  }
  if (sentToSelf == receivedFromSelf) return;
  throw std::invalid_argument(
      "over NCCL, a rank's send to itself needs a receive of the same size in the same "
      "batch_isend_irecv");
}

Result enqueue(const Kernel& kernel, const Members& members, CommHandle comm, StreamHandle stream) {
  GroupCalls calls(members, comm, stream);
  for (const size_t index : kernel.requestIndices) std::visit(calls, kernel.task.requests[index]);
  return calls.firstError();
}

}  // namespace multiworld::nccl
