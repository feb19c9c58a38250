#include "nccl/kernel.h"

#include <algorithm>
#include <cstring>
#include <memory>

#include "cuda/knobs.h"
#include "nccl/arithmetic.h"

namespace virtual_gpu {
namespace {

constexpr char kGarbage = 0x5a;

struct Flow {
  bool advance() {
    const uint64_t written = pipe->written;
    const uint64_t read = pipe->read;
    constexpr size_t kRoom = sizeof pipe->bytes;
    const size_t at = (outgoing ? written : read) % kRoom;
    const size_t available = outgoing ? kRoom - (written - read) : written - read;
    const size_t count = std::min({left, available, kRoom - at});
    if (count == 0) return false;
    if (outgoing && knobs.feed_garbage != 0) {
      std::memset(pipe->bytes + at, kGarbage, count);
    } else {
      outgoing ? std::memcpy(pipe->bytes + at, data, count)
               : std::memcpy(data, pipe->bytes + at, count);
    }
    (outgoing ? pipe->written : pipe->read) += count;
    data += count;
    left -= count;
    otherEnd->notify();
    return true;
  }

  Fabric::Pipe* pipe;
  Signal* otherEnd;
  bool outgoing;
  char* data;
  size_t left;
};

// Moves what can move, and returns whether all is done. Flows share a pipe in the order of their
// calls.
bool advance(std::vector<Flow>& flows, const std::atomic<bool>& aborted) {
  std::vector<std::pair<void*, bool>> busy;
  for (Flow& flow : flows) {
    const std::pair<void*, bool> end(flow.pipe, flow.outgoing);
    if (flow.left == 0 || std::ranges::count(busy, end) > 0) continue;
    while (!aborted && flow.advance()) continue;
    if (flow.left > 0) busy.push_back(end);
  }
  return busy.empty();
}

// Whether data goes from one rank to another, for a call of `rank`.
bool supplies(const Call& call, int rank, int from, int to) {
  switch (call.kind) {
    case Call::kSend: return from == rank && to == call.peer;
    case Call::kRecv: return from == call.peer && to == rank;
    case Call::kBroadcast: return from == call.peer;
    case Call::kReduce: return to == call.peer;
    default: return true;
  }
}

size_t bytesOf(const Call& call) {
  return call.count * sizeOfType(call.type);
}

size_t inputBytes(const Call& call, int rank, int size) {
  if (call.kind == Call::kRecv || (call.kind == Call::kBroadcast && call.peer != rank)) return 0;
  return bytesOf(call) * (call.kind == Call::kReduceScatter ? size : 1);
}

size_t outputBytes(const Call& call, int rank, int size) {
  if (call.kind == Call::kSend || (call.kind == Call::kReduce && call.peer != rank)) return 0;
  return bytesOf(call) * (call.kind == Call::kAllGather ? size : 1);
}

// With one rank, NCCL before 2.29.7 rounds each block's share of a scaled sum down, and so can
// leave the last elements unwritten.
size_t elementsReduced(const Call& call, int size) {
  const bool scales = call.op == kPreMulSum || (call.op == kAvg && isFloatingPoint(call.type));
  if (size > 1 || !scales || knobs.version >= 22907 || call.count == 0) return call.count;
  const size_t blocks = std::min<size_t>(32, (bytesOf(call) + 16383) / 16384);
  const size_t pack = 16 / sizeOfType(call.type);
  return std::min(call.count, (call.count / blocks + pack - 1) / pack * pack * blocks);
}

}  // namespace

std::vector<Access> accessesOf(const std::vector<Call>& calls, int rank, int size) {
  std::vector<Access> accesses;
  for (const Call& call : calls) {
    accesses.push_back({call.input, inputBytes(call, rank, size), false});
    // The root of a broadcast in place writes nothing.
    if (call.kind != Call::kBroadcast || call.peer != rank || call.input != call.output) {
      accesses.push_back({call.output, outputBytes(call, rank, size), true});
    }
    if (call.factor.onDevice != nullptr) {
      accesses.push_back({call.factor.onDevice, sizeOfType(call.type), false});
    }
  }
  return accesses;
}

void runKernel(const std::vector<Call>& calls, Fabric& fabric, int rank, int size,
               const std::atomic<bool>& aborted) {
  changes.await([&] { return knobs.hold_kernels == 0 || aborted; });
  std::vector<std::unique_ptr<char[]>> buffers;
  const auto allocate = [&](size_t bytes) { return buffers.emplace_back(new char[bytes]).get(); };
  std::vector<Flow> flows;
  std::vector<std::vector<const char*>> parts(calls.size());
  for (size_t i = 0; i < calls.size(); ++i) {
    const Call& call = calls[i];
    const size_t bytes = bytesOf(call);
    char* input = const_cast<char*>(call.input);
    if (call.op == kPreMulSum) {
      const size_t all = inputBytes(call, rank, size);
      const char* const factor = call.factor.onDevice ?: call.factor.value.data();
      multiply(call.type, call.input, factor, input = allocate(all), all / sizeOfType(call.type));
    }
    auto& pipes = call.isTransfer() ? fabric.transfers : fabric.collectives;
    for (int peer = 0; peer < size; ++peer) {
      Signal* const signal = &fabric.members[peer].signal;
      char* const source = input + (call.kind == Call::kReduceScatter ? peer * bytes : 0);
      char* const target = call.output + (call.kind == Call::kAllGather ? peer * bytes : 0);
      const bool sends = call.kind != Call::kRecv && supplies(call, rank, rank, peer);
      const bool receives = call.kind != Call::kSend && supplies(call, rank, peer, rank);
      if (peer == rank && sends && receives) {
        if (call.reduces()) {
          parts[i].push_back(source);
        } else if (source != target) {
          std::memmove(target, source, bytes);
        }
        continue;
      }
      if (sends) flows.push_back({&pipes[rank][peer], signal, true, source, bytes});
      if (receives) {
        char* const into = call.reduces() ? allocate(bytes) : target;
        if (call.reduces()) parts[i].push_back(into);
        flows.push_back({&pipes[peer][rank], signal, false, into, bytes});
      }
    }
  }
  fabric.members[rank].signal.await([&] { return aborted || advance(flows, aborted); });
  changes.await([&] { return aborted ? knobs.die_slowly == 0 : knobs.feed_garbage == 0; });

  const bool spoilt = aborted;
  for (size_t i = 0; i < calls.size(); ++i) {
    const Call& call = calls[i];
    if (spoilt) {
      std::fill_n(call.output, outputBytes(call, rank, size), kGarbage);
    } else if (!parts[i].empty()) {
      reduce(call.type, call.op, parts[i], call.output, elementsReduced(call, size));
    }
  }
}

}  // namespace virtual_gpu
