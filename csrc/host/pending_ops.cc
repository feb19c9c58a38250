#include "host/pending_ops.h"

#include <algorithm>

#include "base/text.h"

namespace multiworld::host {
namespace {

using transport::Message;

[[noreturn]] void throwLeft(std::vector<int> ranks, int rank) {
  std::string detail = concat(describeRanks(ranks), " left, and rank ", rank, " still needed ",
                              ranks.size() == 1 ? "it" : "one of them");
  throw Fault({Cause::kLeft, std::move(ranks), std::move(detail)});
}

}  // namespace

PendingOps::PendingOps(control::Session& session)
    : session_(session),
      links_(session),
      running_(std::make_unique<Running>(session.rank(), links_, waits_)) {}

void PendingOps::guarded(const auto& action) {
  if (!running_) return;
  try {
    return action();
  } catch (const Fault& fault) {
    session_.revoke(fault.failure);
  } catch (const std::exception& error) {
    const int rank = session_.rank();
    session_.revoke({Cause::kAborted, {rank}, concat("rank ", rank, " failed: ", error.what())});
  }
  end();
}

bool PendingOps::admit(const OperationPtr& operation) {
  if (const auto ending = session_.status().endError()) {
    applyControlEvents();  // Earlier operations must fail first.
    operation->finish(std::make_exception_ptr(*ending));
    return false;
  }
  if (pending_.size() >= sweepAt_) {
    std::erase_if(pending_, [](const auto& earlier) { return earlier->done(); });
    sweepAt_ = 2 * pending_.size() + 1;
  }
  pending_.push_back(operation);
  operation->deadline = deadlineIn(operation->timeout);
  nextDeadline_ = std::min(nextDeadline_, operation->deadline);

  return true;
}

void PendingOps::post(const std::shared_ptr<CollectiveOp>& collective) {
  if (!admit(collective)) return;
  collective->hostSequence = ++collectives_;
  collective->sequence = session_.nextSequence();
  recorder_.add(collective);
  session_.waits().onCall();
  guarded([&] { running_->executor.post(collective); });
}

void PendingOps::post(const transport::MessagePtr& message) {
  if (!admit(message)) return;
  if (message->tag >= transport::kLowestUserTag) {
    recorder_.add(message);
    session_.waits().onCall();
  }
  guarded([&] {
    const int peer = message->peer;
    if (message->outgoing && session_.status().hasLeft(peer)) throwLeft({peer}, session_.rank());
    if (Link* link = peer == kAnySource ? nullptr : links_.find(peer, Lane::kMessages)) {
      running_->endpoint.attach(peer, *link);
    }
    running_->endpoint.post(message);
  });
}

bool PendingOps::cancel(Message& receive) {
  return running_ && running_->endpoint.cancel(receive);
}

void PendingOps::applyControlEvents() {
  guarded([&] {
    for (const int peer : links_.takeDelivered()) {
      running_->endpoint.attach(peer, *links_.find(peer, Lane::kMessages));
    }
    if (!session_.status().ended()) return links_.notifyPeersLeft();
    // An operation still succeeds if a peer sent all its data before it died, and little of that
    // data remains to be read.
    constexpr int kLastPasses = 8;
    links_.pollEvents();
    for (int pass = 0; pass < kLastPasses && advanceBoth(); ++pass) {
    }
    end();
  });
}

bool PendingOps::advanceBoth() {
  const bool moved = running_->executor.advance();
  const bool transfersMoved = running_->endpoint.advance();
  waits_.checkTransfers(transfersMoved);
  return moved || transfersMoved;
}

bool PendingOps::advance() {
  bool moved = running_ != nullptr;  // Failing everything counts.
  guarded([&] { moved = advanceBoth(); });
  return moved;
}

bool PendingOps::advanceCollectives() {
  bool moved = running_ != nullptr;
  guarded([&] { moved = running_->executor.advance(); });
  return moved;
}

std::shared_ptr<Poller> PendingOps::prepareSleep() {
  std::shared_ptr<Poller> poller;
  guarded([&] {
    running_->executor.requestWakeup();
    running_->endpoint.requestWakeup();
    if (advanceBoth()) return;
    checkEndedLinks();
    running_->executor.reportWait();
    waits_.findBackgroundWait(pending_);
    poller = links_.poller();
  });
  return poller;
}

void PendingOps::checkEndedLinks() {
  const control::EpochStatus& status = session_.status();
  for (const auto& peers :
       {running_->executor.disconnectedPeers(), running_->endpoint.disconnectedPeers()}) {
    for (const int peer : peers) {
      if (status.hasLeft(peer)) throwLeft({peer}, session_.rank());
      session_.reportLostLink(peer);
    }
  }
  // A receive from any source fails only when all the peers have left.
  const int size = session_.view().size();
  if (size == 1 || !status.hasLeft((session_.rank() + 1) % size)) return;
  const std::vector<int> departed = status.departed();
  if (std::ssize(departed) < size - 1 || !running_->endpoint.awaitsAnySource()) return;
  const auto drained = [this](int peer) {
    const Link* link = links_.find(peer, Lane::kMessages);
    return link != nullptr && link->readEnded();
  };
  if (std::ranges::all_of(departed, drained)) throwLeft(departed, session_.rank());
}

void PendingOps::checkDeadlines(Time now) {
  if (now >= links_.nextCheck()) guarded([&] { links_.checkAlive(now); });
  if (now < nextDeadline_) return;
  nextDeadline_ = kNever;
  guarded([&] {
    for (const auto& operation : pending_) {
      if (operation->done()) continue;
      if (operation->deadline <= now) return reportTimeout(*operation);
      nextDeadline_ = std::min(nextDeadline_, operation->deadline);
    }
  });
}

void PendingOps::reportTimeout(const Operation& operation) {
  const std::string timedOut = " timed out after " + describe(operation.timeout);
  if (const auto* collective = dynamic_cast<const CollectiveOp*>(&operation)) {
    return session_.reportTimeout(collective->sequence, running_->executor.awaited(),
                                  collective->describe() + timedOut);
  }
  const auto& message = dynamic_cast<const Message&>(operation);
  std::vector<int> awaited;
  for (int peer = 0; peer < session_.view().size(); ++peer) {
    const bool anyone =
        message.peer == kAnySource && peer != session_.rank() && !session_.status().hasLeft(peer);
    if (anyone || peer == message.peer) awaited.push_back(peer);
  }
  throw Fault({Cause::kTimeout, awaited,
               concat(message.describe(), timedOut, " on rank ", session_.rank(), ", waiting for ",
                      describeRanks(awaited))});
}

bool PendingOps::isIdle() {
  while (!pending_.empty() && pending_.back()->done()) pending_.pop_back();
  return pending_.empty();
}

bool PendingOps::hasOutgoingWork() const {
  return std::ranges::any_of(pending_, [](const auto& operation) {
    const auto* message = dynamic_cast<const Message*>(operation.get());
    return !operation->done() && (message == nullptr || message->outgoing);
  });
}

void PendingOps::leave() {
  session_.leave(links_.close());
  end();
}

// The one teardown path, after a failure and after leave(). Operations fail only once nothing uses
// their buffers. The links close first, because a peer may be reading memory that a schedule owns.
void PendingOps::end() {
  links_.close();
  running_.reset();
  nextDeadline_ = kNever;
  const auto error = std::make_exception_ptr(*session_.status().endError());
  for (const auto& operation : std::exchange(pending_, {})) {
    if (!operation->done()) operation->finish(error);
  }
  runLogged([this] { waits_.onEnd(); });  // It allocates, and this must not throw.
}

}  // namespace multiworld::host
