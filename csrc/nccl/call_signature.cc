#include "nccl/call_signature.h"

#include "base/text.h"

namespace multiworld::nccl {

CallSignature CallSignature::of(const Collective& collective, const Task& task) {
  return {.call = collectives::Signature::of(collective.call),
          .count = task.collectiveCount,
          .scaled = static_cast<uint8_t>(collective.factor.has_value()),
          .captured = static_cast<uint8_t>(task.options.captured)};
}

CallSignature CallSignature::of(const Transfer& transfer, const Task& task, size_t index,
                                uint64_t priorP2pCollectives) {
  return {.call = {.dtype = transfer.dtype},
          .count = transfer.buffer.size(),
          .priorP2pCollectives = priorP2pCollectives,
          .tag = transfer.tag,
          .form = task.formOf(index),
          .captured = static_cast<uint8_t>(task.options.captured)};
}

bool CallSignature::matches(const CallSignature& other) const {
  return call == other.call && count == other.count && tag == other.tag && scaled == other.scaled &&
         captured == other.captured && (form == Form::kUnknown) == (other.form == Form::kUnknown);
}

std::string CallSignature::describe(bool outgoing, int peer) const {
  const char* const graph = captured != 0 ? " in a CUDA graph" : "";
  if (form != Form::kUnknown) {
    return describeTransfer(outgoing, peer, tag, call.dtype, count) + graph;
  }
  return concat(call.describe(), scaled != 0 ? " with a factor" : "",
                count > 1 ? concat(" in a batch of ", count) : "", graph);
}

}  // namespace multiworld::nccl
