#pragma once

// A member that was given no address guesses one, and the guess may be useless to its peers: the
// route to a store on this host is loopback, for one. The join corrects it in two steps.
//
//   1. A bootstrap root that hears that it cannot be reached (dial_reports.h) tries other
//   addresses.
//   2. A member that has reached the root, or a live world, takes the address of its route there.
//
// So a job on one host stays on loopback. To change its address, a member starts its join again.

#include <optional>
#include <span>
#include <string>

#include "control/local_member.h"
#include "rendezvous/bootstrap_state.h"

namespace multiworld::rendezvous {

// Step 2. Returns nothing if the member's address is its route to one of `peers`. Never blocks.
std::optional<AddressChange> addressTowards(const control::LocalMember& localMember,
                                            std::span<const MemberInfo> peers);

// Tells the user, since the member now listens where the store's address did not call for it.
void logAddressChange(const std::string& world, const std::string& from,
                      const AddressChange& change);

}  // namespace multiworld::rendezvous
