#include "io/fd.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <vector>

#include "base/error.h"

namespace multiworld {
namespace {

std::atomic<uint32_t> generation = 0;
std::atomic<Fd::Retry> retryOnExhaustion = nullptr;

struct Registry {
  std::mutex mutex;         // Held across fork.
  std::vector<bool> owned;  // Indexed by descriptor.
};

// The registry is never destroyed, because detached threads use it until the process ends.
Registry& registry() {
  static auto* const instance = new Registry;
  return *instance;
}

void disownInChild() {
  Registry& all = registry();
  const int null = ::open("/dev/null", O_RDWR | O_CLOEXEC);
  for (size_t fd = 0; fd < all.owned.size(); ++fd) {
    if (!all.owned[fd]) continue;
    if (dup3(null, static_cast<int>(fd), O_CLOEXEC) < 0) close(static_cast<int>(fd));
    all.owned[fd] = false;
  }
  close(null);
  ++generation;
  all.mutex.unlock();
}

[[maybe_unused]] const int kForkHandlers = pthread_atfork(
    [] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); }, disownInChild);

}  // namespace

Fd& Fd::operator=(Fd&& other) noexcept {
  if (this != &other) {
    reset();
    fd_ = std::exchange(other.fd_, -1);
  }
  return *this;
}

Fd Fd::tryOpen(const std::function<int()>& create) {
  Registry& all = registry();
  Fd result;
  const std::lock_guard lock(all.mutex);
  int fd = -1;
  int error = 0;
  const auto attempt = [&] {
    errno = 0;  // `create` may return -1 without failing, and must then not be called again.
    fd = create();
    error = errno;
    return fd >= 0 || error != EMFILE;
  };
  if (const Retry retry = retryOnExhaustion; !attempt() && retry != nullptr) retry(attempt);
  errno = error;
  if (fd >= 0) {
    if (static_cast<size_t>(fd) >= all.owned.size()) all.owned.resize(fd + 1);
    all.owned[fd] = true;
    result.fd_ = fd;
  }
  return result;
}

Fd Fd::open(std::string_view action, const std::function<int()>& create) {
  Fd fd = tryOpen(create);
  if (!fd) throwErrno(action);
  return fd;
}

void Fd::onExhaustion(Retry retry) {
  retryOnExhaustion = retry;
}

void Fd::reset() {
  if (fd_ < 0) return;
  const int error = errno;
  const std::lock_guard lock(registry().mutex);
  registry().owned[fd_] = false;
  close(std::exchange(fd_, -1));
  errno = error;
}

int Fd::release() {
  if (fd_ < 0) return -1;
  const std::lock_guard lock(registry().mutex);
  registry().owned[fd_] = false;
  return std::exchange(fd_, -1);
}

void requireDescriptors(size_t count, std::string_view action) {
  std::vector<Fd> probes(count);
  for (Fd& probe : probes) probe = Fd::open(action, [] { return eventfd(0, EFD_CLOEXEC); });
}

uint32_t forkGeneration() {
  return generation.load(std::memory_order_relaxed);
}

}  // namespace multiworld
