#pragma once

#include <cstddef>
#include <utility>

#include "base/bytes.h"
#include "io/fd.h"

namespace multiworld {

// A mapping of a memfd. The memory has no name, so a crash leaves nothing behind, and its size is
// sealed, so an access never raises SIGBUS. Forked children do not inherit the mapping.
class SharedMemory {
 public:
  SharedMemory() = default;
  SharedMemory(SharedMemory&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  SharedMemory& operator=(SharedMemory&& other) noexcept;
  ~SharedMemory();

  // Creates a zero-filled memfd for map(). Throws std::system_error.
  static Fd allocate(size_t size);

  // Throws std::system_error, or ProtocolError if `file` is not a sealed memfd of `size` bytes.
  static SharedMemory map(const Fd& file, size_t size);

  Bytes bytes() const { return bytes_; }
  explicit operator bool() const { return !bytes_.empty(); }

 private:
  Bytes bytes_;
};

}  // namespace multiworld
