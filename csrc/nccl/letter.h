#pragma once

// What the NCCL engines of one epoch tell each other, as small messages of the host engine.

#include <climits>
#include <memory>
#include <type_traits>

#include "host/engine.h"

namespace multiworld::nccl {

// Tags that users may not use. The numbers are part of the wire protocol.
enum class Topic : int {  // NOLINT(performance-enum-size): a tag.
  kIntroduction = INT_MIN,
  kUniqueId,
  kCollective,
  kSend,
  kReceive,
  kSendRan,
  kReceiveRan,
  kTally,
  kEnd,
};

static_assert(static_cast<int>(Topic::kEnd) <= transport::kLowestUserTag);

// A message that owns its bytes, so that it may be dropped while it is pending.
template <typename Body>
  requires std::has_unique_object_representations_v<Body>
struct Letter : transport::Message {
  using Ptr = std::shared_ptr<Letter>;

  Letter(bool outgoing, int peer, Topic topic, const Body& content)
      : Message(outgoing, peer, static_cast<int>(topic), DType::kOpaque,
                {reinterpret_cast<std::byte*>(&body), sizeof(Body)}),
        body(content) {}

  static void send(host::Engine& host, int peer, Topic topic, const Body& content) {
    host.post(std::make_shared<Letter>(true, peer, topic, content), kForever);
  }

  // If `peer` leaves without having sent it, the host engine revokes the epoch.
  static Ptr expect(host::Engine& host, int peer, Topic topic) {
    auto letter = std::make_shared<Letter>(false, peer, topic, Body{});
    host.post(letter, kForever);
    return letter;
  }

  bool hasArrived(host::Engine& host) const { return host.poll(*this) && !error(); }

  Body body;
};

}  // namespace multiworld::nccl
