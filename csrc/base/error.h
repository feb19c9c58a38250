#pragma once

// There are three kinds of error:
// - A bad argument throws std::invalid_argument or TypeError at the call, and breaks nothing.
// - A Failure breaks a world. It is a value, and is sent to every member.
// - A broken invariant is a bug in this library, and trips MULTIWORLD_ASSERT.

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "base/labels.h"

namespace multiworld {

// The values are part of the wire protocol.
enum class Cause : uint8_t {
  kExited,
  kSilent,
  kLeft,
  kTimeout,
  kAborted,
  kMismatch,
  kNccl,
  kCount
};

std::string_view nameOf(Cause cause);

struct Failure {
  Cause cause{};
  std::vector<int> ranks;  // The culprits: the root cause, not the ranks that failed as a result.
  std::string detail;      // A clause that names the culprits, such as "rank 2 exited".

  // Whether this failure reports that `rank` has died or frozen.
  bool isLossOf(int rank) const;

  bool operator==(const Failure&) const = default;
};

// The error that callers see: a Failure, with the world and epoch that it ended.
class BrokenWorld : public std::runtime_error {
 public:
  BrokenWorld(std::string world, uint64_t epoch, Failure failure, const LabelOf& labelOf);

  std::string world;
  uint64_t epoch;
  Failure failure;
  std::vector<std::string> labels;  // Of `failure.ranks`.
};

// Carries a Failure from the code that found it to the engine, which revokes the epoch.
struct Fault : std::runtime_error {
  explicit Fault(Failure found) : std::runtime_error(found.detail), failure(std::move(found)) {}

  Failure failure;
};

// Throws the Fault for a peer whose data does not follow the protocol.
[[noreturn]] void throwCorrupt(int peer, std::string_view what);

// Throws the Fault for two ranks whose calls do not match.
[[noreturn]] void throwMismatch(int rank, std::string call, int otherRank, std::string otherCall);

// The world did not form.
struct JoinError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The next view could not be chosen.
struct RegroupError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The next view was chosen without this member.
struct EvictedError : RegroupError {
  using RegroupError::RegroupError;
};

// An argument of the wrong type, such as a dtype that cannot be reduced as asked.
struct TypeError : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// Bytes from a peer or a store that do not follow the protocol.
struct ProtocolError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Builds the error "cannot <action>". If a resource is exhausted, the message names its limit.
std::system_error systemError(int error, std::string_view action);

// Returns error.what(), or for std::bad_alloc a message that names the memory limits.
std::string explain(const std::exception& error);

[[noreturn]] void throwErrno(std::string_view action);

// Throws std::logic_error instead of aborting, because even a bug must not end the user's process.
[[noreturn]] void assertionFailed(const char* condition, const char* file, int line);

#define MULTIWORLD_ASSERT(condition) \
  ((condition) ? void() : ::multiworld::assertionFailed(#condition, __FILE__, __LINE__))

}  // namespace multiworld
