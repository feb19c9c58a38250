#pragma once

#include <c10/util/Exception.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace mw {

// What a Work throws once its world has broken. Code that knows only torch sees a DistBackendError,
// and Python sees a multiworld.BrokenWorldError. Its layout is shared with compiled extensions.
struct __attribute__((visibility("default"))) BrokenWorldError : c10::DistBackendError {
  BrokenWorldError(const std::string& message, std::string worldName, uint64_t epochNumber,
                   std::vector<int> blamedRanks, std::string causeName)
      : c10::DistBackendError(message, {}),
        world(std::move(worldName)),
        epoch(epochNumber),
        ranks(std::move(blamedRanks)),
        cause(std::move(causeName)) {}

  std::string world;
  uint64_t epoch;
  std::vector<int> ranks;  // Who is to blame: the first cause, not those who failed after it.
  std::string cause;  // "exited", "silent", "left", "timeout", "aborted", "mismatch" or "nccl".
};

}  // namespace mw
