#include "nccl/task.h"

#include <optional>
#include <stdexcept>

#include "base/error.h"
#include "base/text.h"

namespace multiworld::nccl {
namespace {

using collectives::Call;
using collectives::Kind;

struct Arithmetic {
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

std::optional<Arithmetic> arithmeticFor(DType dtype, Reduction reduction) {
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

// What is only moved goes as bytes, so every dtype can be. What is empty is left out, on both
// sides.
class Group {
 public:
  Group(collectives::Team team, CommHandle comm, StreamHandle stream)
      : team_(team), comm_(comm), stream_(stream) {
    note(nccl_.ncclGroupStart());
  }

  // Even after an error the group must be closed, or this thread's later calls would join it.
  Result end() {
    const Result result = nccl_.ncclGroupEnd();
    return error_ == Result::kSuccess ? result : error_;
  }

  void operator()(const Transfer& transfer) {
    transfer.outgoing ? send(transfer.buffer, transfer.peer)
                      : receive(transfer.buffer, transfer.peer);
  }

  void operator()(const Collective& collective) {
    const Call& call = collective.call;
    const Arithmetic how = arithmeticFor(call.dtype, call.reduction).value_or(Arithmetic{});
    switch (call.kind) {
      case Kind::kBroadcast: return broadcast(call.own, call.own, call.root);
      case Kind::kAllReduce: return allReduce(call.own, how);
      case Kind::kReduce: return reduce(call.own, call.own, how, call.root);
      case Kind::kAllGather: return allGather(call, collective.flat);
      case Kind::kReduceScatter: return reduceScatter(call, how, collective.flat);
      default: break;
    }
    for (const Transfer& block : transfersOf(call)) (*this)(block);
  }

 private:
  void note(Result result) {
    if (error_ == Result::kSuccess && result != Result::kInProgress) error_ = result;
  }

  void send(Bytes data, int peer) {
    if (data.empty()) return;
    note(nccl_.ncclSend(data.data(), data.size(), Type::kUInt8, peer, comm_, stream_));
  }

  void receive(Bytes data, int peer) {
    if (data.empty()) return;
    note(nccl_.ncclRecv(data.data(), data.size(), Type::kUInt8, peer, comm_, stream_));
  }

  void broadcast(Bytes from, Bytes to, int root) {
    if (to.empty()) return;
    note(
        nccl_.ncclBroadcast(from.data(), to.data(), to.size(), Type::kUInt8, root, comm_, stream_));
  }

  void allReduce(Bytes data, Arithmetic how) {
    if (data.empty()) return;
    note(nccl_.ncclAllReduce(data.data(), data.data(), data.size() / how.size, how.type, how.op,
                             comm_, stream_));
  }

  // NCCL writes to `to` only on the root.
  void reduce(Bytes from, Bytes to, Arithmetic how, int root) {
    if (from.empty()) return;
    note(nccl_.ncclReduce(from.data(), to.data(), from.size() / how.size, how.type, how.op, root,
                          comm_, stream_));
  }

  void allGather(const Call& call, bool flat) {
    if (!flat) {
      for (int root = 0; root < team_.size; ++root) {
        broadcast(root == team_.rank ? call.own : call.received[root], call.received[root], root);
      }
    } else if (!call.own.empty()) {
      note(nccl_.ncclAllGather(call.own.data(), call.received[0].data(), call.own.size(),
                               Type::kUInt8, comm_, stream_));
    }
  }

  void reduceScatter(const Call& call, Arithmetic how, bool flat) {
    if (!flat) {
      for (int root = 0; root < team_.size; ++root) {
        reduce(call.sent[root], root == team_.rank ? call.own : call.sent[root], how, root);
      }
    } else if (!call.own.empty()) {
      note(nccl_.ncclReduceScatter(call.sent[0].data(), call.own.data(), call.own.size() / how.size,
                                   how.type, how.op, comm_, stream_));
    }
  }

  const Nccl& nccl_ = Nccl::get();
  const collectives::Team team_;
  CommHandle comm_;
  StreamHandle stream_;
  Result error_ = Result::kSuccess;  // The first.
};

}  // namespace

std::string Task::describe() const {
  if (const auto* transfer = std::get_if<Transfer>(&entries.at(0))) {
    return describeTransfer(transfer->outgoing, transfer->peer, transfer->tag, transfer->dtype,
                            transfer->buffer.size());
  }
  return collectives::Signature::of(std::get<Collective>(entries[0]).call).describe();
}

std::string describeTransfer(bool outgoing, int peer, int tag, DType dtype, size_t bytes) {
  return concat(outgoing ? "send(" : "recv(", nameOf(dtype), "[", bytes / sizeOf(dtype), "], ",
                outgoing ? "dst=" : "src=", peer, ", tag=", tag, ")");
}

std::vector<Transfer> transfersOf(const Call& call) {
  std::vector<Transfer> transfers;
  const auto add = [&](bool outgoing, int peer, Bytes block) {
    transfers.push_back({outgoing, peer, 0, call.dtype, block});
  };
  if (call.kind == Kind::kGather || call.kind == Kind::kScatter) {
    add(call.kind == Kind::kGather, call.root, call.own);
  } else if (call.kind != Kind::kAllToAll) {
    return transfers;
  }
  for (int peer = 0; peer < std::ssize(call.sent); ++peer) add(true, peer, call.sent[peer]);
  for (int peer = 0; peer < std::ssize(call.received); ++peer) {
    add(false, peer, call.received[peer]);
  }
  return transfers;
}

bool canReduce(DType dtype, Reduction reduction) {
  return arithmeticFor(dtype, reduction).has_value();
}

void validate(const std::vector<Entry>& entries, int rank) {
  std::vector<size_t> sentToSelf;
  std::vector<size_t> receivedFromSelf;
  for (const Entry& entry : entries) {
    if (const auto* transfer = std::get_if<Transfer>(&entry)) {
      if (transfer->peer != rank) continue;
      (transfer->outgoing ? sentToSelf : receivedFromSelf).push_back(transfer->buffer.size());
    } else {
      const Call& call = std::get<Collective>(entry).call;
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

Result issue(const std::vector<Entry>& entries, collectives::Team team, CommHandle comm,
             StreamHandle stream) {
  Group group(team, comm, stream);
  for (const Entry& entry : entries) std::visit(group, entry);
  return group.end();
}

}  // namespace multiworld::nccl
