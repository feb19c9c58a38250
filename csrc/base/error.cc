#include "base/error.h"

#include <sys/resource.h>

#include <array>
#include <cerrno>
#include <new>

#include "base/bytes.h"
#include "base/text.h"

namespace multiworld {
namespace {

std::string ulimit(char flag, int resource, rlim_t unit = 1) {
  rlimit limit{};
  getrlimit(resource, &limit);
  return concat("`ulimit -", flag, "` is ",
                limit.rlim_cur == RLIM_INFINITY ? "unlimited" : concat(limit.rlim_cur / unit));
}

// Names the limits that a user can raise to avoid `error`.
std::string describeLimits(int error) {
  switch (error) {
    case EMFILE: return ulimit('n', RLIMIT_NOFILE);
    case ENFILE: return "see `sysctl fs.file-max`";
    case EFBIG: return ulimit('f', RLIMIT_FSIZE, kKiB);
    case ENOMEM:
      return concat(ulimit('v', RLIMIT_AS, kKiB), " and ", ulimit('d', RLIMIT_DATA, kKiB),
                    "; see also `sysctl vm.max_map_count`");
    case EAGAIN:  // A thread, or its stack, could not be allocated.
      return concat(ulimit('u', RLIMIT_NPROC), " and ", ulimit('v', RLIMIT_AS, kKiB),
                    "; see also the cgroup's pids.max");
    default: return "";
  }
}

}  // namespace

std::string_view nameOf(Cause cause) {
  constexpr std::array<std::string_view, static_cast<size_t>(Cause::kCount)> kNames = {
      "exited", "silent", "left", "timeout", "aborted", "mismatch", "nccl"};
  return kNames.at(static_cast<size_t>(cause));
}

bool Failure::isLossOf(int rank) const {
  return (cause == Cause::kExited || cause == Cause::kSilent) && ranks == std::vector{rank};
}

BrokenWorld::BrokenWorld(std::string world, uint64_t epoch, Failure failure, const LabelOf& labelOf)
    : std::runtime_error(
          concat("world ", quote(world), " broke in epoch ", epoch,
                 // Programs written for Gloo look for this word.
                 failure.cause == Cause::kTimeout ? " because a timeout expired: " : ": ",
                 withLabels(failure.detail, labelOf))),
      world(std::move(world)),
      epoch(epoch),
      failure(std::move(failure)) {
  for (const int rank : this->failure.ranks) labels.push_back(labelOf(rank));
}

void throwCorrupt(int peer, std::string_view what) {
  throw Fault({Cause::kAborted, {peer}, concat("rank ", peer, " sent corrupt data: ", what)});
}

void throwMismatch(int rank, std::string call, int otherRank, std::string otherCall) {
  // Sort by rank, so that both ranks produce the same message.
  if (otherRank < rank) {
    std::swap(rank, otherRank);
    std::swap(call, otherCall);
  }
  throw Fault(
      {Cause::kMismatch, rank == otherRank ? std::vector{rank} : std::vector{rank, otherRank},
       concat("rank ", rank, " called ", call, " but rank ", otherRank, " called ", otherCall)});
}

std::system_error systemError(int error, std::string_view action) {
  const std::string limits = describeLimits(error);
  return {error, std::generic_category(),
          concat("cannot ", action, limits.empty() ? "" : concat(" (", limits, ")"))};
}

std::string explain(const std::exception& error) {
  if (dynamic_cast<const std::bad_alloc*>(&error) == nullptr) return error.what();
  return systemError(ENOMEM, "allocate memory").what();
}

void throwErrno(std::string_view action) {
  throw systemError(errno, action);
}

void assertionFailed(const char* condition, const char* file, int line) {
  throw std::logic_error(concat("a bug in multiworld: ", condition, " at ", file, ":", line));
}

}  // namespace multiworld
