#pragma once

// Memory for the data of an unexpected message. It is aligned as a tensor's memory is, so that it
// can become that (Message::adopted). Any thread may allocate and free it, also in a forked child.
//
// The C library gives large blocks back to the kernel, so a steady stream of messages would pay a
// page fault for most of its pages. A process therefore keeps up to 16 freed buffers for reuse.

#include <cstddef>
#include <memory>

namespace multiworld::transport {

void freeMessageBuffer(void* data);

struct FreeMessageBuffer {
  void operator()(void* data) const { freeMessageBuffer(data); }
};
using MessageBuffer = std::unique_ptr<std::byte, FreeMessageBuffer>;

MessageBuffer allocateMessageBuffer(size_t bytes);

}  // namespace multiworld::transport
