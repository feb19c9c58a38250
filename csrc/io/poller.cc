#include "io/poller.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>

#include "base/error.h"

namespace multiworld {
namespace {

constexpr uint64_t kWakeToken = ~uint64_t{0};

}  // namespace

Poller::Poller()
    : epoll_(Fd::open("create an epoll set", [] { return epoll_create1(EPOLL_CLOEXEC); })),
      wakeFd_(
          Fd::open("create an eventfd", [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })) {
  // Edge-triggered: every write raises an event, so the eventfd never has to be read.
  watch(wakeFd_.get(), EPOLLIN | EPOLLET, kWakeToken);
}

void Poller::watch(int fd, uint32_t events, uint64_t token) const {
  epoll_event event{events, {.u64 = token}};
  const auto apply = [&](int action) { return epoll_ctl(epoll_.get(), action, fd, &event) == 0; };
  while (!apply(EPOLL_CTL_MOD)) {
    if (errno == ENOENT && apply(EPOLL_CTL_ADD)) return;
    // EEXIST means that another thread has added the descriptor between the two calls.
    if (errno != EEXIST) throwErrno("watch a descriptor");
  }
}

void Poller::forget(int fd) const {
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
}

void Poller::wake() const {
  eventfd_write(wakeFd_.get(), 1);
}

std::span<epoll_event> Poller::wait(Events& buffer, int milliseconds) const {
  const int count =
      epoll_wait(epoll_.get(), buffer.data(), static_cast<int>(buffer.size()), milliseconds);
  if (count < 0 && errno != EINTR) throwErrno("wait for events");
  auto* const end = std::remove_if(buffer.data(), buffer.data() + std::max(count, 0),
                                   [](epoll_event event) { return event.data.u64 == kWakeToken; });
  return {buffer.data(), end};
}

}  // namespace multiworld
