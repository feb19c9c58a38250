#pragma once

#include <cstdint>
#include <string>

#include "control/session.h"

namespace multiworld::control {

// Tells `multiworld run` what happens to one member, so that it can end the member's process once
// that is evicted. Nothing here needs the GIL or blocks, so it works while the program hangs. A
// frozen process sends nothing, so each member also reports the others that are dropped.
//
// A notice is one message on the socket that the launcher has passed to this process. Its fields
// are lines, and multiworld/_launcher reads them. Without a launcher, nothing is sent.
class LauncherNotices {
 public:
  explicit LauncherNotices(const LocalMember& member);  // Sends "joining".
  LauncherNotices(LauncherNotices&&) = delete;
  ~LauncherNotices();  // Sends "left".

  // Each of these two sends its notice only once.
  void onSpare();
  void onEvicted();

  // `previous` is null for the member's first epoch.
  void onStart(const Session* previous, const Session& next);

 private:
  template <typename... Fields>
  void send(const char* kind, const Fields&... fields) const;

  const MemberId id_;
  const std::string world_;
  int socket_ = -1;
  uint64_t inode_ = 0;
  bool isSpare_ = false;
  bool isEvicted_ = false;
};

}  // namespace multiworld::control
