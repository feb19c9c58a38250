#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "control/local_member.h"
#include "store/world_record.h"

namespace multiworld::rendezvous {

// Does a joining member's store calls on a disposable thread, so that a frozen store holds up
// neither the deadline nor Ctrl-C. It reads the world's record again and again. The constructor
// and all methods need the loop's lock.
class RecordWatcher {
 public:
  struct Report {
    std::string error{};  // If the store failed; then only `fatal` counts.
    bool fatal = false;
    std::string bytes{};  // Empty if there is no record.
    std::optional<store::WorldRecord> record{};
    bool alive = false;       // The record is of a formed world, and one of its members answers.
    bool standalone = false;  // Known once this member has tried to become the founder.
  };

  // `onReport` is called under the loop's lock after each read.
  RecordWatcher(const control::LocalMember& localMember, std::shared_ptr<store::Store> store,
                std::function<void(const Report&)> onReport);
  RecordWatcher(RecordWatcher&&) = delete;
  ~RecordWatcher() { stop(false); }

  // Has this member's record written in place of `bytes`, if the store still holds those.
  void replace(const std::string& bytes);

  // Ends the reports. With `withdraw`, this member's record is removed.
  void stop(bool withdraw);

  // Waits a moment for the thread to let go of the store, which may be all that holds a port.
  void await(EventLoop::Lock& lock);

 private:
  struct Desk;
  std::shared_ptr<Desk> desk_;
  std::shared_ptr<const std::atomic<bool>> hosted_;
};

}  // namespace multiworld::rendezvous
