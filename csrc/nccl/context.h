#pragma once

#include <memory>
#include <string>

#include "base/text.h"
#include "control/session.h"
#include "host/engine.h"
#include "nccl/settings.h"

namespace multiworld::nccl {

// State that the components of one epoch's NCCL engine share.
struct Context {
  int rank() const { return session->rank(); }
  int size() const { return session->view().size(); }
  bool hasEnded() const { return session->status().ended(); }

  // Revokes the epoch because of a CUDA or NCCL error on this member.
  void fail(const std::string& why) const {
    session->revoke({Cause::kNccl, {rank()}, concat("rank ", rank(), " failed: ", why)});
  }

  std::shared_ptr<control::Session> session;
  std::shared_ptr<host::Engine> host;
  int device = 0;
  Settings settings;
};

}  // namespace multiworld::nccl
