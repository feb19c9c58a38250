#include "control/link_connector.h"

#include <algorithm>
#include <bit>

#include "base/timing.h"

namespace multiworld::control {
namespace {

// A link's shared memory is a page of counters and two rings. Larger rings need fewer wake-ups, but
// memory grows with worlds times peers, so they shrink as a host fills up.
constexpr size_t kPage = 4 * kKiB;
constexpr size_t kSmallestRing = 64 * kKiB;
constexpr size_t kLargestRing = 512 * kKiB;
constexpr size_t kRingBudget = 4 * kMiB;

uint32_t sharedBytesFor(const View& view, uint64_t host) {
  const auto local = static_cast<size_t>(std::ranges::count(view.members, host, &MemberInfo::host));
  return kPage + 2 * std::clamp(std::bit_floor(kRingBudget / local), kSmallestRing, kLargestRing);
}

bool isValidSharedSize(size_t bytes) {
  return bytes >= kPage + 2 * kSmallestRing && bytes <= kPage + 2 * kLargestRing &&
         std::has_single_bit(bytes - kPage);
}

}  // namespace

LinkConnector::LinkConnector(LocalMember& localMember, const View& view, int rank,
                             Handlers handlers)
    : localMember_(localMember), view_(view), rank_(rank), handlers_(std::move(handlers)) {
  incoming_ = localMember_.takeLinks(
      view_.epoch, [this](net::IncomingConnection incoming) { onIncoming(std::move(incoming)); });
}

void LinkConnector::open(int peer, Lane lane) {
  const Id id(peer, lane);
  Slot& slot = slots_[id];
  if (slot.stage != Stage::kNone) return;
  // Had it sent anything before it left, the link would be open already.
  if (slot.departed) return settle({peer, lane});

  slot.stage = Stage::kDialing;
  slot.deadline =
      localMember_.plane().loop.after(localMember_.heartbeatTimeout(), [this, id] { onSlow(id); });
  const MemberInfo& own = localMember_.info();
  const MemberInfo& other = view_.members[peer];
  dial(id, own.sharesMemory && other.sharesMemory && own.host == other.host);
}

void LinkConnector::departed(int peer) {
  for (const Lane lane : {Lane::kCollectives, Lane::kMessages}) {
    Slot& slot = slots_[{peer, lane}];
    slot.departed = true;
    if (slot.stage == Stage::kYielded) settle({peer, lane});
  }
}

void LinkConnector::dial(Id id, bool shared) {
  Slot& slot = slots_.at(id);
  const MemberInfo& other = view_.members[id.first];
  net::Hello hello = localMember_.hello(net::Purpose::kLink, other.id, view_.epoch);
  hello.lane = static_cast<uint8_t>(id.second);

  Fd file;
  slot.memory = {};
  if (shared) {
    try {
      const uint32_t size = sharedBytesFor(view_, other.host);
      file = SharedMemory::allocate(size);
      slot.memory = SharedMemory::map(file, size);
      hello.sharedBytes = size;
    } catch (const std::runtime_error& error) {
      warnOfNoSharedMemory(error.what());
      file.reset();
    }
  }
  try {
    slot.dial = std::make_unique<net::Dialer>(
        localMember_.plane().loop,
        slot.memory ? localAddressOf(other.process) : Address::parse(other.ip, other.port),
        std::move(hello), localMember_.key(),
        [this, id](net::Dialer::Result result) { onDialed(id, std::move(result)); },
        std::move(file));
  } catch (const std::runtime_error& error) {
    handlers_.onError(error.what());
  }
}

void LinkConnector::onDialed(Id id, net::Dialer::Result result) {
  Slot& slot = slots_.at(id);
  slot.dial.reset();
  if (result.status == net::HandshakeStatus::kAccepted) {
    settle({id.first, id.second, result.connection.release(), std::move(slot.memory), true});
  } else if (result.status == net::HandshakeStatus::kCrossed && !slot.departed) {
    slot.stage = Stage::kYielded;
    slot.memory = {};
  } else if (slot.memory) {
    dial(id, false);
  } else {
    giveUp(id, result.why.empty() ? "Refused" : result.why);
  }
}

void LinkConnector::onIncoming(net::IncomingConnection incoming) {
  const net::Hello& hello = incoming.hello();
  LinkEnd end{view_.rankOf(hello.from), static_cast<Lane>(hello.lane)};
  if (end.peer < 0 || end.peer == rank_ || end.lane >= Lane::kCount) {
    return std::move(incoming).refuse(net::HandshakeStatus::kUnknown);
  }
  const Stage stage = slots_[{end.peer, end.lane}].stage;
  if (rank_ < end.peer && (stage == Stage::kDialing || stage == Stage::kDialed)) {
    return std::move(incoming).refuse(net::HandshakeStatus::kCrossed);
  }
  if (stage == Stage::kDialed || stage == Stage::kSettled) {
    return std::move(incoming).refuse(net::HandshakeStatus::kUnknown);
  }
  if (hello.sharedBytes != 0) {
    try {
      if (!isValidSharedSize(hello.sharedBytes)) throw ProtocolError("a ring has a bad size");
      end.memory = SharedMemory::map(incoming.takePassed(), hello.sharedBytes);
    } catch (const std::runtime_error& error) {
      warnOfNoSharedMemory(error.what());
      return std::move(incoming).refuse(net::HandshakeStatus::kNoMemory);
    }
  }
  end.socket = std::move(incoming).accept().release();
  settle(std::move(end));
}

// The heartbeats find a frozen peer. This is for a process that cannot accept the peer's dial, and
// then for a path that drops only new connections.
void LinkConnector::onSlow(Id id) {
  ControlPlane& plane = localMember_.plane();
  const std::string shortage = plane.listener.shortage();
  if (!shortage.empty()) return handlers_.onError(shortage);
  slots_.at(id).deadline = plane.loop.after(kLinkTimeout, [this, id] { giveUp(id, "No answer"); });
}

void LinkConnector::giveUp(Id id, const std::string& why) {
  settle({id.first, id.second});
  handlers_.onUnreachable(id.first, why);
}

void LinkConnector::settle(LinkEnd end) {
  slots_.at({end.peer, end.lane}) = {
      end.dialed ? Stage::kDialed : Stage::kSettled, false, {}, {}, {}};
  handlers_.onLink(std::move(end));
}

}  // namespace multiworld::control
