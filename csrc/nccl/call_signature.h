#pragma once

#include <cstdint>
#include <string>

#include "nccl/task.h"

namespace multiworld::nccl {

// Describes one request to a peer, which compares it with its own. NCCL itself does not check that
// the ranks' calls match. The layout is part of the wire protocol.
struct CallSignature {
  static CallSignature of(const Collective& collective, const Task& task);
  static CallSignature of(const Transfer& transfer, const Task& task, size_t index,
                          uint64_t priorP2pCollectives);

  // Whether the two calls match. Two transfers may differ in `form` and `priorP2pCollectives`.
  bool matches(const CallSignature& other) const;

  // For a transfer, `outgoing` and `peer` are those of the rank that made the call.
  std::string describe(bool outgoing, int peer) const;

  collectives::Signature call;  // For a transfer, only the dtype.

  // For a collective, the number of collectives in its NCCL group, since NCCL picks one schedule
  // for the whole group. For a transfer, its size in bytes.
  uint64_t count = 0;

  // For a transfer, the number of earlier collectives that used ncclSend and ncclRecv between the
  // same sender and receiver.
  uint64_t priorP2pCollectives = 0;

  int32_t tag = 0;
  Form form = Form::kUnknown;  // kUnknown for a collective.
  uint8_t scaled = 0;
  uint8_t captured = 0;
  uint8_t unused = 0;
};

}  // namespace multiworld::nccl
