// A minimal shared-memory ring in each direction between two processes, as a hardware baseline.
// It checks nothing, never sleeps, and hangs if its peer dies.

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstring>

namespace {

constexpr size_t kSlots = 8;
constexpr size_t kPiece = size_t{16} * 1024;  // In floats.

// Zeroed memory is a valid empty ring.
struct Ring {
  alignas(128) std::atomic<size_t> written;
  alignas(128) std::atomic<size_t> read;
  alignas(4096) float slots[kSlots][kPiece];

  void put(const float* data, size_t count) {
    const size_t turn = written.load(std::memory_order_relaxed);
    while (turn - read.load(std::memory_order_acquire) == kSlots) {
    }
    std::memcpy(slots[turn % kSlots], data, count * sizeof(float));
    written.store(turn + 1, std::memory_order_release);
  }

  void take(const auto& use) {
    const size_t turn = read.load(std::memory_order_relaxed);
    while (written.load(std::memory_order_acquire) == turn) {
    }
    use(slots[turn % kSlots]);
    read.store(turn + 1, std::memory_order_release);
  }
};

void inPieces(float* data, size_t count, const auto& action) {
  for (size_t at = 0; at < count; at += kPiece) action(data + at, std::min(kPiece, count - at));
}

}  // namespace

// `rings` points to two rings. Each rank writes to rings[rank].
extern "C" {

size_t shared_bytes() {
  return 2 * sizeof(Ring);
}

void round_trip(Ring* rings, int rank, float* data, size_t count) {
  for (const int sender : {0, 1}) {
    inPieces(data, count, [&](float* piece, size_t size) {
      if (sender == rank) return rings[sender].put(piece, size);
      rings[sender].take([=](const float* slot) { std::copy_n(slot, size, piece); });
    });
  }
}

void all_reduce(Ring* rings, int rank, float* data, size_t count) {
  inPieces(data, count, [&](float* piece, size_t size) {
    rings[rank].put(piece, size);
    rings[1 - rank].take([=](const float* slot) {
      for (size_t i = 0; i < size; ++i) piece[i] += slot[i];
    });
  });
}

}  // extern "C"
