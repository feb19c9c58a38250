#pragma once

#include <functional>
#include <memory>
#include <string>

#include "control/local_member.h"
#include "net/dialer.h"
#include "rendezvous/bootstrap_state.h"

namespace multiworld::rendezvous {

// One attempt to join the rank 0 that a record names (bootstrap_state.h). Guarded by the loop's
// lock.
class BootstrapClient {
 public:
  enum class Stage : uint8_t {
    kDialing,
    kWaiting,  // Rank 0 is alive and has the application.
    kEnded,    // Rank 0 hung up. Another attempt will show why.
    kFormed,   // Rank 0 is alive, in a world of this name that has already formed.
    kDead,     // The record is a leftover, as far as anyone can tell.
  };

  // Keeps `founding` up to date, and calls `onChange` when that settles or the stage changes.
  BootstrapClient(control::LocalMember& localMember, const MemberInfo& founder,
                  BootstrapState& state, std::function<void()> onChange);
  BootstrapClient(BootstrapClient&&) = delete;

  Stage stage() const { return stage_; }

  // Whether rank 0 has the application and has been heard from lately.
  bool isAttended() const;

  // Why the stage is not kWaiting, as a clause; empty if there is nothing to add.
  const std::string& obstacle() const { return obstacle_; }

 private:
  void onDialed(net::Dialer::Result result);
  void onFrame(std::string_view frame);
  void enter(Stage stage, std::string obstacle);

  control::LocalMember& localMember_;
  const std::string founder_;  // For messages.
  BootstrapState& state_;
  const std::function<void()> onChange_;
  Stage stage_ = Stage::kDialing;
  std::string obstacle_;
  Time heard_;
  std::unique_ptr<net::Dialer> dialer_;
  Subscription timeout_;
  Connection connection_;
};

}  // namespace multiworld::rendezvous
