#pragma once

// A fuzz target gives arbitrary bytes to code that reads what peers or stores send. It fails on a
// sanitizer's report, an exception that escapes or is logged, a hang, a large allocation, or a
// MULTIWORLD_ASSERT of its own.
//
// Targets talk only to sockets that they have opened. An address in the input is never dialed or
// resolved.

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "io/fd.h"
#include "membership/view.h"

namespace multiworld::fuzz {

using Inputs = std::vector<std::string>;

// Registers itself.
struct Target {
  Target(const char* name, std::function<Inputs()> seeds, void (*run)(std::string_view));

  std::function<Inputs()> seeds;  // Valid inputs, from the real writers.
  void (*run)(std::string_view input);
};

// An input of several pieces has a mark between them, which survives mutations that would spoil a
// length.
std::string joined(const Inputs& pieces);
std::vector<std::string_view> piecesOf(std::string_view input);

// Two connected Unix sockets.
std::pair<Fd, Fd> socketPair();

// Writes as much as the other end takes, and then the end of the stream.
void sendAndFinish(const Fd& socket, std::string_view bytes);

// Reads until the other end hangs up.
void awaitHangUp(const Fd& socket);

// Members 1 to `size`, who have no address.
View viewOfSize(int size, Arbiter arbiter = Arbiter::kMajority);

}  // namespace multiworld::fuzz
