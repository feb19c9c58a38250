#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>

namespace multiworld {

// An owned file descriptor that forked children do not inherit.
//
// Peers detect a death by its closed sockets, so a DataLoader worker that kept its parent's sockets
// would hide the death. In a child, every Fd refers to /dev/null instead. The number stays in use,
// so closing it remains safe.
class Fd {
 public:
  Fd() = default;
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept;
  ~Fd() { reset(); }

  // Takes ownership of the descriptor that `create` returns, atomically with respect to fork. If
  // `create` returns -1, the result is empty and errno is preserved.
  static Fd tryOpen(const std::function<int()>& create);

  // Like tryOpen, but throws the std::system_error "cannot <action>" on failure.
  static Fd open(std::string_view action, const std::function<int()>& create);

  // Sets what tryOpen does when the process has no descriptor left. `retry` frees some, and
  // calls `attempt` until that returns true or it gives up. It must not open or close an Fd.
  using Retry = void (*)(const std::function<bool()>& attempt);
  static void onExhaustion(Retry retry);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

  void reset();

  // Gives up ownership without closing the descriptor.
  int release();

 private:
  int fd_ = -1;
};

// Throws the std::system_error "cannot <action>" unless `count` more descriptors can be opened
// right now. Call it before a library that would hang or abort without them.
void requireDescriptors(size_t count, std::string_view action);

// A counter that is incremented in each forked child. An object created under another value belongs
// to the parent. Its threads do not exist in the child and its locks may be held forever, so the
// child must neither use nor destroy it.
uint32_t forkGeneration();

}  // namespace multiworld
