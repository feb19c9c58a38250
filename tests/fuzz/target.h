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

// Constructing a Target registers it under `name`.
struct Target {
  Target(const char* name, std::function<Inputs()> seeds, void (*run)(std::string_view));

  std::function<Inputs()> seeds;  // Returns valid inputs, made by the real encoders.
  void (*run)(std::string_view input);
};

// The pieces of an input are delimited by a separator, which survives mutation better than a length
// prefix would.
std::string joined(const Inputs& pieces);
std::vector<std::string_view> piecesOf(std::string_view input);

// Two connected Unix sockets.
std::pair<Fd, Fd> socketPair();

// Writes as much as the peer accepts, and then shuts down the sending side.
void sendAndFinish(const Fd& socket, std::string_view bytes);

// Discards input until the peer closes the connection.
void awaitClose(const Fd& socket);

// A view whose members have the ids 1 to `size`, and no addresses.
View viewOfSize(int size, Arbiter arbiter = Arbiter::kMajority);

}  // namespace multiworld::fuzz
