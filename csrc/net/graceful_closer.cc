#include "net/graceful_closer.h"

#include <array>

#include "base/timing.h"
#include "io/socket.h"

namespace multiworld::net {

void GracefulCloser::close(Fd socket) {
  const int fd = socket.get();
  entries_.emplace(fd, Entry{std::move(socket), deadlineIn(kLingerTimeout), {}});
  check(fd);
}

void GracefulCloser::await(EventLoop::Lock& lock, Time deadline) {
  emptied_.wait_until(lock, deadline, [this] { return entries_.empty(); });
}

// This polls because the kernel has no event for an empty send queue. It also discards input: if
// the process exits with no unread input, the kernel finishes the delivery instead of resetting.
void GracefulCloser::check(int fd) {
  Entry& entry = entries_.at(fd);
  std::array<std::byte, 16 * kKiB> discarded{};
  if (receiveSome(entry.socket, discarded) && !allDelivered(entry.socket) &&
      Clock::now() < entry.deadline) {
    entry.timer = loop_.after(kLingerPeriod, [this, fd] { check(fd); });
    return;
  }
  entries_.erase(fd);
  if (entries_.empty()) emptied_.notify_all();
}

}  // namespace multiworld::net
