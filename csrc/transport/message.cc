#include "transport/message.h"

#include "base/error.h"
#include "base/text.h"

namespace multiworld::transport {
namespace {

std::string describeCall(bool outgoing, DType dtype, size_t bytes, int peer, int tag) {
  return concat(outgoing ? "send(" : "recv(", nameOf(dtype), "[", bytes / sizeOf(dtype), "], ",
                outgoing ? "dst=" : "src=", peer == kAnySource ? "any" : std::to_string(peer),
                ", tag=", tag, ")");
}

}  // namespace

std::string Message::describe() const {
  return describeCall(outgoing, dtype, buffer.size(), peer, tag);
}

void checkMatch(const Message& receive, int rank, const Frame& frame, int source) {
  if (frame.dtype == receive.dtype && frame.bytes == receive.buffer.size()) return;
  // NOLINTNEXTLINE(readability-suspicious-call-argument): the sender is named first.
  throwMismatch(source, describeCall(true, frame.dtype, frame.bytes, rank, frame.tag), rank,
                receive.describe());
}

}  // namespace multiworld::transport
