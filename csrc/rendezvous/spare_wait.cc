#include "rendezvous/spare_wait.h"

#include <functional>

#include "base/log.h"
#include "base/text.h"
#include "base/timing.h"

namespace multiworld::rendezvous {

SpareWait::SpareWait(control::LocalMember& localMember, control::MembershipDriver& membership,
                     std::shared_ptr<store::Store> store, ViewPtr view, Duration silenceTimeout)
    : localMember_(localMember),
      membership_(membership),
      store_(std::move(store)),
      silenceTimeout_(silenceTimeout) {
  logLine(LogLevel::kInfo, concat("world ", quote(localMember_.world()),
                                  " is full, so this process waits as a spare"));
  follow(std::move(view));
}

SpareWait::~SpareWait() {
  runLogged([this] { membership_.requestJoin(nullptr, {}); });
}

ViewPtr SpareWait::run(EventLoop::Lock& lock, const Interrupt& interrupt) {
  const MembershipNode& node = membership_.node();
  while (!changed_.wait_for(lock, kInterruptPeriod, [&node] { return node.hasJoined(); })) {
    checkWorld();
    const Subscription relock([&lock] { lock.lock(); });
    lock.unlock();
    if (interrupt) interrupt();
  }
  return node.view();
}

void SpareWait::follow(ViewPtr view) {
  membership_.requestJoin(std::move(view), [this](const ViewPtr&) { changed_.notify_all(); });
}

void SpareWait::checkWorld() {
  if (!membership_.node().hasLostAllMembers()) {
    watcher_.reset();
    hasEnded_ = false;
  } else if (!watcher_) {
    silentSince_ = Clock::now();
    watcher_.emplace(localMember_, store_, std::bind_front(&SpareWait::onReport, this));
  } else if (hasEnded_) {
    throw WorldEnded("ended while this process waited as a spare");
  } else if (Clock::now() >= later(silentSince_, silenceTimeout_)) {
    throw WorldEnded(
        concat("counts as ended while this process waited as a spare: none of its "
               "members has answered for ",
               describe(silenceTimeout_)));
  }
}

// A store that fails has no later view to show, and often ends together with the members.
void SpareWait::onReport(const RecordWatcher::Report& report) {
  const MembershipNode& node = membership_.node();
  if (node.hasJoined()) return;
  const ViewPtr view = report.record ? report.record->view : nullptr;
  const bool isOwnWorld = view && view->config.generation == node.view()->config.generation;
  if (isOwnWorld && (report.alive || view->epoch > node.view()->epoch)) {
    silentSince_ = Clock::now();
    return follow(view);
  }
  hasEnded_ = hasEnded_ || node.areAllMembersDead();
}

}  // namespace multiworld::rendezvous
