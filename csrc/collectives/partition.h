#pragma once

// How pipeline() cuts up the data of a call.
//
// The data that starts its way round the ring at one host is a *stream*. A stream is cut into one
// equal part per *lane*, and each part into the same number of *pieces*. Lane k is the ring of the
// k-th ranks of all hosts, so there are at most as many lanes as the smallest host has ranks.

#include <vector>

#include "collectives/algorithms.h"

namespace multiworld::collectives {

struct PipelineLimits {
  // How many steps may be open at once, and so how many pieces a lane has on the network.
  size_t window = 8;

  // In bytes of partial results. Both are multiples of a cache line. The largest piece stays in
  // cache between its transfers, and four windows of them fill kScratchBytes.
  size_t smallestPiece = 32 * kKiB;
  size_t largestPiece = kScratchBytes / (4 * window);

  // For rings that need no scratch memory. A lane moves at most one window per delay of the
  // network, and with these pieces that is more than a TCP connection with default buffers moves.
  size_t largestPieceInPlace = 4 * largestPiece;
};

// A contiguous part of a stream. A piece has several if it spans the blocks of several ranks.
struct Fragment {
  static constexpr int kNoOwner = -1;

  // The one rank that has the input (all_gather, broadcast) or wants the result (reduce_scatter,
  // reduce). Other ranks have a null `input` or `output` accordingly.
  int owner = kNoOwner;
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  size_t bytes = 0;

  size_t lane = 0;
  size_t offset = 0;  // From the start of the piece.
};

class Partition {
 public:
  // `growth` is the size of a partial result over that of an element.
  Partition(const Call& call, Team team, size_t growth, PipelineLimits limits);

  size_t lanes() const { return lanes_; }
  size_t window() const { return window_; }
  size_t pieces() const { return pieces_; }          // Per lane. A multiple of window().
  size_t pieceBytes() const { return pieceBytes_; }  // No piece is longer.

  // The host at which the only stream of a broadcast or a reduce starts. For other kinds every host
  // starts a stream, which may be empty, and this is -1.
  int onlyOrigin() const { return onlyOrigin_; }

  // The fragments of one piece of every lane, in the stream that starts at `origin`. None is empty.
  std::vector<Fragment> fragments(int origin, size_t piece) const;

 private:
  struct Stream {
    std::vector<Fragment> blocks;
    size_t bytes = 0;
  };

  void addBlocks(const Call& call, Team team, size_t growth);

  std::vector<Stream> streams_;  // By origin.
  int onlyOrigin_ = -1;
  size_t lanes_ = 1;
  size_t window_ = 1;
  size_t pieces_ = 1;
  size_t pieceBytes_ = 0;
};

}  // namespace multiworld::collectives
