#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"
#include "base/dtype.h"

namespace multiworld::collectives {

// The numbers are part of the wire protocol.
enum class Kind : uint8_t {
  kBarrier,
  kBroadcast,
  kAllReduce,
  kReduce,
  kAllGather,
  kGather,
  kScatter,
  kReduceScatter,
  kAllToAll,
  kCount,
};

std::string_view nameOf(Kind kind);

// One rank's call of a collective.
//
//   kind                          own      sent, by rank   received, by rank
//   broadcast, all_reduce, reduce in place
//   all_gather, gather            input                    outputs (gather: on the root)
//   reduce_scatter, scatter       output   inputs (scatter: on the root)
//   all_to_all                             inputs          outputs
//
// Buffers must not overlap, except that `own` may be this rank's block of either list. Blocks may
// differ in size, except for gather and scatter.
struct Call {
  Kind kind{};
  DType dtype = DType::kOpaque;
  Reduction reduction = Reduction::kNone;
  int root = -1;
  Bytes own{};
  std::vector<Bytes> sent{};
  std::vector<Bytes> received{};

  // The user's dtype, if the buffers hold a wider copy.
  std::optional<DType> original{};
};

// The arguments that must be equal on all ranks. Every message of the collective carries them.
struct Signature {
  Kind kind{};
  DType dtype{};
  Reduction reduction{};
  uint8_t unused = 0;
  int32_t root = -1;
  uint64_t count = 0;   // The number of elements, in the blocks whose sizes every rank knows.
  uint64_t splits = 0;  // A hash of the blocks' sizes, if they differ.

  static Signature of(const Call& call);

  // Such as "all_reduce(float32[1024], SUM)".
  std::string describe() const;

  bool operator==(const Signature&) const = default;
};

}  // namespace multiworld::collectives
