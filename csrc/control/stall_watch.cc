#include "control/stall_watch.h"

#include <utility>

#include "base/log.h"
#include "base/text.h"

namespace multiworld::control {

void StallWatch::start(StallLimits limits) {
  limits_ = limits;
  check();
}

void StallWatch::check() {
  timer_ = plane_.loop.after(limits_.period(), [this] { check(); });
  const auto [session, isRegrouping] = status_();
  if (session == nullptr) return;

  // Replicas that average only now and then take many steps between two collectives.
  const std::optional<int64_t> step = session->program().step();
  if (std::exchange(step_, step) != step) detector_.onProgress();

  const int rank = session->rank();
  Activity own{.rank = rank, .called = session->collectivesCalled()};
  if (!isPaused_) own.state = Activity::State::kRunning;
  if (isRegrouping) own.state = Activity::State::kRegrouping;
  const StallDetector::Actions actions = detector_.step(
      limits_, own, session->gossip().activities(), session->status().ended(), Clock::now());

  if (actions.report) session->applyGossip({.activities = {*actions.report}});
  if (actions.hasExpired) {
    const Failure failure{
        Cause::kTimeout,
        {rank},
        concat("rank ", rank, " kept the others waiting for ", describe(limits_.timeout))};
    session->applyGossip({.failure = failure, .inUse = true, .excluded = {rank}});
  }
  if (!actions.awaited.empty()) {
    logLine(LogLevel::kWarning,
            session->view().withLabels(concat("world ", quote(session->world()), " has waited ",
                                              describe(actions.waited), " for ",
                                              describeRanks(actions.awaited))));
  }
}

}  // namespace multiworld::control
