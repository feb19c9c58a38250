// Bindings for `multiworld status --live`.

#include "control/status_query.h"
#include "python/bindings.h"
#include "world/runtime.h"

namespace multiworld::python {
namespace {

using control::StatusAnswer;
using control::StatusReport;

// A world's name, and a member's id, IP address and port.
using Target = std::tuple<std::string, MemberId, std::string, uint16_t>;

double secondsOf(Duration age) {
  return std::chrono::duration<double>(age).count();
}

py::list listOf(const auto& items, const auto& convert) {
  py::list list;
  for (const auto& item : items) list.append(convert(item));
  return list;
}

py::dict waitToDict(const StatusReport::OpenWait& wait) {
  constexpr std::array kKinds = {"collective", "transfer", "background", "device", "regroup"};
  return py::dict(py::arg("kind") = kKinds.at(static_cast<size_t>(wait.kind)),
                  py::arg("operation") = wait.operation, py::arg("sequence") = wait.sequence,
                  py::arg("peers") = wait.peers, py::arg("seconds") = secondsOf(wait.age));
}

py::dict groupToDict(const StatusReport::Group& group) {
  py::dict shares;
  for (const auto& [rank, fraction] : group.shares) shares[py::int_(rank)] = fraction;
  return py::dict(py::arg("name") = group.name, py::arg("collectives") = group.collectives,
                  py::arg("ranks") = group.ranks,
                  py::arg("waits") = listOf(group.waits, waitToDict), py::arg("shares") = shares);
}

py::dict outsideWaitToDict(const StatusReport::OutsideWait& wait) {
  return py::dict(py::arg("world") = wait.world, py::arg("operation") = wait.operation,
                  py::arg("peer") = wait.peer, py::arg("seconds") = secondsOf(wait.age));
}

py::dict departureToDict(const StatusReport::Departure& gone) {
  return py::dict(py::arg("id") = gone.member.id, py::arg("label") = gone.member.label,
                  py::arg("host") = gone.member.hostName, py::arg("pid") = gone.member.pid,
                  py::arg("epoch") = gone.epoch, py::arg("rank") = gone.rank,
                  py::arg("cause") = gone.cause ? py::cast(nameOf(*gone.cause)) : py::none(),
                  py::arg("detail") = gone.detail, py::arg("seconds_ago") = secondsOf(gone.age));
}

py::dict reportToDict(const StatusReport& report) {
  py::object failure = py::none();
  if (report.failure) {
    failure = py::dict(py::arg("cause") = nameOf(report.failure->cause),
                       py::arg("ranks") = report.failure->ranks,
                       py::arg("detail") = report.failure->detail,
                       py::arg("seconds_ago") = secondsOf(report.failureAge));
  }
  return py::dict(py::arg("idle") = secondsOf(report.idle),
                  py::arg("epoch") = report.isMember ? py::cast(report.epoch) : py::none(),
                  py::arg("size") = report.size, py::arg("step") = report.step,
                  py::arg("busy") = report.isBusy, py::arg("failure") = failure,
                  py::arg("departed") = report.departed,
                  py::arg("groups") = listOf(report.groups, groupToDict),
                  py::arg("outside_waits") = listOf(report.outsideWaits, outsideWaitToDict),
                  py::arg("departures") = listOf(report.departures, departureToDict));
}

py::tuple answerToTuple(const StatusAnswer& answer) {
  constexpr std::array kOutcomes = {"answered", "wrong secret", "exited",    "left",
                                    "frozen",   "no route",     "unreadable"};
  return py::make_tuple(kOutcomes.at(static_cast<size_t>(answer.outcome)), answer.why,
                        answer.report ? py::object(reportToDict(*answer.report)) : py::none());
}

py::list askMembers(const std::vector<Target>& members, const std::string& secret, double timeout) {
  std::vector<control::StatusTarget> targets;
  targets.reserve(members.size());
  for (const auto& [world, id, ip, port] : members) {
    targets.push_back({world, {.id = id, .ip = ip, .port = port}});
  }
  std::optional<ReleasedGil> released(std::in_place);
  const std::vector<StatusAnswer> answers = control::queryStatus(
      Runtime::get().plane.loop, targets, net::keyFor(secret), fromSeconds(timeout), checkSignals);
  released.reset();
  return listOf(answers, answerToTuple);
}

}  // namespace

void bindStatus(py::module_& module) {
  module.def("ask_members", &askMembers);
}

}  // namespace multiworld::python
