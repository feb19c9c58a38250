#pragma once

#include <cstddef>
#include <utility>

#include "base/bytes.h"
#include "io/fd.h"

namespace multiworld {

// A mapping of memory that has no name, so that a crash leaves nothing behind, and whose size is
// sealed, so that touching it never raises SIGBUS. Forked children do not get it.
class SharedMemory {
 public:
  SharedMemory() = default;
  SharedMemory(SharedMemory&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  SharedMemory& operator=(SharedMemory&& other) noexcept;
  ~SharedMemory();

  // A file of zeros for map(). Throws std::system_error.
  static Fd allocate(size_t size);

  // Throws std::system_error, or ProtocolError if `file` is not what allocate(size) gives.
  static SharedMemory map(const Fd& file, size_t size);

  Bytes bytes() const { return bytes_; }
  explicit operator bool() const { return !bytes_.empty(); }

 private:
  Bytes bytes_;
};

}  // namespace multiworld
