#pragma once

#include <cstdint>
#include <string>

#include "nccl/task.h"

namespace multiworld::nccl {

// What one rank tells another about an entry, since NCCL compares nothing. The layout is part of
// the wire protocol.
struct CallSignature {
  static CallSignature of(const Collective& collective, const Task& task);
  static CallSignature of(const Transfer& transfer, const Task& task, size_t entry,
                          uint64_t crossings);

  // Whether the two calls go together. A transfer's `form` and `crossings` do not count here.
  bool matches(const CallSignature& other) const;

  // For a transfer, `outgoing` and `peer` are those of the rank that made the call.
  std::string describe(bool outgoing, int peer) const;

  collectives::Signature call;  // For a transfer, only the dtype.

  // A collective's: how many its group has, since NCCL picks one schedule for them all. A
  // transfer's: its bytes.
  uint64_t count = 0;

  // A transfer's: how many earlier collectives have moved data in its direction as NCCL transfers.
  uint64_t crossings = 0;

  int32_t tag = 0;
  Form form = Form::kUnknown;  // Only a transfer has one.
  uint8_t scaled = 0;
  uint8_t captured = 0;
  uint8_t unused = 0;
};

}  // namespace multiworld::nccl
