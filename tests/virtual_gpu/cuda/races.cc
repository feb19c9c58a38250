#include "cuda/races.h"

#include <map>

#include "cuda/knobs.h"

namespace virtual_gpu {
namespace {

struct Use {
  const Stream* stream = nullptr;
  uint64_t position = 0;
  const char* name = nullptr;
};

// The last write to a range of bytes, and each stream's last read since.
struct History {
  Use write;
  std::vector<Use> reads;
};

// Each range ends where the next begins.
auto& ranges = *new std::map<uintptr_t, History>{{0, {}}};

auto splitAt(uintptr_t address) {
  const auto next = ranges.upper_bound(address);
  const auto holder = std::prev(next);
  return holder->first == address ? holder : ranges.emplace_hint(next, address, holder->second);
}

bool precedes(const Use& use, const Stream& stream) {
  return use.stream == nullptr || use.stream == &stream || use.position <= use.stream->observed ||
         use.position <= positionIn(stream.clock, use.stream);
}

std::string describe(const Use& use) {
  return use.name + (" on " + nameOf(*use.stream));
}

void check(const History& history, const Use& use, bool writes) {
  if (!precedes(history.write, *use.stream)) {
    complain((writes ? "write before its stream has waited: " + describe(use) + " overwrites"
                     : "read before its stream has waited: " + describe(use) + " reads") +
             " what " + describe(history.write) + " writes");
  }
  if (!writes) return;
  for (const Use& read : history.reads) {
    if (precedes(read, *use.stream)) continue;
    complain("memory reused while another stream still reads it: " + describe(use) +
             " overwrites what " + describe(read) + " reads");
  }
}

}  // namespace

void checkForRaces(Stream& stream, const Work& work) {
  const Use use{&stream, stream.launched, work.name};
  for (const Access& access : work.accesses) {
    if (access.bytes == 0) continue;
    const auto address = reinterpret_cast<uintptr_t>(access.data);
    const auto first = splitAt(address);
    const auto end = splitAt(address + access.bytes);
    for (auto range = first; range != end; ++range) {
      History& history = range->second;
      check(history, use, access.writes);
      if (access.writes) continue;
      std::erase_if(history.reads, [&](const Use& read) { return precedes(read, stream); });
      history.reads.push_back(use);
    }
    if (access.writes) {
      ranges.erase(std::next(first), end);
      first->second.write = use;
      first->second.reads.clear();
    }
  }
}

void forgetAccesses(const void* data, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  const auto first = splitAt(address);
  ranges.erase(std::next(first), splitAt(address + bytes));
  first->second = {};
}

}  // namespace virtual_gpu
