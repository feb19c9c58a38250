#pragma once

// A ring of bytes with one writer and one reader, who may be in different processes. It holds no
// lock, so either may die at any instruction, and each side keeps its own position privately, so
// nothing the other writes can send it out of bounds.
//
// The two rings of a link draw on one pool of chunks, and a table says which chunk stands in each
// slot of a ring. That lets a process write its next bytes into the chunk that it has just read,
// which is in its own cache. In fixed rings every line crosses between the cores twice, once full
// and once empty; here, while data flows both ways, it never travels empty.

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "base/bytes.h"
#include "base/error.h"

namespace multiworld::transport {

inline constexpr size_t kRingSlots = 16;

// What one side of a ring tells the other. The fields have their own pairs of cache lines, since
// processors fetch lines in pairs.
struct RingCursor {
  alignas(128) std::atomic<uint64_t> position;
  alignas(128) std::atomic<uint32_t> asleep;
};

// Zeroed memory is a valid start.
struct RingHeader {
  RingCursor writer;
  RingCursor reader;

  // By slot: the number of its chunk, XOR that of the chunk it began with. The writer may change
  // the entry of an empty slot, and the reader that of a slot that it has read to the end.
  alignas(128) std::array<std::atomic<uint8_t>, kRingSlots> chunks;
};

// One side of a ring. For the writer the usable bytes are the free ones, and for the reader the
// filled ones; otherwise the two are alike.
class RingSide {
 public:
  enum class Role : uint8_t { kWriter, kReader };

  // The size of `pool` is a power of two, and ring 0 or 1 begins with that half of it. `peer` is
  // blamed for an impossible position.
  RingSide(Role role, RingHeader& header, Bytes pool, int ring, int peer)
      : header_(header),
        own_(role == Role::kWriter ? header.writer : header.reader),
        other_(role == Role::kWriter ? header.reader : header.writer),
        pool_(pool.data()),
        size_(pool.size() / 2),
        chunkSize_(size_ / kRingSlots),
        firstChunk_(ring * kRingSlots),
        lead_(role == Role::kWriter ? size_ : 0),
        peer_(peer) {}

  // How many bytes are usable. Touches the other side's cache line only if fewer than `wanted` are
  // known to be.
  size_t usable(size_t wanted) {
    if (limit_ - position_ < wanted) {
      // Otherwise a reader would miss the cache twice in a row, here and then at the bytes.
      if (lead_ == 0) __builtin_prefetch(addressOf(limit_));
      const uint64_t limit = other_.position.load() + lead_;
      if (limit - position_ > size_) throwCorrupt(peer_, "a ring position is impossible");
      limit_ = limit;
    }
    return limit_ - position_;
  }

  // The next usable bytes that lie in one chunk, `most` at most.
  Bytes next(size_t most) {
    most = std::min(most, chunkSize_ - offset());
    const size_t count = std::min(most, usable(most));
    return {addressOf(position_), count};
  }

  // The usable byte that lies `distance` ahead.
  std::byte at(size_t distance) const { return *addressOf(position_ + distance); }

  // How far into its chunk this side is.
  size_t offset() const { return position_ & (chunkSize_ - 1); }
  size_t chunkSize() const { return chunkSize_; }

  void advance(size_t count) { position_ += count; }

  // For a reader that has just come to the end of a chunk, before it publishes that: trades it for
  // the next empty chunk of `writer`, unless that has been traded for already.
  void passChunkTo(RingSide& writer) {
    const uint64_t target = std::max(writer.warmUntil_, roundUp(writer.position_));
    const size_t needed = target + chunkSize_ - writer.position_;
    if (writer.usable(needed) < needed) return;
    const uint64_t finished = position_ - chunkSize_;
    const size_t cold = writer.chunkAt(target);
    writer.place(target, chunkAt(finished));
    place(finished, cold);
    writer.warmUntil_ = target + chunkSize_;
  }

  // Shows the other side what was advanced; a reader does so only at the end of a chunk. Returns
  // true if the other is asleep and must be woken.
  //
  // This stores the position and then loads the flag; a sleeper stores the flag and then loads the
  // position. All four are sequentially consistent, so at least one side sees the other.
  [[nodiscard]] bool publish() {
    own_.position.store(position_);
    return takeSleeper();
  }
  [[nodiscard]] bool takeSleeper() {
    return other_.asleep.load() != 0 && other_.asleep.exchange(0) != 0;
  }

  void announceSleep() { own_.asleep.store(1); }

 private:
  uint64_t roundUp(uint64_t position) const {
    return (position + chunkSize_ - 1) & ~(chunkSize_ - 1);
  }
  size_t slotAt(uint64_t position) const {
    return (position >> std::countr_zero(chunkSize_)) % kRingSlots;
  }

  // The positions order these two.
  size_t chunkAt(uint64_t position) const {
    const size_t slot = slotAt(position);
    const size_t entry = header_.chunks[slot].load(std::memory_order_relaxed);
    return (entry ^ (firstChunk_ + slot)) % (2 * kRingSlots);
  }
  void place(uint64_t position, size_t chunk) {
    const size_t slot = slotAt(position);
    header_.chunks[slot].store(chunk ^ (firstChunk_ + slot), std::memory_order_relaxed);
  }

  std::byte* addressOf(uint64_t position) const {
    return pool_ + chunkAt(position) * chunkSize_ + (position & (chunkSize_ - 1));
  }

  RingHeader& header_;
  RingCursor& own_;
  RingCursor& other_;
  std::byte* const pool_;
  const size_t size_;
  const size_t chunkSize_;
  const size_t firstChunk_;
  const size_t lead_;  // How far this side may run ahead of the other.
  const int peer_;
  uint64_t position_ = 0;
  uint64_t limit_ = 0;
  uint64_t warmUntil_ = 0;  // For a writer: its chunks up to here came from its own reader.
};

}  // namespace multiworld::transport
