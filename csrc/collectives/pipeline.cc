// Each piece (see partition.h) goes from host to host in its lane. On each host the lane's rank,
// the *carrier*, takes the piece in one step and passes it on `window` steps later:
//
//   kind                     hops             takes                       passes it on to
//   reduce_scatter, reduce   hosts - 1        it, reduced with the input  the next host, or at the
//                                             of each rank of the host    end its owner
//   all_gather, broadcast    hosts - 1        a copy, at first from its   the next host, and each
//                                             owner                       rank of the host
//   all_reduce               2 * (hosts - 1)  one way, then the other
//
// So each byte crosses each link between hosts at most once, or twice in an all_reduce. No step
// depends on the window - 1 steps before it. They overlap, which keeps the network busy while the
// host works on other pieces.

#include "collectives/pipeline.h"

#include <algorithm>
#include <array>
#include <memory>

#include "collectives/topology.h"

namespace multiworld::collectives {
namespace {

// A fragment's stay on this host.
struct Visit {
  Fragment fragment;
  int hop = 0;      // How many hops it has made.
  size_t time = 0;  // The step in which the carrier takes it.
};

struct Transfers {
  std::vector<Send> sends;
  std::vector<Receive> receives;
};

class Pipeline {
 public:
  Pipeline(const Call& call, Team team, const Reducer& reducer, PipelineLimits limits)
      : topology_(*team.topology),
        rank_(team.rank),
        host_(topology_.hostOf(rank_)),
        local_(topology_.ranksOn(host_)),
        reducer_(reducer),
        reduces_(call.kind != Kind::kAllGather && call.kind != Kind::kBroadcast),
        spreads_(call.kind != Kind::kReduceScatter && call.kind != Kind::kReduce),
        resultHop_(reduces_ ? topology_.hosts() - 1 : 0),
        lastHop_(resultHop_ + (spreads_ ? topology_.hosts() - 1 : 0)),
        growth_(reduces_ ? reducer.kernels.partialSize / reducer.kernels.size : 1),
        partition_(call, team, growth_, limits) {}

  size_t window() const { return partition_.window(); }

  size_t steps() const {
    if (partition_.onlyOrigin() >= 0) return partition_.pieces() + window();
    return partition_.pieces() * lastHop_ + 2 * window();
  }

  // Both ends of a link list its transfers in the same order, since they make the same visits.
  void plan(size_t time, Transfers& out) {
    out.sends.clear();
    out.receives.clear();
    if (time >= window()) {
      for (const Visit& visit : visitsAt(time - window())) passOn(visit, out);
    }
    for (const Visit& visit : visitsAt(time)) {
      if (reduces_ && visit.hop <= resultHop_) {
        takeReduced(visit, out);
      } else {
        takeCopy(visit, out);
      }
    }
  }

 private:
  // With a stream per host, a window of pieces from each stream makes all its hops, one hop per
  // window of steps. The next pieces start in the same steps in which those arrive for good.
  std::vector<Visit> visitsAt(size_t time) const {
    std::vector<Visit> visits;
    const auto add = [&](size_t piece, int hop) {
      if (piece >= partition_.pieces()) return;
      for (const Fragment& each : partition_.fragments(topology_.hostAfter(host_, -hop), piece)) {
        visits.push_back({each, hop, time});
      }
    };
    if (const int origin = partition_.onlyOrigin(); origin >= 0) {
      add(time, topology_.hostAfter(host_, -origin));
      return visits;
    }
    const auto hop = static_cast<int>(time / window() % lastHop_);
    const size_t piece = time / window() / lastHop_ * window() + time % window();
    add(piece, hop);
    if (hop == 0 && piece >= window()) add(piece - window(), lastHop_);
    return visits;
  }

  std::span<const int> ranksAt(int distance) const {
    return topology_.ranksOn(topology_.hostAfter(host_, distance));
  }

  // Whether the host at `distance` passes on a partial result, which may be wider than the data, if
  // a fragment has made `hop` hops to get there. A host of one rank starts with that rank's input.
  bool sendsPartial(int distance, int hop) const {
    return hop < resultHop_ && (hop > 0 || ranksAt(distance).size() > 1);
  }

  // A visit's memory is in use from its step until the step that passes it on has ended, which is
  // two windows later at most. A step has visits at their origin and visits on one other hop.
  std::byte* scratchFor(const Visit& visit) {
    const size_t slots = 2 * window();
    const size_t slotBytes = partition_.pieceBytes() * growth_;
    std::unique_ptr<std::byte[]>& scratch = scratch_.at(visit.hop == 0 ? 0 : 1);
    if (!scratch) scratch = std::make_unique_for_overwrite<std::byte[]>(slots * slotBytes);
    return &scratch[visit.time % slots * slotBytes + visit.fragment.offset * growth_];
  }

  std::byte* partialOf(const Visit& visit) {
    std::byte* const output = visit.fragment.output;
    return growth_ == 1 && output != nullptr ? output : scratchFor(visit);
  }

  // Without an output, the result overwrites the wider partial result. The kernels go from front to
  // back, so they write only what they have read.
  std::byte* resultOf(const Visit& visit) {
    return visit.fragment.output != nullptr ? visit.fragment.output : scratchFor(visit);
  }

