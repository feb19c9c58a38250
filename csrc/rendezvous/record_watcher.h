#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "control/liveness_probe.h"
#include "store/store_worker.h"
#include "store/world_record.h"

namespace multiworld::rendezvous {

// Polls a world's record for a joining member. Everything here needs the loop's lock.
class RecordWatcher {
 public:
  struct Report {
    std::string error{};  // Set if the store failed. Only the next two count then.
    bool fatal = false;
    bool isUnreachable = false;  // Nothing answers at the store's address.
    std::string bytes{};         // Empty if there is no record.
    std::optional<store::WorldRecord> record{};
    bool alive = false;       // The world has formed, and one of its members answers.
    bool standalone = false;  // Store::isStandalone().
  };

  // `onReport` is called under the loop's lock after each read. Without `asksIfStandalone`, a
  // report's `standalone` is false, which saves a call of the store.
  RecordWatcher(const control::LocalMember& localMember, std::shared_ptr<store::Store> store,
                std::function<void(const Report&)> onReport, bool asksIfStandalone = false);
  RecordWatcher(RecordWatcher&&) = delete;
  ~RecordWatcher() { stop(false); }

  // Makes this member the bootstrap root in the record, if the store still holds `bytes`.
  void replace(const std::string& bytes);

  // Marks the record as queried, if the store still holds `bytes`. See loopback_query.h.
  void query(const std::string& bytes);

  // Ends the reports. With `erase`, a record that replace() wrote is erased.
  void stop(bool erase);

  // Waits briefly for the worker to release the store, which may be holding a port.
  void await(EventLoop::Lock& lock) { worker_->await(lock); }

 private:
  struct Write {
    std::string expected;
    std::string desired;
  };

  store::StoreWorker::Task pollTask(std::optional<Write> write = {});
  void onPolled(Report report);

  const std::string world_;
  const std::string ownRecord_;
  const control::LivenessProbe probe_;
  const std::shared_ptr<store::StoreWorker> worker_;
  const bool asksIfStandalone_;
  const Time start_ = Clock::now();
  std::function<void(const Report&)> onReport_;  // Empty once stopped.
  bool triedToReplace_ = false;
  bool hasRead_ = false;
  bool standalone_ = false;
};

}  // namespace multiworld::rendezvous
