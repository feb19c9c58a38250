#include "transport/message.h"

#include "base/error.h"

namespace multiworld::transport {

void checkMatch(const Message& receive, int rank, const Frame& frame, int source) {
  if (frame.dtype == receive.dtype && frame.bytes == receive.buffer.size()) return;
  // NOLINTNEXTLINE(readability-suspicious-call-argument): the sender is named first.
  throwMismatch(source, describeTransfer(true, rank, frame.tag, frame.dtype, frame.bytes), rank,
                receive.describe());
}

}  // namespace multiworld::transport
