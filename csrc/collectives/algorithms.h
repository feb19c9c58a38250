#pragma once

// The schedules of the collectives. Each gives three guarantees:
//
//   - A rank finishes only after it has heard from every other rank, directly or indirectly. Every
//     message carries its call's signature, so the rank then knows that all made the same call.
//   - Ranks that made different calls detect the mismatch and do not deadlock. To that end, every
//     schedule starts either with a step between all pairs of ranks, or with the pattern of
//     barrier(). Any mix of the two delivers some message to a rank that disagrees.
//   - All ranks get bitwise identical results, and scratch memory does not grow with the data.
//
// Lists of blocks are indexed by rank, and must outlive the schedule.

#include <span>
#include <vector>

#include "collectives/call.h"
#include "collectives/schedule.h"

namespace multiworld::collectives {

class Topology;

// The ranks that run a collective, as one of them sees it.
struct Team {
  int rank = 0;
  int size = 0;
  bool oneHost = false;  // All ranks share memory, so extra steps are cheap.

  // Null if the topology is flat. Otherwise it must be valid whenever a schedule resumes.
  const Topology* topology = nullptr;

  // The rank `distance` after this one, wrapping around. Schedules visit peers in this order, so
  // that the ranks do not all start with the same peer.
  int after(int distance) const { return (rank + distance + size) % size; }
};

struct Reducer {
  Kernels kernels;
  int divisor = 1;  // Divides the final result, for an average.
  Reduction reduction{};

  // Throws TypeError if the reduction is not defined for the dtype.
  static Reducer of(DType dtype, Reduction reduction, int ranks);

  bool widens() const { return kernels.partialSize > kernels.size; }
};

using Blocks = std::span<const Bytes>;

// Up to this size latency dominates, so schedules minimize steps. Above it they minimize bytes.
inline constexpr size_t kSmallCollectiveBytes = 32 * kKiB;

// The one-shot all_reduce needs a link between every two ranks, so it is kept to small teams.
inline constexpr int kMaxOneShotRanks = 8;

// The most scratch memory that a schedule holds, not counting schedules nested in it.
inline constexpr size_t kScratchBytes = 4 * kMiB;

// The complete schedule of a call. Throws TypeError as Reducer::of() does.
Schedule scheduleFor(const Call& call, Team team);

// These schedules start with a pattern that detects a mismatch. If the team has a topology, only
// barrier() and allToAll() do, and two_level.h has the others.
Schedule barrier(Team team);
Schedule recursiveDoubling(Team team, Bytes data, Reducer reducer);
Schedule oneShot(Team team, Bytes data, Reducer reducer);  // For 2 to kMaxOneShotRanks ranks.
Schedule allReduce(Team team, Bytes data, Reducer reducer);
Schedule allGather(Team team, ConstBytes input, Blocks outputs, bool zeroCopy = true);
Schedule reduceScatter(Team team, Blocks inputs, Bytes output, Reducer reducer);
Schedule allToAll(Team team, Blocks inputs, Blocks outputs);

// These do not, and must be wrapped in withMismatchCheck().
Schedule broadcast(Team team, Bytes data, int root);
Schedule reduce(Team team, Bytes data, Reducer reducer, int root);
Schedule gather(Team team, ConstBytes input, Blocks outputs, int root);
Schedule scatter(Team team, Blocks inputs, Bytes output, int root);

// Makes `schedule` start with a pattern that detects a mismatch. It must have at least one step.
Schedule withMismatchCheck(Team team, Schedule schedule);

// The least multiple of a cache line of which `parts` cover `bytes`.
size_t shareOf(size_t bytes, size_t parts);

// Cuts `data` into `parts` nearly equal blocks, at multiples of a cache line.
std::vector<Bytes> split(Bytes data, int parts);

// Up to `limit` bytes of `data`, from `offset` on. Empty if `offset` is past the end.
Bytes slice(Bytes data, size_t offset, size_t limit);

// The receives that reduce `own` with a block from every other rank, into `output`. Partial results
// go to `partial`, which may be `output` unless the reducer widens.
std::vector<Receive> reduceFromAll(Team team, ConstBytes own, std::byte* partial, std::byte* output,
                                   const Reducer& reducer);

}  // namespace multiworld::collectives
