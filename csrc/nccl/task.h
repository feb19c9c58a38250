#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "base/operation.h"
#include "collectives/algorithms.h"
#include "nccl/streams.h"

namespace multiworld::nccl {

struct Collective {
  collectives::Call call;

  // For all_gather and reduce_scatter: the blocks are equal and lie end to end. It follows from the
  // function called, not from the addresses, because every rank must pick the same NCCL call.
  bool flat = false;
};

struct Transfer {
  bool outgoing = false;
  int peer = 0;
  int tag = 0;
  DType dtype = DType::kOpaque;
  Bytes buffer;
};

using Entry = std::variant<Collective, Transfer>;

// Operations on device memory that go to NCCL as one group.
//
// done() is the verdict. Success means that every rank involved made a matching call, and saw its
// kernel end before it heard of any failure. Unlike the host's operations, one that has failed may
// touch its buffers until `released`.
struct Task : Operation {
  explicit Task(std::vector<Entry> made) : entries(std::move(made)) {}

  // The first entry, such as "all_reduce(float32[8], SUM)".
  std::string describe() const;

  const std::vector<Entry> entries;
  uint64_t position = 0;  // In the engine's stream.
  uint64_t collectiveCount = 0;
  uint64_t number = 0;  // The session's, for the last collective among the entries; else 0.

  Streams::Event ready;  // The inputs are there.
  Streams::Event end;    // Behind the kernel. Published by `launched`.

  Operation launched;  // NCCL has put the kernel on the stream, or never will. Before the verdict.
  Operation released;  // Nothing can touch the buffers any more.

  std::atomic<bool> ran = false;        // The kernel ended here while the epoch was whole.
  std::atomic<bool> committed = false;  // A stream or a peer counts on it, so leaving waits longer.
};

using TaskPtr = std::shared_ptr<Task>;

// What a gather, scatter or all_to_all is made of. Empty for the collectives that NCCL has itself.
std::vector<Transfer> transfersOf(const collectives::Call& call);

// Whether NCCL can reduce `dtype` so, as it is.
bool canReduce(DType dtype, Reduction reduction);

// Throws std::invalid_argument for what NCCL would refuse: a refusal ruins a communicator.
void validate(const std::vector<Entry>& entries, int rank);

// Makes the NCCL calls for `entries`, as one group, and returns the first error or the group's
// result.
Result issue(const std::vector<Entry>& entries, collectives::Team team, CommHandle comm,
             StreamHandle stream);

std::string describeTransfer(bool outgoing, int peer, int tag, DType dtype, size_t bytes);

}  // namespace multiworld::nccl