  // The carrier reduces its own input with what the previous host sends, and then with the input of
  // each other local rank, in one chain of receives.
  void takeReduced(const Visit& visit, Transfers& out) {
    const Fragment& fragment = visit.fragment;
    if (const int carrier = local_[fragment.lane]; carrier != rank_) {
      out.sends.push_back({carrier, {fragment.input, fragment.bytes}});
      return;
    }
    const size_t first = out.receives.size();
    const size_t count = local_.size() - (visit.hop == 0 ? 1 : 0);
    const auto append = [&](int peer, bool incomingIsPartial) {
      const size_t index = out.receives.size() - first;
      const bool chained = index > 0;
      const bool toPartial = visit.hop < resultHop_ || index + 1 < count;
      const Kernels& kernels = reducer_.kernels;
      const auto sizeIf = [&](bool partial) {
        return partial ? kernels.partialSize : kernels.size;
      };
      out.receives.push_back(
          {peer,
           toPartial ? partialOf(visit) : resultOf(visit),
           fragment.bytes / kernels.size * sizeIf(incomingIsPartial),
           {.combine = kernels.combine[toPartial ? 1 : 0][chained || incomingIsPartial ? 1 : 0],
            .operand = chained ? partialOf(visit) : fragment.input,
            .incomingSize = sizeIf(incomingIsPartial),
            .operandSize = sizeIf(chained),
            .resultSize = sizeIf(toPartial),
            .incomingFirst = incomingIsPartial,
            .chained = chained,
            .divisor = toPartial ? 1 : reducer_.divisor}});
    };
    if (visit.hop > 0) append(ranksAt(-1)[fragment.lane], sendsPartial(-1, visit.hop - 1));
    for (size_t distance = 1; distance < local_.size(); ++distance) {
      append(local_[(fragment.lane + distance) % local_.size()], false);
    }
  }

  void takeCopy(const Visit& visit, Transfers& out) const {
    const Fragment& fragment = visit.fragment;
    const int carrier = local_[fragment.lane];
    const int source = visit.hop == 0 ? fragment.owner : ranksAt(-1)[fragment.lane];
    if (source == carrier) return;
    if (rank_ == source) out.sends.push_back({carrier, {fragment.input, fragment.bytes}});
    if (rank_ == carrier) out.receives.push_back({source, fragment.output, fragment.bytes});
  }

  // What the carrier holds after it has taken the fragment.
  ConstBytes held(const Visit& visit) {
    const Fragment& fragment = visit.fragment;
    if (sendsPartial(0, visit.hop)) return {partialOf(visit), fragment.bytes * growth_};
    const bool isInput = visit.hop == 0 && (reduces_ || fragment.owner == rank_);
    return {isInput ? fragment.input : resultOf(visit), fragment.bytes};
  }

  void passOn(const Visit& visit, Transfers& out) {
    const Fragment& fragment = visit.fragment;
    const int carrier = local_[fragment.lane];
    const auto wants = [&](int rank) {
      if (visit.hop < resultHop_ || rank == carrier) return false;
      return spreads_ ? rank != fragment.owner : rank == fragment.owner;
    };
    if (wants(rank_)) out.receives.push_back({carrier, fragment.output, fragment.bytes});
    if (carrier != rank_) return;
    const ConstBytes data = held(visit);
    if (visit.hop < lastHop_) out.sends.push_back({ranksAt(1)[fragment.lane], data});
    for (size_t distance = 1; distance < local_.size(); ++distance) {
      const int peer = local_[(fragment.lane + distance) % local_.size()];
      if (wants(peer)) out.sends.push_back({peer, data});
    }
  }

  const Topology& topology_;
  const int rank_;
  const int host_;
  const std::span<const int> local_;
  const Reducer reducer_;
  const bool reduces_;
  const bool spreads_;   // Every rank gets the result.
  const int resultHop_;  // After this many hops, a fragment holds its final value.
  const int lastHop_;
  const size_t growth_;
  const Partition partition_;
  std::array<std::unique_ptr<std::byte[]>, 2> scratch_;  // For hop 0, and for the others.
};

Schedule pipelineSteps(const Call& call, Team team, Reducer reducer, PipelineLimits limits) {
  Pipeline planner(call, team, reducer, limits);
  std::vector<Transfers> open(planner.window());
  const size_t steps = planner.steps();

  // An all_gather copies this rank's input to its output, a share in each step.
  const bool copies = call.kind == Kind::kAllGather;
  const Bytes copyFrom = copies ? call.own : Bytes();
  const Bytes copyTo = copies ? call.received[team.rank] : Bytes();
  const size_t share = shareOf(copyFrom.size(), steps);

  for (size_t time = 0; time < steps; ++time) {
    Transfers& transfers = open[time % open.size()];
    planner.plan(time, transfers);
    co_yield {.sends = transfers.sends,
              .receives = transfers.receives,
              .copyFrom = slice(copyFrom, time * share, share),
              .copyTo = slice(copyTo, time * share, share).data(),
              .overlap = time + 1 < steps ? open.size() - 1 : 0};
  }
}

}  // namespace

Schedule pipeline(const Call& call, Team team, Reducer reducer, PipelineLimits limits) {
  return pipelineSteps(call, team, reducer, limits);
}

}  // namespace multiworld::collectives
