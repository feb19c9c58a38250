#include "rendezvous/peer_check.h"

#include <algorithm>
#include <system_error>

#include "base/text.h"
#include "rendezvous/bootstrap_state.h"

namespace multiworld::rendezvous {
namespace {

// In a larger world, each host dials an evenly spaced sample of the others.
constexpr size_t kMaxTargets = 16;
constexpr size_t kMaxFailureSize = 200;

bool isSameHost(const MemberInfo& one, const MemberInfo& other) {
  return one.host == other.host && one.ip == other.ip;
}

std::vector<MemberInfo> onePerHost(const std::map<int, MemberInfo>& members) {
  std::set<std::pair<uint64_t, std::string>> seen;
  std::vector<MemberInfo> hosts;
  for (const auto& [rank, member] : members) {
    const bool isNew = seen.emplace(member.host, member.ip).second;
    if (isNew && !isLoopback(member.ip)) hosts.push_back(member);
  }
  return hosts;
}

}  // namespace

PeerDials::PeerDials(const control::LocalMember& localMember, std::span<const MemberInfo> targets,
                     Duration timeout, Done done)
    : done_(std::move(done)) {
  EventLoop& loop = localMember.plane().loop;
  try {
    for (const MemberInfo& target : targets) {
      Dial& dial = dials_.emplace_back(Dial{joinHostPort(target.ip, target.port)});
      dial.dialer = std::make_unique<net::Dialer>(
          loop, Address::parse(target.ip, target.port),
          localMember.hello(net::Purpose::kJoin, target.id, 0), localMember.key(),
          [this, &dial](const net::Dialer::Result& result) { onResult(dial, result); });
    }
  } catch (const std::system_error&) {  // A lack of descriptors says nothing about the network.
    dials_.clear();
  }
  timer_ = loop.after(dials_.empty() ? Duration() : timeout, [this] { onTimeout(); });
}

void PeerDials::onResult(Dial& dial, const net::Dialer::Result& result) {
  dial.dialer.reset();
  if (result.status != net::HandshakeStatus::kAccepted &&
      result.status != net::HandshakeStatus::kFormed) {
    const std::string why = result.why.empty() ? "Another process answers" : result.why;
    return finish(concat("cannot reach ", dial.address, " (", why, ")"));
  }
  if (std::ranges::none_of(dials_, [](const Dial& each) { return each.dialer != nullptr; })) {
    finish("");
  }
}

void PeerDials::onTimeout() {
  const auto unanswered = std::ranges::find_if(
      dials_, [](const Dial& dial) { return dial.dialer && dial.dialer->isUnanswered(); });
  finish(unanswered == dials_.end() ? ""
                                    : concat("cannot reach ", unanswered->address, " (No answer)"));
}

void PeerDials::finish(const std::string& failure) {
  dials_.clear();
  timer_ = {};
  std::exchange(done_, nullptr)(failure);
}

bool PeerCheck::isNeeded(const std::map<int, MemberInfo>& members) {
  return onePerHost(members).size() > 1;
}

PeerCheck::PeerCheck(const control::LocalMember& localMember,
                     const std::map<int, MemberInfo>& members, Done done)
    : timeout_(localMember.heartbeatTimeout()),
      hosts_(onePerHost(members)),
      done_(std::move(done)) {
  for (const auto& [rank, member] : members) awaited_.insert(rank);
  ownDials_.emplace(localMember, targetsOf(localMember.info()), timeout_,
                    std::bind_front(&PeerCheck::onResult, this, 0, localMember.mayChangeAddress()));
  // A member that does not reply is frozen. The first epoch will name it.
  timer_ = localMember.plane().loop.at(later(deadlineIn(timeout_), timeout_),
                                       [this] { std::exchange(done_, nullptr)(""); });
}

std::vector<MemberInfo> PeerCheck::targetsOf(const MemberInfo& member) const {
  const size_t count = hosts_.size();
  const auto own = static_cast<size_t>(
      std::ranges::find_if(hosts_, std::bind_front(isSameHost, member)) - hosts_.begin());
  // The other members of a host share its routes, so their dials would add only load.
  if (own < count && hosts_[own].id != member.id) return {};
  const size_t stride = (count + kMaxTargets - 1) / kMaxTargets;
  std::vector<MemberInfo> targets;
  for (size_t distance = 1; distance < count; distance += stride) {
    targets.push_back(hosts_[(own + distance) % count]);
  }
  return targets;
}

std::string PeerCheck::requestFor(const MemberInfo& member) const {
  const std::vector<MemberInfo> targets = targetsOf(member);
  Writer out;
  out.put(BootstrapFrame::kCheckPeers, id_, timeout_.count(), static_cast<uint8_t>(targets.size()));
  for (const MemberInfo& target : targets) out.put(target.id, target.ip, target.port);
  return out.take();
}

std::unique_ptr<PeerDials> PeerCheck::answer(const control::LocalMember& localMember, Reader& in,
                                             bool mayDial,
                                             std::function<void(const std::string&)> send) {
  const auto id = in.get<uint64_t>();
  const Duration timeout(in.get<Duration::rep>());
  std::vector<MemberInfo> targets(in.get<uint8_t>());
  if (timeout < Duration() || targets.size() > kMaxTargets) {
    throw ProtocolError("a request to check peers is malformed");
  }
  for (MemberInfo& target : targets) in.into(target.id, target.ip, target.port);
  if (!mayDial) targets.clear();
  return std::make_unique<PeerDials>(
      localMember, targets, timeout,
      [id, mayChangeAddress = localMember.mayChangeAddress(),
       send = std::move(send)](const std::string& failure) {
        send(encode(BootstrapFrame::kPeersChecked, id, mayChangeAddress,
                    failure.substr(0, kMaxFailureSize)));
      });
}

void PeerCheck::onReply(int rank, Reader& in) {
  uint64_t id = 0;
  bool mayChangeAddress = false;
  std::string failure;
  in.into(id, mayChangeAddress, failure);
  if (id == id_) onResult(rank, mayChangeAddress, printable(failure, kMaxFailureSize));
}

// Every reply is awaited even after a failure. A member that has died cannot be reached either, but
// it never replies, and the root ends the check when its connection closes.
void PeerCheck::onResult(int rank, bool mayChangeAddress, const std::string& failure) {
  if (awaited_.erase(rank) == 0 || !done_) return;
  anyMayChangeAddress_ = anyMayChangeAddress_ || mayChangeAddress;
  if (failure_.empty() && !failure.empty()) failure_ = concat("rank ", rank, " ", failure);
  if (!awaited_.empty()) return;
  timer_ = {};
  std::exchange(done_, nullptr)(anyMayChangeAddress_ ? std::string(failure_) : std::string());
}

}  // namespace multiworld::rendezvous
