#include "control/liveness_probe.h"

#include <algorithm>
#include <condition_variable>
#include <memory>

#include "net/dialer.h"

namespace multiworld::control {

LivenessProbe::Finding LivenessProbe::take(const View& view) const {
  constexpr size_t kFirstBatch = 4;
  constexpr size_t kLargestBatch = 64;
  Finding finding = Finding::kAllGone;
  std::string objection;
  std::condition_variable answered;
  auto lock = loop_.lock();

  std::span<const MemberInfo> unasked = view.members;
  for (size_t batch = kFirstBatch; !unasked.empty(); batch = std::min(4 * batch, kLargestBatch)) {
    size_t pending = std::min(batch, unasked.size());
    std::vector<std::unique_ptr<net::Dialer>> dials;
    for (const MemberInfo& member : unasked.first(pending)) {
      net::Hello hello = hello_;
      hello.to = member.id;
      dials.push_back(std::make_unique<net::Dialer>(
          loop_, Address::parse(member.ip, member.port), hello, key_,
          [&](net::Dialer::Result result) {
            if (result.status == net::HandshakeStatus::kUnreachable) {
              if (!result.nobodyListens) finding = std::max(finding, Finding::kNoAnswer);
            } else if (result.status != net::HandshakeStatus::kUnknown) {
              finding = Finding::kAlive;
              objection = net::Dialer::objection(result);
            }
            --pending;
            answered.notify_all();
          }));
    }
    unasked = unasked.subspan(pending);
    answered.wait_until(lock, deadlineIn(timeout_),
                        [&] { return pending == 0 || finding == Finding::kAlive; });
    if (!objection.empty()) throw JoinError("a live world of this name " + objection);
    if (finding == Finding::kAlive) break;
    if (pending > 0) finding = Finding::kNoAnswer;
  }
  return finding;
}

}  // namespace multiworld::control
