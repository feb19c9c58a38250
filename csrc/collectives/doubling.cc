// Recursive doubling: in round k, each rank exchanges its partial result with the rank that differs
// in bit k, and both compute the same reduction. Each rank beyond the largest power of two first
// sends its data to a partner below that limit, and gets the result from that partner at the end.

#include <bit>

#include "collectives/algorithms.h"

namespace multiworld::collectives {

Schedule recursiveDoubling(Team team, Bytes data, Reducer reducer) {
  const int powerOfTwo = static_cast<int>(std::bit_floor(static_cast<unsigned>(team.size)));
  const uint8_t size = reducer.kernels.size;
  Send send{0, data};
  Receive receive{0, data.data(), data.size()};

  if (team.rank >= powerOfTwo) {
    send.peer = receive.peer = team.rank - powerOfTwo;
    co_yield {.sends = {&send, 1}};
    co_yield {.receives = {&receive, 1}};
    co_return;
  }

  receive.reduce = {reducer.kernels.combine[0][0], data.data(), size, size, size};
  const int extra = team.rank + powerOfTwo;
  if (extra < team.size) {
    receive.peer = extra;
    co_yield {.receives = {&receive, 1}};
  }
  for (int bit = 1; bit < powerOfTwo; bit *= 2) {
    send.peer = receive.peer = team.rank ^ bit;
    receive.reduce.incomingFirst = receive.peer < team.rank;
    receive.reduce.divisor = 2 * bit == powerOfTwo ? reducer.divisor : 1;
    co_yield {{&send, 1}, {&receive, 1}};
  }
  if (extra < team.size) {
    send.peer = extra;
    co_yield {.sends = {&send, 1}};
  }
}

}  // namespace multiworld::collectives
