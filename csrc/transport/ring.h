#pragma once

// A ring of bytes with one writer and one reader, who may be in different processes. It holds no
// lock, so either may die at any instruction, and each side keeps its own position privately, so
// nothing the other writes can send it out of bounds.

#include <algorithm>
#include <atomic>
#include <cstdint>

#include "base/bytes.h"
#include "base/error.h"

namespace multiworld::transport {

// What one side of a ring tells the other. Zeroed memory is a valid start. The two fields have
// their own pairs of cache lines, since processors fetch lines in pairs.
struct RingCursor {
  alignas(128) std::atomic<uint64_t> position;
  alignas(128) std::atomic<uint32_t> asleep;
};

struct RingHeader {
  RingCursor writer;
  RingCursor reader;
};

// One side of a ring. For the writer the usable bytes are the free ones, and for the reader the
// filled ones; otherwise the two are alike.
class RingSide {
 public:
  // The size of `data` is a power of two. `peer` is blamed for an impossible position.
  static RingSide writer(RingHeader& header, Bytes data, int peer) {
    return {header.writer, header.reader, data, data.size(), peer};
  }
  static RingSide reader(RingHeader& header, Bytes data, int peer) {
    return {header.reader, header.writer, data, 0, peer};
  }

  // How many bytes are usable. Touches the other side's cache line only if fewer than `wanted` are
  // known to be.
  size_t usable(size_t wanted) {
    if (limit_ - position_ < wanted) {
      const uint64_t limit = other_.position.load() + lead_;
      if (limit - position_ > data_.size()) throwCorrupt(peer_, "a ring position is impossible");
      limit_ = limit;
    }
    return limit_ - position_;
  }

  // The next usable bytes that lie in one piece, `most` at most.
  Bytes next(size_t most) {
    const size_t offset = position_ & (data_.size() - 1);
    return data_.subspan(offset, std::min({most, usable(most), data_.size() - offset}));
  }

  // The usable byte that lies `distance` ahead.
  std::byte at(size_t distance) const { return data_[(position_ + distance) & (data_.size() - 1)]; }

  void advance(size_t count) { position_ += count; }

  // Shows the other side what was advanced. Returns true if it is asleep and must be woken.
  //
  // This stores the position and then loads the flag; a sleeper stores the flag and then loads the
  // position. All four are sequentially consistent, so at least one side sees the other.
  [[nodiscard]] bool publish() {
    own_.position.store(position_);
    return other_.asleep.load() != 0 && other_.asleep.exchange(0) != 0;
  }

  void announceSleep() { own_.asleep.store(1); }

 private:
  RingSide(RingCursor& own, RingCursor& other, Bytes data, size_t lead, int peer)
      : own_(own), other_(other), data_(data), lead_(lead), peer_(peer) {}

  RingCursor& own_;
  RingCursor& other_;
  const Bytes data_;
  const size_t lead_;  // How far this side may run ahead of the other.
  const int peer_;
  uint64_t position_ = 0;
  uint64_t limit_ = 0;
};

}  // namespace multiworld::transport
