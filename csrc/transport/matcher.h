#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "transport/message.h"

namespace multiworld::transport {

// The queues of posted receives and of unexpected messages. Matches them by source and tag, oldest
// first on both sides.
class Matcher {
 public:
  struct Match {
    int source = 0;
    std::shared_ptr<UnexpectedMessage> unexpected;
  };

  // Removes and returns the oldest unexpected message that matches `receive`. If there is none,
  // queues `receive` and returns a null `unexpected`.
  Match post(const MessagePtr& receive);

  // Removes and returns the oldest posted receive that matches, or null.
  MessagePtr match(int source, int tag);

  // Queues a message for which match() found nothing.
  void addUnexpected(int source, std::shared_ptr<UnexpectedMessage> unexpected);

  // Removes `receive`. Returns false if it was not queued.
  bool cancel(const Message& receive);

  // Whether a queued receive names exactly `source`, which may be kAnySource.
  bool awaits(int source) const;

  // The source of each unexpected message with `tag`.
  std::vector<int> sourcesOf(int tag) const;

 private:
  // Keyed by tag, source and sequence number, so that one lookup finds the oldest match.
  template <typename T>
  using Table = std::map<std::tuple<int, int, uint64_t>, T>;

  Table<MessagePtr> receives_;
  Table<std::shared_ptr<UnexpectedMessage>> unexpected_;
  uint64_t nextSequence_ = 0;
};

}  // namespace multiworld::transport
