#pragma once

#include <string>
#include <utility>

#include "base/bytes.h"
#include "base/dtype.h"
#include "base/text.h"

namespace multiworld {

inline constexpr int kAnySource = -1;

// Such as "send(float32[8], dst=1, tag=0)".
inline std::string describeTransfer(bool outgoing, int peer, int tag, DType dtype, size_t bytes) {
  return concat(outgoing ? "send(" : "recv(", nameOf(dtype), "[", bytes / sizeOf(dtype), "], ",
                outgoing ? "dst=" : "src=", peer == kAnySource ? "any" : std::to_string(peer),
                ", tag=", tag, ")");
}

// The arguments of a send or a receive.
struct Transfer {
  // The peer, and whether the data goes to it.
  using Direction = std::pair<int, bool>;
  Direction direction() const { return {peer, outgoing}; }

  std::string describe() const {
    return describeTransfer(outgoing, peer, tag, dtype, buffer.size());
  }

  bool outgoing = false;
  int peer = 0;  // A receive from kAnySource gets the sender's rank here when a message matches it.
  int tag = 0;
  DType dtype = DType::kOpaque;
  Bytes buffer;
};

}  // namespace multiworld
