#pragma once

// The schedules. Each keeps three promises:
//
//   - A rank finishes only after it has heard from every other, directly or through others. Every
//     message carries its call's signature, so it then knows that all made the same call.
//   - Ranks that made different calls find out, and do not wait for each other for ever. For that a
//     schedule opens in one of two ways: with a step between all pairs of ranks, or with the
//     pattern of doubling(). Any mix of the two brings some message to a rank that disagrees.
//   - All ranks get the same bits, and scratch memory does not grow with the data.
//
// Lists of blocks are by rank, and must outlive the schedule.

#include <span>
#include <vector>

#include "collectives/call.h"
#include "collectives/schedule.h"

namespace multiworld::collectives {

struct Team {
  int rank = 0;
  int size = 0;
  bool oneHost = false;  // All share memory, so a step costs next to nothing.

  // The rank `distance` places on, round the ring. Peers are served in this order so that no rank
  // is everyone's first.
  int after(int distance) const { return (rank + distance + size) % size; }
};

struct Reducer {
  Kernels kernels;
  int divisor = 1;  // For the final result.
  Reduction reduction{};

  // Throws TypeError where the reduction has no meaning.
  static Reducer of(DType dtype, Reduction reduction, int ranks);

  bool widens() const { return kernels.partialSize > kernels.size; }
};

using Blocks = std::span<const Bytes>;

// Up to this many bytes, time goes to latency and the fewest steps win; above, the fewest bytes.
inline constexpr size_t kSmallCollective = 32 * kKiB;

// The most scratch memory that one schedule holds at one level.
inline constexpr size_t kScratchBytes = 4 * kMiB;

// The whole of a call, opening included. Throws TypeError.
Schedule scheduleFor(const Call& call, Team team);

// These open as they must.
Schedule barrier(Team team);
Schedule doubling(Team team, Bytes data, Reducer reducer);
Schedule allReduce(Team team, Bytes data, Reducer reducer);
Schedule allGather(Team team, ConstBytes input, Blocks outputs, bool zeroCopy = true);
Schedule reduceScatter(Team team, Blocks inputs, Bytes output, Reducer reducer);
Schedule allToAll(Team team, Blocks inputs, Blocks outputs);

// These need opened().
Schedule broadcast(Team team, Bytes data, int root);
Schedule reduce(Team team, Bytes data, Reducer reducer, int root);
Schedule gather(Team team, ConstBytes input, Blocks outputs, int root);
Schedule scatter(Team team, Blocks inputs, Bytes output, int root);

// Gives `schedule`, which has at least one step, a proper opening.
Schedule opened(Team team, Schedule schedule);

// Cuts `data` into `parts` nearly equal blocks, at multiples of a cache line.
std::vector<Bytes> split(Bytes data, int parts);

// The part of `data` that starts at `offset` and is `most` long at most; it may be empty.
Bytes slice(Bytes data, size_t offset, size_t most);

// Receives that fold a block from every other rank into `own`, leaving the result in `output`.
// Partial results lie in `partial`, which may be `output` unless the reducer widens.
std::vector<Receive> foldFromAll(Team team, ConstBytes own, std::byte* partial, std::byte* output,
                                 const Reducer& reducer);

}  // namespace multiworld::collectives
