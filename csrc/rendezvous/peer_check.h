#pragma once

// Members that all reach the bootstrap root may still be unable to reach each other. A view cannot
// be corrected, so the root of a world on several hosts has that checked before it sends one. The
// lowest rank of each host dials those of the other hosts, and reports the first that it cannot
// reach. address_change.h says what follows.

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "control/local_member.h"
#include "net/dialer.h"

namespace multiworld::rendezvous {

// One member's dials. Guarded by the loop's lock.
class PeerDials {
 public:
  // Called once, by the loop. `failure` is empty, or a clause such as "cannot reach 10.0.0.2:30000
  // (No answer)". A member that is only frozen counts as reached.
  using Done = std::function<void(const std::string& failure)>;

  PeerDials(const control::LocalMember& localMember, std::span<const MemberInfo> targets,
            Duration timeout, Done done);
  PeerDials(PeerDials&&) = delete;

 private:
  struct Dial {
    std::string address;
    std::unique_ptr<net::Dialer> dialer{};  // Null once it has ended.
  };

  void onResult(Dial& dial, const net::Dialer::Result& result);
  void onTimeout();
  void finish(const std::string& failure);

  Done done_;
  std::list<Dial> dials_;
  Subscription timer_;
};

// The root's side of one check. Guarded by the loop's lock.
class PeerCheck {
 public:
  // Called once, by the loop or by onReply(), and may destroy the check. `failure` is empty unless
  // a member cannot be reached and some member may change its address.
  using Done = std::function<void(const std::string& failure)>;

  // Whether `members`, by rank, are on several hosts.
  static bool isNeeded(const std::map<int, MemberInfo>& members);

  PeerCheck(const control::LocalMember& localMember, const std::map<int, MemberInfo>& members,
            Done done);
  PeerCheck(PeerCheck&&) = delete;

  // The kCheckPeers frame for a member.
  std::string requestFor(const MemberInfo& member) const;

  // Takes a kPeersChecked frame, after its type. Throws ProtocolError.
  void onReply(int rank, Reader& in);

  // The other members' side: starts the dials of a kCheckPeers frame, and passes the reply to
  // `send`. Without `mayDial`, it reports no failure. Throws ProtocolError.
  static std::unique_ptr<PeerDials> answer(const control::LocalMember& localMember, Reader& in,
                                           bool mayDial,
                                           std::function<void(const std::string&)> send);

 private:
  std::vector<MemberInfo> targetsOf(const MemberInfo& member) const;
  void onResult(int rank, bool mayChangeAddress, const std::string& failure);

  const uint64_t id_ = randomId();  // A reply to an earlier check must not count.
  const Duration timeout_;
  const std::vector<MemberInfo> hosts_;  // One member of each.
  Done done_;
  std::set<int> awaited_;
  bool anyMayChangeAddress_ = false;
  std::string failure_;
  std::optional<PeerDials> ownDials_;
  Subscription timer_;
};

}  // namespace multiworld::rendezvous
