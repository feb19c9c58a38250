#include "base/error.h"

#include <sys/resource.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "base/text.h"

namespace multiworld {

std::string_view nameOf(Cause cause) {
  constexpr std::array<std::string_view, static_cast<size_t>(Cause::kCount)> kNames = {
      "exited", "silent", "left", "timeout", "aborted", "mismatch", "nccl"};
  return kNames.at(static_cast<size_t>(cause));
}

bool Failure::isLossOf(int rank) const {
  return (cause == Cause::kExited || cause == Cause::kSilent) && ranks == std::vector{rank};
}

BrokenWorld::BrokenWorld(std::string world, uint64_t epoch, Failure failure)
    : std::runtime_error(
          concat("world ", quote(world), " broke in epoch ", epoch,
                 // Programs written for Gloo look for this word.
                 failure.cause == Cause::kTimeout ? " because a timeout expired: " : ": ",
                 failure.detail)),
      world(std::move(world)),
      epoch(epoch),
      failure(std::move(failure)) {}

void throwCorrupt(int peer, std::string_view what) {
  throw Fault({Cause::kAborted, {peer}, concat("rank ", peer, " sent corrupt data: ", what)});
}

void throwMismatch(int rank, std::string call, int otherRank, std::string otherCall) {
  // In rank order, so that both ends describe it in the same words.
  if (otherRank < rank) {
    std::swap(rank, otherRank);
    std::swap(call, otherCall);
  }
  throw Fault(
      {Cause::kMismatch, rank == otherRank ? std::vector{rank} : std::vector{rank, otherRank},
       concat("rank ", rank, " called ", call, " but rank ", otherRank, " called ", otherCall)});
}

void throwErrno(std::string_view action) {
  const int error = errno;
  std::string what = concat("cannot ", action);
  if (rlimit limit{}; error == EMFILE && getrlimit(RLIMIT_NOFILE, &limit) == 0) {
    what += concat(" (`ulimit -n` is ", limit.rlim_cur, ")");
  }
  throw std::system_error(error, std::generic_category(), what);
}

void assertionFailed(const char* condition, const char* file, int line) {
  throw std::logic_error(concat("a bug in multiworld: ", condition, " at ", file, ":", line));
}

}  // namespace multiworld
