#pragma once

// A member that was given no address guesses one, and the guess may be useless to its peers: the
// route to a store on this host is loopback, for one. The join corrects it in three steps.
//
//   1. A bootstrap root that hears that it cannot be reached (dial_reports.h) tries other
//   addresses.
//   2. A member that has reached the root, or a live world, takes the address of its route there.
//   3. If members then cannot reach each other (peer_check.h), each takes the address of its host's
//      name, as Gloo does, and keeps that.
//
// So a job on one host stays on loopback. To change its address, a member starts its join again.

#include <optional>
#include <span>
#include <string>

#include "control/local_member.h"
#include "net/local_address.h"
#include "rendezvous/bootstrap_state.h"

namespace multiworld::rendezvous {

// Step 2. Returns nothing if the member's address is its route to one of `peers`. Never blocks.
std::optional<AddressChange> addressTowards(const control::LocalMember& localMember,
                                            std::span<const MemberInfo> peers);

// The address of one join, through all its attempts. Each change is logged, since the member then
// listens where the store's address did not call for it. The methods may wait for DNS.
class JoinAddress {
 public:
  // Changes `ip` and `listen` in place.
  JoinAddress(std::string& ip, net::ListenOptions& listen, net::LookupLimit limit)
      : ip_(ip), listen_(listen), limit_(std::move(limit)) {}

  // A world cannot leave loopback once it has formed. So a member that expects newcomers does not
  // start there if its store's address is meant for other hosts too.
  void prepareForNewcomers();

  void apply(const AddressChange& change);

  // Whether a bootstrap root may still start a change of addresses.
  bool mayChangeAgain() const { return changesLeft_ > 0; }
  bool hasChanged() const { return changesLeft_ < kMaxChanges; }

 private:
  // Members on two networks with no address of the root in common would move it back and forth.
  static constexpr int kMaxChanges = 4;

  void moveTo(const std::string& ip, const std::string& why);

  std::string& ip_;
  net::ListenOptions& listen_;
  const net::LookupLimit limit_;
  int changesLeft_ = kMaxChanges;
};

}  // namespace multiworld::rendezvous
