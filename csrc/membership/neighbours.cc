#include "membership/neighbours.h"

#include <set>

namespace multiworld {

std::vector<int> neighboursOf(int rank, const std::vector<bool>& gone) {
  const int size = static_cast<int>(gone.size());
  std::set<int> found;
  for (int distance = 1; distance < size; distance *= 2) {
    for (const int direction : {1, -1}) {
      for (int step = distance; step < size; ++step) {
        const int other = (rank + size + direction * step) % size;
        if (gone[other]) continue;
        found.insert(other);
        break;
      }
    }
  }
  return {found.begin(), found.end()};
}

}  // namespace multiworld
