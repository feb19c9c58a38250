#include "control/status_report.h"

#include <algorithm>
#include <cmath>

#include "base/text.h"

namespace multiworld::control {
namespace {

constexpr double kShareUnit = 65535;

uint64_t ticksOf(Duration age) {
  return std::max<int64_t>(std::chrono::nanoseconds(age).count(), 0);
}

void writeList(Writer& out, const auto& list, const auto& write) {
  out.put(static_cast<uint32_t>(list.size()));
  for (const auto& item : list) write(out, item);
}

void writeWait(Writer& out, const StatusReport::OpenWait& wait) {
  out.put(wait.kind, wait.operation, wait.sequence, wait.peers, ticksOf(wait.age));
}

void writeShare(Writer& out, const WaitLog::Share& share) {
  out.put(share.rank, static_cast<uint16_t>(std::lround(share.fraction * kShareUnit)));
}

void writeGroup(Writer& out, const StatusReport::Group& group) {
  out.put(group.name, group.collectives, group.ranks);
  writeList(out, group.waits, writeWait);
  writeList(out, group.shares, writeShare);
}

void writeOutsideWait(Writer& out, const StatusReport::OutsideWait& wait) {
  out.put(wait.world, wait.operation, wait.peer, ticksOf(wait.age));
}

void writeDeparture(Writer& out, const StatusReport::Departure& departure) {
  departure.member.write(out);
  out.put(departure.epoch, departure.rank, departure.cause.has_value());
  if (departure.cause) out.put(*departure.cause);
  out.put(departure.detail, ticksOf(departure.age));
}

Duration readAge(Reader& in) {
  const auto ticks = in.get<int64_t>();
  if (ticks < 0) throw ProtocolError("a status has a negative age");
  return std::chrono::nanoseconds(ticks);
}

std::string readText(Reader& in) {
  return printable(in.get<std::string>());
}

int readRank(Reader& in, int size) {
  const int rank = in.get<int>();
  if (rank < 0 || rank >= size) throw ProtocolError("a status has a bad rank");
  return rank;
}

// The list grows with the bytes that are read, so a false count cannot cause a large allocation.
template <typename Item>
std::vector<Item> readList(Reader& in, int size, Item (*read)(Reader&, int)) {
  std::vector<Item> list;
  for (auto count = in.get<uint32_t>(); count > 0; --count) list.push_back(read(in, size));
  return list;
}

// The elements of a braced list are evaluated in order.
StatusReport::OpenWait readWait(Reader& in, int size) {
  return {in.get<Wait::Kind>(), readText(in), in.get<uint64_t>(), readRanks(in, size), readAge(in)};
}

WaitLog::Share readShare(Reader& in, int size) {
  return {readRank(in, size), in.get<uint16_t>() / kShareUnit};
}

StatusReport::Group readGroup(Reader& in, int size) {
  return {readText(in), in.get<uint64_t>(), readRanks(in, size), readList(in, size, readWait),
          readList(in, size, readShare)};
}

StatusReport::OutsideWait readOutsideWait(Reader& in, int /*size*/) {
  return {readText(in), readText(in), readText(in), readAge(in)};
}

StatusReport::Departure readDeparture(Reader& in, int size) {
  StatusReport::Departure departure{MemberInfo::read(in), in.get<uint64_t>(), readRank(in, size)};
  if (in.get<bool>()) departure.cause = in.get<Cause>();
  departure.detail = readText(in);
  departure.age = readAge(in);
  return departure;
}

}  // namespace

std::string StatusReport::encode() const {
  Writer out;
  out.put(ticksOf(idle), isMember);
  if (!isMember) return out.take();
  out.put(epoch, size, step.has_value(), step.value_or(0), isBusy, failure.has_value());
  if (failure) out.put(failure->cause, failure->ranks, failure->detail, ticksOf(failureAge));
  out.put(departed);
  writeList(out, groups, writeGroup);
  writeList(out, outsideWaits, writeOutsideWait);
  writeList(out, departures, writeDeparture);
  return out.take();
}

StatusReport StatusReport::decode(std::string_view bytes) {
  Reader in(bytes);
  StatusReport report{readAge(in), in.get<bool>()};
  if (!report.isMember) return report;
  bool hasStep = false;
  int64_t step = 0;
  in.into(report.epoch, report.size, hasStep, step, report.isBusy);
  if (report.size < 1 || report.size > kMaxMembers) throw ProtocolError("a status has a bad size");
  if (hasStep) report.step = step;
  if (in.get<bool>()) {
    report.failure = Failure{in.get<Cause>(), readRanks(in, report.size), readText(in)};
    report.failureAge = readAge(in);
  }
  report.departed = readRanks(in, report.size);
  report.groups = readList(in, report.size, readGroup);
  report.outsideWaits = readList(in, report.size, readOutsideWait);
  report.departures = readList(in, kMaxMembers, readDeparture);
  return report;
}

}  // namespace multiworld::control
