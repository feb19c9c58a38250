#pragma once

// Microbenchmarks of the torch-free core.

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "world/world.h"

namespace multiworld::bench {

struct Settings {
  int rank = 0;
  int size = 0;
  std::string folder;  // For the store.
  std::vector<size_t> sizes;
  bool withMpi = true;  // It spins, so it all but stops where ranks outnumber cores.
};

// Throws std::invalid_argument unless `word` is a positive number.
size_t parseCount(const std::string& word);

// A new temporary one, for Settings::folder.
std::string makeFolder();

std::shared_ptr<World> makeWorld(const Settings& settings, const std::string& name);

// Throws the operation's error.
void await(const Epoch& epoch, const OperationPtr& operation);

// The largest of the ranks' values.
double largest(const Epoch& epoch, double value);

// Each one's median seconds per call, on the slowest rank. They take turns, so that a noisy moment
// hits them alike.
std::vector<double> race(const Epoch& epoch, const std::vector<std::function<void()>>& contestants);

void measureOperations(const Settings& settings);
void measureKernels(const Settings& settings);
void measureLifecycle(const Settings& settings);

}  // namespace multiworld::bench
