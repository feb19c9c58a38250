#include "io/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>

#include "base/error.h"
#include "io/machine.h"

namespace multiworld {

SharedMemory& SharedMemory::operator=(SharedMemory&& other) noexcept {
  std::swap(bytes_, other.bytes_);
  return *this;
}

SharedMemory::~SharedMemory() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

Fd SharedMemory::allocate(size_t size) {
  Fd file = Fd::open("create shared memory",
                     [] { return memfd_create("multiworld", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  // Pages are normally allocated on first touch. With overcommit disabled, a failure at that point
  // would be a SIGBUS, so the pages are allocated up front.
  static const bool strict = isOvercommitDisabled();
  const auto length = static_cast<off_t>(size);
  while ((strict ? fallocate(file.get(), 0, 0, length) : ftruncate(file.get(), length)) != 0) {
    if (errno != EINTR) throwErrno("reserve shared memory");
  }
  if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    throwErrno("seal shared memory");
  }
  return file;
}

SharedMemory SharedMemory::map(const Fd& file, size_t size) {
  struct stat status{};
  const int seals = fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || fstat(file.get(), &status) != 0 ||
      std::cmp_not_equal(status.st_size, size)) {
    throw ProtocolError("the shared memory did not arrive, or is not sealed at the agreed size");
  }
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (start == MAP_FAILED) throwErrno("map shared memory");
  madvise(start, size, MADV_DONTFORK);
  SharedMemory memory;
  memory.bytes_ = {static_cast<std::byte*>(start), size};
  return memory;
}

}  // namespace multiworld
