#include "control/launcher_notices.h"

#include <sys/socket.h>
#include <sys/stat.h>

#include <cstdlib>
#include <sstream>
#include <unordered_set>
#include <utility>

#include "base/text.h"
#include "base/thread.h"

namespace multiworld::control {

template <typename... Fields>
void LauncherNotices::send(const char* kind, const Fields&... fields) const {
  // A child process inherits the variable, but its descriptor of that number may be another file.
  struct stat status{};
  if (fstat(socket_, &status) != 0 || status.st_ino != inode_) return;
  runLogged([&] {
    const std::string text = concat(kind, concat("\n", fields)...);
    (void)::send(socket_, text.data(), text.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
  });
}

LauncherNotices::LauncherNotices(const LocalMember& member)
    : id_(member.info().id), world_(printable(member.world())) {
  // "descriptor:inode", as in multiworld/_notices.py.
  if (const char* variable = std::getenv("_MULTIWORLD_NOTICES")) {  // NOLINT(concurrency-*)
    char colon = 0;
    std::istringstream(variable) >> socket_ >> colon >> inode_;
  }
  send("joining", id_, world_);
}

LauncherNotices::~LauncherNotices() {
  send("left", id_);
}

void LauncherNotices::onSpare() {
  if (!std::exchange(isSpare_, true)) send("spare", id_);
}

void LauncherNotices::onEvicted() {
  if (!std::exchange(isEvicted_, true)) send("evicted", id_);
}

void LauncherNotices::onStart(const Session* previous, const Session& next) {
  if (socket_ < 0) return;
  const View& view = next.view();
  if (previous == nullptr) {
    return send("admitted", id_, view.config.generation, view.epoch, view.size());
  }
  std::unordered_set<MemberId> present;
  for (const MemberInfo& member : view.members) present.insert(member.id);
  const auto error = previous->status().revokeError();
  const std::string why = error ? printable(error->failure.detail) : "it did not regroup in time";
  for (int rank = 0; rank < previous->view().size(); ++rank) {
    const MemberInfo& member = previous->view().members[rank];
    if (present.contains(member.id) || previous->status().hasLeft(rank)) continue;
    const bool hasExited =
        error && error->failure.cause == Cause::kExited && error->failure.isLossOf(rank);
    send("dropped", member.id, world_, member.label, why, hasExited ? "exited" : "unknown");
  }
}

}  // namespace multiworld::control
