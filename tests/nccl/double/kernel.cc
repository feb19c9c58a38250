#include "kernel.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <set>
#include <string>

#include "device.h"

namespace imitation {
namespace {

constexpr char kGarbage = 0x5a;

struct Half {
  Half(double value) {
    int exponent = 0;
    std::frexp(std::fabs(value), &exponent);
    exponent = value == 0 ? -13 : std::max(exponent, -13);
    const int steps = std::lrint(std::ldexp(std::fabs(value), 11 - exponent));
    bits = (value < 0 ? 0x8000 : 0) | (((exponent + 13) << 10) + steps);
  }
  operator double() const {
    const int exponent = bits >> 10 & 31;
    const int steps = (bits & 1023) + (exponent > 0 ? 1024 : 0);
    return std::ldexp(bits & 0x8000 ? -steps : steps, std::max(exponent, 1) - 25);
  }
  uint16_t bits;
};

struct Brain {
  Brain(double value) : bits((std::bit_cast<uint32_t>(static_cast<float>(value)) + 0x8000) >> 16) {}
  operator double() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
  uint16_t bits;
};

template <typename T, typename Wide = T>
void reduceAs(const Call& call, const std::vector<std::string>& parts) {
  for (size_t i = 0; i < call.count; ++i) {
    Wide total = reinterpret_cast<const T*>(parts[0].data())[i];
    for (size_t rank = 1; rank < parts.size(); ++rank) {
      const Wide next = reinterpret_cast<const T*>(parts[rank].data())[i];
      total = call.op == 1   ? total * next
              : call.op == 2 ? std::max(total, next)
              : call.op == 3 ? std::min(total, next)
                             : total + next;
    }
    reinterpret_cast<T*>(call.output)[i] = call.op == 4 ? total / Wide(parts.size()) : total;
  }
}

void reduce(const Call& call, const std::vector<std::string>& parts) {
  switch (call.type) {
    case 0: return reduceAs<int8_t>(call, parts);
    case 1: return reduceAs<uint8_t>(call, parts);
    case 2: return reduceAs<int32_t>(call, parts);
    case 3: return reduceAs<uint32_t>(call, parts);
    case 4: return reduceAs<int64_t>(call, parts);
    case 5: return reduceAs<uint64_t>(call, parts);
    case 6: return reduceAs<Half, double>(call, parts);
    case 7: return reduceAs<float>(call, parts);
    case 8: return reduceAs<double>(call, parts);
    default: return reduceAs<Brain, double>(call, parts);
  }
}

struct Flow {
  bool advance() {
    const uint64_t written = pipe->written;
    const uint64_t read = pipe->read;
    constexpr size_t kRoom = sizeof pipe->bytes;
    const size_t at = (outgoing ? written : read) % kRoom;
    const size_t available = outgoing ? kRoom - (written - read) : written - read;
    const size_t count = std::min({left, available, kRoom - at});
    if (outgoing && knob("feed_garbage") != 0) {
      std::memset(pipe->bytes + at, kGarbage, count);
    } else {
      outgoing ? std::memcpy(pipe->bytes + at, data, count)
               : std::memcpy(data, pipe->bytes + at, count);
    }
    (outgoing ? pipe->written : pipe->read) += count;
    data += count;
    left -= count;
    return count > 0;
  }

  Fabric::Pipe* pipe;
  bool outgoing;
  char* data;
  size_t left;
};

// Flows share a pipe in the order of their calls.
void drain(std::vector<Flow>& flows, const std::atomic<bool>& aborted) {
  while (!aborted) {
    std::set<std::pair<void*, bool>> busy;
    bool moved = false;
    for (Flow& flow : flows) {
      if (flow.left > 0 && busy.emplace(flow.pipe, flow.outgoing).second) moved |= flow.advance();
    }
    if (busy.empty() && knob("feed_garbage") == 0) return;
    if (!moved) nap();
  }
}

bool isRooted(const Call& call) {
  return call.kind == Call::kBroadcast || call.kind == Call::kReduce;
}

bool supplies(const Call& call, int from, int to) {
  return !isRooted(call) || call.peer == (call.kind == Call::kBroadcast ? from : to);
}

}  // namespace

size_t sizeOfType(int type) {
  constexpr size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return type >= 0 && type < 10 ? kSizes[type] : 0;
}

void runKernel(const std::vector<Call>& calls, Fabric& fabric, int rank, int size,
               const std::atomic<bool>& aborted) {
  while (knob("hold_kernels") != 0 && !aborted) nap();
  std::vector<Flow> flows;
  std::vector<std::vector<std::string>> parts(calls.size(), std::vector<std::string>(size));
  for (size_t i = 0; i < calls.size(); ++i) {
    const Call& call = calls[i];
    const size_t bytes = call.count * sizeOfType(call.type);
    char* const input = const_cast<char*>(call.input);
    if (call.kind == Call::kSend) {
      flows.push_back({&fabric.transfers[rank][call.peer], true, input, bytes});
      continue;
    }
    for (int peer = 0; peer < size; ++peer) {
      if (call.kind == Call::kRecv ? peer == call.peer : supplies(call, peer, rank)) {
        parts[i][peer].resize(bytes);
        auto& pipes = call.kind == Call::kRecv ? fabric.transfers : fabric.collectives;
        flows.push_back({&pipes[peer][rank], false, parts[i][peer].data(), bytes});
      }
      if (call.kind != Call::kRecv && supplies(call, rank, peer)) {
        const size_t offset = call.kind == Call::kReduceScatter ? peer * bytes : 0;
        flows.push_back({&fabric.collectives[rank][peer], true, input + offset, bytes});
      }
    }
  }
  drain(flows, aborted);
  while (aborted && knob("die_slowly") != 0) nap();

  for (size_t i = 0; i < calls.size(); ++i) {
    const Call& call = calls[i];
    if (call.kind == Call::kSend || (call.kind == Call::kReduce && call.peer != rank)) continue;
    const size_t bytes = call.count * sizeOfType(call.type);
    if (aborted) {
      std::memset(call.output, kGarbage, call.kind == Call::kAllGather ? bytes * size : bytes);
    } else if (call.kind == Call::kRecv || call.kind == Call::kBroadcast) {
      parts[i][call.peer].copy(call.output, bytes);
    } else if (call.kind == Call::kAllGather) {
      for (int peer = 0; peer < size; ++peer)
        parts[i][peer].copy(call.output + peer * bytes, bytes);
    } else {
      reduce(call, parts[i]);
    }
  }
}

}  // namespace imitation
