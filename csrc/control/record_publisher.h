#pragma once

#include <functional>
#include <memory>
#include <string>

#include "control/local_member.h"
#include "membership/message.h"
#include "store/store.h"

namespace multiworld::control {

// Keeps the record of a world that has formed. The store calls run in order on a disposable thread,
// which exists only while there are some. Everything here needs the loop's lock, and the handlers
// are called under it.
class RecordPublisher {
 public:
  RecordPublisher(const LocalMember& localMember, std::shared_ptr<store::Store> store);

  // Where its store may come back after it was lost; empty if it cannot.
  const std::string& revivableAt() const { return revivableAt_; }

  // Brings the record up to `view`, unless it is newer or another world's. Under the majority
  // arbiter a missing one is written again, even over that of a world which is only forming, and
  // then `onRestored` is called.
  void publish(ViewPtr view, uint32_t waiting, std::function<void()> onRestored = {});

  // The store arbiter. Calls `done` with the view that follows the proposal's predecessor, or a
  // later one; or with null and the reason.
  void propose(ViewPtr proposal, std::function<void(ViewPtr, const Refusal&)> done);

  // This member has given up its seat. Removes the record if all the others have too, and lets go
  // of the store. No handler is called afterwards.
  void close(uint64_t generation);

  // Whether this process serves the store on a port. It needs no lock.
  bool isServedHere() const;

  // Waits a moment for what is queued.
  void await(EventLoop::Lock& lock);

 private:
  struct Desk;

  const std::string revivableAt_;
  const uint16_t givenPort_;
  const std::shared_ptr<Desk> desk_;
};

}  // namespace multiworld::control
