// Recursive doubling: in round k, each rank trades its partial result with the rank that differs in
// bit k, and both compute the same combination. Ranks beyond the largest power of two first hand
// their data to a partner below it, and get the result from that partner at the end.

#include <bit>

#include "collectives/algorithms.h"

namespace multiworld::collectives {

Schedule doubling(Team team, Bytes data, Reducer reducer) {
  const int core = static_cast<int>(std::bit_floor(static_cast<unsigned>(team.size)));
  const uint8_t size = reducer.kernels.size;
  Send send{0, data};
  Receive receive{0, data.data(), data.size()};

  if (team.rank >= core) {
    send.peer = receive.peer = team.rank - core;
    co_yield {.sends = {&send, 1}};
    co_yield {.receives = {&receive, 1}};
    co_return;
  }

  receive.fold = {reducer.kernels.combine[0][0], data.data(), size, size, size};
  const int extra = team.rank + core;
  if (extra < team.size) {
    receive.peer = extra;
    co_yield {.receives = {&receive, 1}};
  }
  for (int bit = 1; bit < core; bit *= 2) {
    send.peer = receive.peer = team.rank ^ bit;
    receive.fold.incomingFirst = receive.peer < team.rank;
    receive.fold.divisor = 2 * bit == core ? reducer.divisor : 1;
    co_yield {{&send, 1}, {&receive, 1}};
  }
  if (extra < team.size) {
    send.peer = extra;
    co_yield {.sends = {&send, 1}};
  }
}

}  // namespace multiworld::collectives
