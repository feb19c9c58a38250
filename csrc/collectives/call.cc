#include "collectives/call.h"

#include <array>

#include "base/text.h"

namespace multiworld::collectives {

std::string_view nameOf(Kind kind) {
  constexpr std::array<std::string_view, static_cast<size_t>(Kind::kCount)> kNames = {
      "barrier", "broadcast", "all_reduce",     "reduce",    "all_gather",
      "gather",  "scatter",   "reduce_scatter", "all_to_all"};
  return kind < Kind::kCount ? kNames.at(static_cast<size_t>(kind)) : "unknown";
}

Signature Signature::of(const Call& call) {
  Signature signature{call.kind, call.original.value_or(call.dtype), call.reduction, 0, call.root};
  size_t bytes = call.own.size();
  if (call.kind == Kind::kAllGather || call.kind == Kind::kReduceScatter) {
    bytes = 0;
    bool even = true;
    uint64_t hash = 0;
    for (const Bytes block : call.kind == Kind::kAllGather ? call.received : call.sent) {
      bytes += block.size();
      even = even && block.size() == call.own.size();
      hash = (hash ^ hash >> 29 ^ block.size()) * 0x9e3779b97f4a7c15;
    }
    signature.splits = even ? 0 : hash | 1;
  }
  signature.count = bytes / sizeOf(call.dtype);
  return signature;
}

std::string Signature::describe() const {
  if (kind == Kind::kBarrier) return "barrier()";
  std::string text = concat(nameOf(kind), "(", nameOf(dtype));
  if (kind != Kind::kAllToAll) text += concat("[", count, "]");
  if (splits != 0) text += concat(" in uneven blocks ", std::hex, splits >> 48);
  if (reduction != Reduction::kNone) text += concat(", ", nameOf(reduction));
  if (root >= 0) text += concat(", root=", root);
  return text + ")";
}

}  // namespace multiworld::collectives
