#include "host/wait_tracker.h"

#include <algorithm>
#include <bit>
#include <ranges>
#include <utility>

#include "base/timing.h"

namespace multiworld::host {
namespace {

using control::Wait;

// A program may have thousands of transfers pending, and the engine must not read all at each
// sleep.
constexpr size_t kMaxSearched = 64;

uint16_t compress(Duration length) {
  const auto bits = std::bit_cast<uint32_t>(std::chrono::duration<float>(length).count());
  return static_cast<uint16_t>((bits + 0xffff) >> 16);  // Rounds up, which spares the relay.
}

// A peer may send any bits, including those of a NaN or of a negative number.
Duration expand(uint16_t length) {
  const auto seconds = std::bit_cast<float>(uint32_t{length} << 16);
  return seconds > 0 ? fromSeconds(seconds) : Duration::zero();
}

transport::MessagePtr transferOf(const OperationPtr& operation) {
  return std::dynamic_pointer_cast<transport::Message>(operation);
}

}  // namespace

void WaitTracker::onBlocked(Wait wait, uint64_t number, bool forHeaders) {
  if (forHeaders != forHeaders_ && !open_.empty()) settleAll();
  forHeaders_ = forHeaders;
  number_ = number;
  const Time now = wait.since = Clock::now();
  for (const int peer : wait.peers) {
    wait.since = std::min(wait.since, open_.try_emplace(peer, now).first->second);
  }
  log_.show(std::move(wait));
}

// If this rank has waited longer than the peer did, the peer was late by the difference itself.
void WaitTracker::settle(int peer, Delay delay) {
  const auto open = open_.extract(peer);
  if (!open) return;
  const Time now = Clock::now();
  Time split = now;
  if (delay.rank < session_.view().size() && delay.rank != session_.rank()) {
    split -= std::min(expand(delay.length), now - open.mapped());
  }
  charge(peer, open.mapped(), split);
  charge(delay.rank, split, now);
  if (open_.empty()) log_.clear(Wait::Kind::kCollective);
}

void WaitTracker::settleAll() {
  const Time now = Clock::now();
  for (const auto& [peer, since] : std::exchange(open_, {})) charge(peer, since, now);
  log_.clear(Wait::Kind::kCollective);
}

// The longest wait is passed on, unless it ended so long ago that a newer one explains more.
void WaitTracker::charge(int rank, Time start, Time end) {
  if (end <= start || rank == session_.rank()) return;
  log_.charge(rank, start, end);
  if (end - start >= latest_.length - (end - latest_.end)) {
    latest_ = {rank, end - start, end, number_};
  }
}

// A wait also makes this rank late for the collectives that follow it at once.
Delay WaitTracker::relay(int peer, uint64_t number) {
  if (number != latest_.number && 10 * (Clock::now() - latest_.end) > latest_.length) latest_ = {};
  if (peer == latest_.rank || latest_.length == Duration::zero()) return {};
  return {static_cast<uint16_t>(latest_.rank), compress(latest_.length)};
}

// A caller waits in slices, and does not say when it gives up. So the wait lasts while it is
// renewed.
void WaitTracker::onSleep(const OperationPtr& operation, Time until) {
  if (operation->transfer() == nullptr) return;
  const Time now = Clock::now();
  if (blocking_.message && now >= blocking_.expiry) settle(blocking_);
  if (!blocking_.message) blocking_ = {blocking_.kind, transferOf(operation), now};
  if (blocking_.message != operation) return;
  blocking_.expiry = later(until, kWaitRenewalDelay);
  show(blocking_);
}

void WaitTracker::findBackgroundWait(std::span<const OperationPtr> pending) {
  if (background_.message) return;
  for (const OperationPtr& operation : pending.last(std::min(pending.size(), kMaxSearched))) {
    if (!operation->isExpedited || operation->done() || operation->transfer() == nullptr) continue;
    background_ = {background_.kind, transferOf(operation), Clock::now()};
    return show(background_);
  }
}

void WaitTracker::show(const TransferWait& wait) {
  const Transfer transfer = *wait.message->transfer();
  std::vector<int> peers;
  if (transfer.peer != kAnySource) peers.push_back(transfer.peer);
  log_.show({wait.kind, [transfer] { return transfer.describe(); }, 0, std::move(peers), wait.since,
             wait.expiry});
}

// A receive from any source knows its peer by now, if a message has matched it.
void WaitTracker::settle(TransferWait& wait) {
  const int peer = std::exchange(wait.message, nullptr)->peer;
  log_.clear(wait.kind);
  if (peer == kAnySource || peer == session_.rank()) return;
  log_.charge(peer, wait.since, std::min(Clock::now(), wait.expiry),
              wait.kind == Wait::Kind::kTransfer);
}

void WaitTracker::onEnd() {
  if (blocking_.message) settle(blocking_);
  if (background_.message) settle(background_);
  if (open_.empty()) return;
  const auto error = session_.status().revokeError();
  if (!error || error->failure.ranks.empty()) return settleAll();
  const Time since = std::ranges::min(std::views::values(open_));
  open_.clear();
  for (const int culprit : error->failure.ranks) open_.emplace(culprit, since);
  settleAll();
}

}  // namespace multiworld::host
