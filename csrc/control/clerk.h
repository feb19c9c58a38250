#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "control/seat.h"
#include "control/store.h"

namespace multiworld::control {

// Does a joining member's store calls on a disposable thread, so that a frozen store holds up
// neither the deadline nor Ctrl-C. It reads the world's record again and again. The constructor
// and all methods need the loop's lock.
class Clerk {
 public:
  struct Report {
    std::optional<std::string> record;  // Empty if there is none; nothing if the store failed.
    std::string trouble;
    bool fatal = false;
  };

  // `onReport` is called under the loop's lock after each read.
  Clerk(const Seat& seat, std::shared_ptr<Store> store, std::function<void(Report)> onReport);
  Clerk(Clerk&&) = delete;
  ~Clerk() { stop(false); }

  // Has this member's record written in place of `record`, if the store still holds that.
  void replace(const std::string& record);

  // Ends the reports. With `withdraw`, this member's record is removed.
  void stop(bool withdraw);

  // Waits a moment for the thread to let go of the store, which may be all that holds a port.
  void await(EventLoop::Lock& lock);

 private:
  struct Desk;
  std::shared_ptr<Desk> desk_;
};

// Removes a world's record on a disposable thread, and waits a moment for that.
void forgetWorld(std::shared_ptr<Store> store, const std::string& world, const Card& founder);

}  // namespace multiworld::control
