#pragma once

// A lock-free ring buffer of bytes with one writer and one reader, which may be different
// processes. Either may die at any instruction. Each side keeps a private copy of its own position,
// so nothing that the other writes to shared memory can cause an access out of bounds.
//
// The two rings of a link share one pool of chunks, and a table maps each slot of a ring to a
// chunk. A process can therefore write into the chunk that it has just read, which is in its own
// cache. With fixed rings every cache line would move between the cores twice, once full and once
// empty. Here it moves only full, as long as data flows both ways.

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include "base/bytes.h"
#include "base/error.h"

namespace multiworld::transport {

inline constexpr size_t kRingSlots = 16;

// What one side of a ring publishes to the other. Each field has 128 bytes to itself, because
// processors fetch cache lines in pairs.
struct RingCursor {
  alignas(128) std::atomic<uint64_t> position;
  alignas(128) std::atomic<uint32_t> asleep;
};

// The shared state of a ring, which starts as zeros.
struct RingHeader {
  RingCursor writer;
  RingCursor reader;

  // For each slot, the index of its chunk XOR the index of its initial chunk. The writer may change
  // the entry of an empty slot, and the reader that of a slot that it has read to the end.
  alignas(128) std::array<std::atomic<uint8_t>, kRingSlots> chunks;
};

// The writer's or the reader's side of a ring. "Usable" bytes are the free ones for the writer, and
// the filled ones for the reader.
class RingSide {
 public:
  enum class Role : uint8_t { kWriter, kReader };

  // The size of `pool` is a power of two. Ring 0 starts with its first half, and ring 1 with its
  // second. If the other side publishes an impossible position, the Fault blames `peer`.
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

  // Returns how many bytes are usable. Loads the other side's position, which may miss the cache,
  // only if fewer than `wanted` bytes are known to be usable.
  size_t usable(size_t wanted) {
    if (limit_ - position_ < wanted) {
      // A reader prefetches the data, so that this cache miss overlaps with that of the position.
      if (lead_ == 0) __builtin_prefetch(addressOf(limit_));
      const uint64_t newLimit = other_.position.load() + lead_;
      if (newLimit - position_ > size_) throwCorrupt(peer_, "a ring position is impossible");
      limit_ = newLimit;
    }
    return limit_ - position_;
  }

  // Returns up to `limit` usable bytes, all within one chunk.
  Bytes next(size_t limit) {
    limit = std::min(limit, chunkSize_ - offset());
    const size_t count = std::min(limit, usable(limit));
    return {addressOf(position_), count};
  }

  // The usable byte at `distance` from this side's position.
  std::byte at(size_t distance) const { return *addressOf(position_ + distance); }

  // This side's offset within its current chunk.
  size_t offset() const { return position_ & (chunkSize_ - 1); }
  size_t chunkSize() const { return chunkSize_; }

  void advance(size_t count) { position_ += count; }

  // Swaps the chunk that this reader has just finished with the next empty chunk of `writer` that
  // has not been swapped yet, if there is one. Must be called before publish().
  void swapChunkWith(RingSide& writer) {
    const uint64_t target = std::max(writer.warmUntil_, roundUp(writer.position_));
    const size_t needed = target + chunkSize_ - writer.position_;
    if (writer.usable(needed) < needed) return;
    const uint64_t finished = position_ - chunkSize_;
    const size_t cold = writer.chunkAt(target);
    writer.place(target, chunkAt(finished));
    place(finished, cold);
    writer.warmUntil_ = target + chunkSize_;
  }

  // Publishes this side's position; a reader does so only at the end of a chunk. Returns true if
  // the other side is asleep and must be woken.
  //
  // No wake-up is lost: this stores the position and then loads `asleep`, while a sleeper stores
  // `asleep` and then loads the position. All four accesses are sequentially consistent, so at
  // least one side sees the other's store.
  [[nodiscard]] bool publish() {
    own_.position.store(position_);
    return clearPeerAsleep();
  }
  [[nodiscard]] bool clearPeerAsleep() {
    return other_.asleep.load() != 0 && other_.asleep.exchange(0) != 0;
  }

  void setAsleep() { own_.asleep.store(1); }

 private:
  uint64_t roundUp(uint64_t position) const {
    return (position + chunkSize_ - 1) & ~(chunkSize_ - 1);
  }
  size_t slotAt(uint64_t position) const {
    return (position >> std::countr_zero(chunkSize_)) % kRingSlots;
  }

  // Relaxed accesses to the table are enough, because the published positions order them.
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
  uint64_t warmUntil_ = 0;  // A writer's chunks up to this position came from its own reader.
};

}  // namespace multiworld::transport
