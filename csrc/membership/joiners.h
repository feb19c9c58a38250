#pragma once

// The newcomers that have asked one member to admit them.
//
// Those that are bound by a max_size are admitted in a fixed order, and are spares while there is
// no room for them. A spare may wait for days, and its heartbeats show a freeze only after a whole
// timeout. So a member polls them whenever it calls regroup(), and one that does not answer in time
// is passed over.

#include <cstdint>
#include <map>
#include <vector>

#include "base/clock.h"
#include "membership/view.h"

namespace multiworld {

// What a newcomer says about its admission.
struct JoinTerms {
  // It is admitted only into a view of at most this size, or of any size if this is 0. A member
  // replaces it with the world's max_size, if there is one.
  int maxSize = 0;
  // The lowest is admitted first. The processes of one replica wait in different worlds with the
  // same number, so that those worlds choose the same replica.
  uint64_t order = 0;

  bool isBound() const { return maxSize > 0; }
  bool hasRoomBeside(int members) const { return members < (isBound() ? maxSize : kMaxMembers); }

  void write(Writer& out) const { out.put(maxSize, order); }
  static JoinTerms read(Reader& in) { return {readMaxSize(in, 1), in.get<uint64_t>()}; }
  bool operator==(const JoinTerms&) const = default;
};

struct Joiner {
  enum class State : uint8_t {
    kAnswered,  // It has sent a join request since the last poll.
    kPolled,    // It still has time to answer.
    kSilent,    // It has not answered in time. It does not count until it does.
    kCount,
  };

  MemberInfo info{};
  JoinTerms terms{};
  State state{};

  // Newcomers that no max_size binds come first, and are equal to each other.
  bool precedes(const Joiner& other) const;

  void write(Writer& out) const;
  static Joiner read(Reader& in);
  bool operator==(const Joiner&) const = default;
};

// The methods that return a bool say whether they have changed anything.
class JoinerQueue {
 public:
  // Records a join request, which also answers a poll.
  bool onRequest(const MemberInfo& info, const JoinTerms& terms);
  bool erase(MemberId id) { return joiners_.erase(id) > 0; }

  // Erases the newcomers that `view` has admitted.
  void eraseMembers(const View& view);

  // Gives the bound newcomers until `deadline` to answer. A silent one gets no more time.
  void poll(Time deadline);

  // Marks the newcomers whose time is up as silent. Call this at nextExpiry().
  bool expire(Time now);
  Time nextExpiry() const;

  bool contains(MemberId id) const { return joiners_.contains(id); }
  bool empty() const { return joiners_.empty(); }
  bool isFull() const { return joiners_.size() >= kMaxMembers; }

  // By id, with the silent ones.
  std::vector<Joiner> all() const;

  // In the order of admission, without the silent ones.
  std::vector<Joiner> responsive() const;

  // The responsive newcomers for which there is no room beside this many members, in order.
  std::vector<Joiner> spares(int members) const;

 private:
  struct Entry {
    Joiner joiner;
    Time deadline = kNever;  // Set in the state kPolled.
  };

  std::map<MemberId, Entry> joiners_;
};

}  // namespace multiworld
