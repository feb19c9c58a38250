#pragma once

#include "control/session.h"
#include "host/engine.h"
#include "nccl/communicator.h"

namespace multiworld::nccl {

// Opens `communicator` with all the other members, once rank 0 has seen that they have one version
// of NCCL and a GPU each. It blocks until then, or until the epoch ends. Throws Fault.
//
// A member that leaves meanwhile gives a Fault with Cause::kLeft and does not revoke the epoch,
// which may never need the communicator.
void connect(Communicator& communicator, int device, const control::Session& session,
             host::Engine& host);

}  // namespace multiworld::nccl
