// mpiexec -n 2 multiworld_bench [operations] [kernels] [lifecycle] [alone] [BYTES...]
//
// MPI starts the ranks, and is the rival. `alone` leaves MPI out of the race.

#include <mpi.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <filesystem>
#include <map>

#include "bench.h"

int main(int count, char** words) try {
  using namespace multiworld::bench;
  const std::map<std::string, void (*)(const Settings&)> suites = {
      {"operations", measureOperations},
      {"kernels", measureKernels},
      {"lifecycle", measureLifecycle}};

  Settings settings;
  std::vector<std::string> chosen;
  for (const std::string word : std::span(words, count).subspan(1)) {
    if (suites.contains(word)) {
      chosen.push_back(word);
    } else if (word == "alone") {
      settings.withMpi = false;
    } else if (word.find_first_not_of("0123456789") == std::string::npos) {
      settings.sizes.push_back(parseCount(word));
    } else {
      throw std::invalid_argument(word + " is not operations, kernels, lifecycle, alone or a size");
    }
  }
  if (chosen.empty()) chosen = {"operations", "kernels", "lifecycle"};
  if (settings.sizes.empty()) settings.sizes = {4, 1 << 10, 1 << 16, 1 << 20, 1 << 24, 1 << 26};

  MPI_Init(&count, &words);
  MPI_Comm_rank(MPI_COMM_WORLD, &settings.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &settings.size);
  char folder[PATH_MAX] = {};
  if (settings.rank == 0) makeFolder().copy(folder, sizeof folder - 1);
  MPI_Bcast(folder, sizeof folder, MPI_CHAR, 0, MPI_COMM_WORLD);
  settings.folder = folder;

  for (const std::string& suite : chosen) suites.at(suite)(settings);

  MPI_Barrier(MPI_COMM_WORLD);
  if (settings.rank == 0) std::filesystem::remove_all(settings.folder);
  MPI_Finalize();
} catch (const std::exception& error) {
  std::fprintf(stderr, "multiworld_bench: %s\n", error.what());
  return 1;
}
