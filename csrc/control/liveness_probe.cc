#include "control/liveness_probe.h"

#include <algorithm>
#include <condition_variable>
#include <list>
#include <memory>

#include "base/timing.h"
#include "net/dialer.h"

namespace multiworld::control {

// One probe of a view. Everything here needs the loop's lock.
//
// Few members are dialed at first, since mostly the first one answers. More are dialed at once as
// the probe goes on, so that the silent ones are waited for together.
class LivenessProbe::Run {
 public:
  Run(const LivenessProbe& probe, const View& view, bool remembersSilence)
      : probe_(probe), remaining_(view.members), remembersSilence_(remembersSilence) {}

  Run(Run&&) = delete;

  // If the probe has no result, the silence so far counts towards later probes.
  ~Run() {
    if (result_ == Result::kAlive) return;
    for (const Dial& dial : dials_) {
      if (!dial.answered) runLogged([&] { noteSilence(dial.member, dial.since); });
    }
  }

  // Returns nullopt if there is no result by `limit`. The call may then be repeated.
  std::optional<Result> advance(EventLoop::Lock& lock, Time limit) {
    for (;;) {
      if (!fatalReason_.empty()) throw JoinError("a live world of this name " + fatalReason_);
      if (result_ == Result::kAlive) return result_;
      dials_.remove_if([this](const Dial& dial) { return dial.answered || expire(dial); });
      while (!remaining_.empty() && dials_.size() < width_) dialNext();
      if (dials_.empty()) return result_;
      if (Clock::now() >= limit) {
        width_ = kMaxWidth;
        return std::nullopt;
      }
      Time wake = limit;
      for (const Dial& dial : dials_) wake = std::min(wake, dial.deadline);
      answered_.wait_until(lock, wake);
    }
  }

 private:
  static constexpr size_t kMaxWidth = 64;

  struct Dial {
    const MemberInfo& member;
    Time since;
    Time deadline;
    bool answered = false;
    std::unique_ptr<net::Dialer> dialer{};
  };

  net::Hello helloTo(const MemberInfo& member) const {
    net::Hello hello = probe_.hello_;
    hello.to = member.id;
    return hello;
  }

  void dialNext() {
    const MemberInfo& member = remaining_.front();
    remaining_ = remaining_.subspan(1);
    const Time now = Clock::now();
    const Time since = probe_.plane_.silentProcesses.silentSince(member).value_or(now);
    const Time end = since == SilentProcesses::kUnreachable ? now : later(since, probe_.timeout_);
    Dial& dial = dials_.emplace_back(Dial{member, since, std::max(end, now + kMinProbeTimeout)});
    dial.dialer = std::make_unique<net::Dialer>(
        probe_.plane_.loop, Address::parse(member.ip, member.port), helloTo(member), probe_.key_,
        [this, &dial](const net::Dialer::Result& answer) { onAnswer(dial, answer); });
  }

  void onAnswer(Dial& dial, const net::Dialer::Result& answer) {
    dial.answered = true;
    width_ = std::min(width_ + 1, kMaxWidth);
    answered_.notify_all();
    if (answer.status == net::HandshakeStatus::kUnreachable) {
      if (answer.nobodyListens) return;
      // The network may take seconds to report a missing host, and no later probe should wait for
      // it.
      result_ = std::max(result_, Result::kNoAnswer);
      noteSilence(dial.member, SilentProcesses::kUnreachable);
    } else if (answer.status != net::HandshakeStatus::kUnknown) {
      result_ = Result::kAlive;
      fatalReason_ = net::Dialer::fatalReason(answer);
    }
  }

  bool expire(const Dial& dial) {
    if (Clock::now() < dial.deadline) return false;
    result_ = std::max(result_, Result::kNoAnswer);
    noteSilence(dial.member, dial.since);
    return true;
  }

  void noteSilence(const MemberInfo& member, Time since) {
    if (!remembersSilence_) return;
    probe_.plane_.silentProcesses.add(member, since, probe_.timeout_, helloTo(member), probe_.key_);
  }

  const LivenessProbe& probe_;
  std::span<const MemberInfo> remaining_;
  const bool remembersSilence_;
  std::list<Dial> dials_;
  size_t width_ = 4;
  Result result_ = Result::kAllGone;
  std::string fatalReason_;
  std::condition_variable answered_;
};

std::optional<bool> LivenessProbe::isAnyAlive(const View& view,
                                              const std::function<bool()>& isObsolete) const {
  auto lock = plane_.loop.lock();
  Run run(*this, view, true);
  for (;;) {
    if (const auto result = run.advance(lock, deadlineIn(kMaxStorePollInterval))) {
      return result == Result::kAlive;
    }
    const Subscription relock([&lock] { lock.lock(); });
    lock.unlock();
    if (isObsolete()) return std::nullopt;
  }
}

// A member that leaves must leave nothing behind, so this starts no dial that outlasts it.
bool LivenessProbe::areAllGone(const View& view) const {
  auto lock = plane_.loop.lock();
  Run run(*this, view, false);
  for (;;) {
    if (const auto result = run.advance(lock, deadlineIn(kMaxStorePollInterval))) {
      return result == Result::kAllGone;
    }
  }
}

}  // namespace multiworld::control
