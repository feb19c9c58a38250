#include "cuda/races.h"

#include "cuda/knobs.h"

namespace virtual_gpu {

RaceDetector& races() {
  static RaceDetector& detector = *new RaceDetector(false);
  return detector;
}

RaceDetector::Ranges::iterator RaceDetector::splitAt(uintptr_t address) {
  const auto next = ranges_.upper_bound(address);
  const auto holder = std::prev(next);
  return holder->first == address ? holder : ranges_.emplace_hint(next, address, holder->second);
}

bool RaceDetector::precedes(const Use& use, const Stream& stream) const {
  if (use.stream == nullptr || use.stream == &stream) return true;
  if (inCapture_) return use.position <= positionIn(stream.captured, use.stream);
  return use.position <= std::max(use.stream->observed, positionIn(stream.clock, use.stream));
}

void RaceDetector::check(const History& history, const Use& use, bool writes) const {
  const auto describe = [](const Use& one) { return one.name + (" on " + nameOf(*one.stream)); };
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

void RaceDetector::add(const Stream& stream, const Work& work) {
  const uint64_t position = inCapture_ ? positionIn(stream.captured, &stream) : stream.launched;
  const Use use{&stream, position, work.name};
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
      ranges_.erase(std::next(first), end);
      first->second.write = use;
      first->second.reads.clear();
    }
  }
}

void RaceDetector::forget(const void* data, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(data);
  const auto first = splitAt(address);
  const auto end = splitAt(address + bytes);
  ranges_.erase(std::next(first), end);
  first->second = {};
}

}  // namespace virtual_gpu
