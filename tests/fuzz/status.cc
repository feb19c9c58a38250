// The target for the reports that `multiworld status --live` reads.

#include <algorithm>

#include "base/timing.h"
#include "control/status_report.h"
#include "target.h"

namespace multiworld::fuzz {
namespace {

using control::StatusReport;

Inputs reports() {
  StatusReport report{1s, true, 7, 4, 120, true, Failure{Cause::kSilent, {2}, "it is silent"}, 2s};
  report.departed = {3};
  report.groups = {{"w", 9, {}, {{control::Wait::Kind::kCollective, "barrier()", 9, {1}, 3s}}},
                   {"w/0,1", 2, {0, 1}, {}, {{1, 0.5}}}};
  report.outsideWaits = {{"other", "regroup()", "host:1", 4s}};
  report.departures = {{{.id = 5, .label = "host:2"}, 6, 4, Cause::kExited, "it exited", 5s}};
  return {report.encode(), StatusReport{1s}.encode()};
}

const Target kStatus("status", reports, [](std::string_view input) {
  StatusReport report;
  try {
    report = StatusReport::decode(input);
  } catch (const ProtocolError&) {
    return;
  }
  // The command indexes its list of members with these ranks, and prints the text.
  const auto isMember = [&report](int rank) { return rank >= 0 && rank < report.size; };
  MULTIWORLD_ASSERT(std::ranges::all_of(report.departed, isMember));
  MULTIWORLD_ASSERT(!report.failure || std::ranges::all_of(report.failure->ranks, isMember));
  for (const StatusReport::Group& group : report.groups) {
    MULTIWORLD_ASSERT(std::ranges::all_of(group.shares, isMember, &control::WaitLog::Share::rank));
    for (const StatusReport::OpenWait& wait : group.waits) {
      MULTIWORLD_ASSERT(std::ranges::all_of(wait.peers, isMember) && wait.age >= Duration::zero());
      MULTIWORLD_ASSERT(wait.operation.find_first_of("\n\r\x1b") == std::string::npos);
    }
  }
  StatusReport::decode(report.encode());
});

}  // namespace
}  // namespace multiworld::fuzz
