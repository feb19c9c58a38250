#include "control/liveness_probe.h"

#include <algorithm>
#include <condition_variable>
#include <memory>

#include "net/dialer.h"

namespace multiworld::control {

LivenessProbe::Result LivenessProbe::run(const View& view) const {
  constexpr size_t kFirstBatch = 4;
  constexpr size_t kMaxBatch = 64;
  Result outcome = Result::kAllGone;
  std::string fatalReason;
  std::condition_variable answered;
  auto lock = loop_.lock();

  std::span<const MemberInfo> remaining = view.members;
  for (size_t batch = kFirstBatch; !remaining.empty(); batch = std::min(4 * batch, kMaxBatch)) {
    size_t pending = std::min(batch, remaining.size());
    std::vector<std::unique_ptr<net::Dialer>> dialers;
    for (const MemberInfo& member : remaining.first(pending)) {
      net::Hello hello = hello_;
      hello.to = member.id;
      dialers.push_back(std::make_unique<net::Dialer>(
          loop_, Address::parse(member.ip, member.port), hello, key_,
          [&](net::Dialer::Result result) {
            if (result.status == net::HandshakeStatus::kUnreachable) {
              if (!result.nobodyListens) outcome = std::max(outcome, Result::kNoAnswer);
            } else if (result.status != net::HandshakeStatus::kUnknown) {
              outcome = Result::kAlive;
              fatalReason = net::Dialer::fatalReason(result);
            }
            --pending;
            answered.notify_all();
          }));
    }
    remaining = remaining.subspan(pending);
    answered.wait_until(lock, deadlineIn(timeout_),
                        [&] { return pending == 0 || outcome == Result::kAlive; });
    if (!fatalReason.empty()) throw JoinError("a live world of this name " + fatalReason);
    if (outcome == Result::kAlive) break;
    if (pending > 0) outcome = Result::kNoAnswer;
  }
  return outcome;
}

}  // namespace multiworld::control
