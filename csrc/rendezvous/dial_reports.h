#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "control/local_member.h"
#include "store/store_worker.h"

namespace multiworld::rendezvous {

// A member's report that it cannot connect to a bootstrap root.
struct DialReport {
  MemberId root = 0;
  int rank = 0;  // The sender's, or kAnyRank.
  std::string ip{};
  std::string why{};
  std::string label{};  // The sender's.

  std::string encode() const;
  static std::optional<DialReport> decode(std::string_view bytes);
};

// Carries DialReports through the store, which is the only way to a root that cannot be reached.
// One key per world holds one report. Each sender puts its own there whenever the key holds none
// about its root, and removes it once it has connected or given up.
//
// Anyone who reaches the store can write that key. So a report only changes messages, and makes a
// root that guessed its address try another of its own. Everything here needs the loop's lock.
class DialReports {
 public:
  // Gets the current report about this member, if any, after each poll. With a report come the
  // addresses of this host's name, since looking them up may block.
  using Handler = std::function<void(const std::optional<DialReport>&,
                                     const std::vector<std::string>& hostIps)>;

  DialReports(const control::LocalMember& localMember, std::shared_ptr<store::Store> store,
              Handler handler);
  DialReports(DialReports&&) = delete;
  ~DialReports() { stop(); }

  // Starts polling, unless it has started. Most joins end sooner, and never need the thread.
  void start();

  // Sets this member's own report, or withdraws it.
  void send(std::optional<DialReport> report);

  void stop();

  // Waits briefly for the worker to release the store, which may be holding a port.
  void await(EventLoop::Lock& lock);

 private:
  struct Poller;

  store::StoreWorker::Task pollTask();

  const control::LocalMember& localMember_;
  const std::shared_ptr<Poller> poller_;
  std::shared_ptr<store::Store> store_;  // Until the worker takes it, or until stop().
  std::shared_ptr<store::StoreWorker> worker_;
  Handler handler_;  // Empty once stopped.
  std::optional<DialReport> outgoing_;
  bool hasSent_ = false;
  const Time start_ = Clock::now();
};

}  // namespace multiworld::rendezvous
