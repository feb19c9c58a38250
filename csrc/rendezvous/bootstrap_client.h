#pragma once

#include <functional>
#include <memory>
#include <string>

#include "control/local_member.h"
#include "net/dialer.h"
#include "rendezvous/bootstrap_state.h"
#include "rendezvous/peer_check.h"

namespace multiworld::rendezvous {

// One attempt to join through the root that a record names (see bootstrap_state.h). Guarded by the
// loop's lock.
class BootstrapClient {
 public:
  enum class Stage : uint8_t {
    kConnecting,
    kWaiting,  // The root is alive, and the join request has been sent.
    kEnded,    // The root closed the connection. Another attempt will show why.
    kFormed,   // The root is alive, in a world of this name that has already formed.
    kDead,     // The root is unreachable or unknown, so the record appears to be stale.
  };

  // Updates `state`, and calls `onChange` after each change to it or to the stage.
  BootstrapClient(control::LocalMember& localMember, const MemberInfo& root, BootstrapState& state,
                  std::function<void()> onChange);
  BootstrapClient(BootstrapClient&&) = delete;

  Stage stage() const { return stage_; }

  // Whether the stage is kWaiting and the root has sent something recently.
  bool isRootResponsive() const;

  // An error clause that explains the stage. May be empty.
  const std::string& problem() const { return problem_; }

  // Why the root's address leads to no root, such as "Connection refused". Empty if it does, or if
  // the root is only frozen or busy.
  const std::string& dialFailure() const { return dialFailure_; }

 private:
  void onConnected(net::Dialer::Result result);
  void onUnreachable(const std::string& why, bool blamesAddress);
  void onFrame(std::string_view frame);
  void setStage(Stage stage, std::string problem);

  control::LocalMember& localMember_;
  const MemberInfo root_;
  const std::string rootName_;  // For error messages.
  BootstrapState& state_;
  const std::function<void()> onChange_;
  Stage stage_ = Stage::kConnecting;
  std::string problem_;
  std::string dialFailure_;
  Time lastHeard_;
  std::unique_ptr<net::Dialer> dialer_;
  Subscription timeout_;
  Connection connection_;
  std::unique_ptr<PeerDials> peerDials_;
};

}  // namespace multiworld::rendezvous
