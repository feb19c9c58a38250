#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>
#include <utility>

namespace multiworld {

// An owned descriptor that forked children do not keep.
//
// Peers learn of a death from closed sockets, so a DataLoader worker that held its parent's would
// hide it. In a child every Fd refers to /dev/null; the number stays taken, so closing it is safe.
class Fd {
 public:
  Fd() = default;
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd&& other) noexcept;
  ~Fd() { reset(); }

  // Owns what `create` returns. No fork can come between the two. If `create` returns -1, the
  // result is empty and errno is kept.
  static Fd tryOpen(const std::function<int()>& create);

  // The same, but throws std::system_error. `action` completes "cannot ...".
  static Fd open(std::string_view action, const std::function<int()>& create);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

  void reset();

  // Gives the descriptor up without closing it.
  int release();

 private:
  int fd_ = -1;
};

// Throws std::system_error unless `count` more descriptors can be opened just now. It goes before a
// library that would hang or abort without them. `action` completes "cannot ...".
void requireDescriptors(size_t count, std::string_view action);

// Grows by one in a forked child. An object made under another value is the parent's: its threads
// do not exist here and its locks may be held for ever, so it must be neither used nor destroyed.
uint32_t forkGeneration();

}  // namespace multiworld
