#include "control/silent_processes.h"

#include <algorithm>
#include <system_error>

#include "base/log.h"
#include "base/timing.h"

namespace multiworld::control {

void SilentProcesses::add(const MemberInfo& member, Time since, Duration timeout, net::Hello hello,
                          const net::Key& key) {
  constexpr size_t kMaxEntries = 128;  // Each holds a descriptor.
  const Route route(member.process, member.ip, member.port);
  if (const auto found = entries_.find(route); found != entries_.end()) {
    found->second.since = std::min(found->second.since, since);
  } else if (entries_.size() < kMaxEntries) {
    entries_.emplace(route, Entry{since, Clock::now(), timeout, std::move(hello), key});
    dial(route);
  }
}

std::optional<Time> SilentProcesses::silentSince(const MemberInfo& member) {
  const auto found = entries_.find({member.process, member.ip, member.port});
  if (found == entries_.end()) return std::nullopt;
  found->second.lastUse = Clock::now();
  return found->second.since;
}

void SilentProcesses::dial(const Route& route) {
  Entry& entry = entries_.at(route);
  entry.dialer.reset();
  // Without a dial, nothing shows that the process is still silent.
  const Subscription dropUnlessDialing([&] {
    if (!entry.dialer) entries_.erase(route);
  });
  if (Clock::now() > entry.lastUse + kSilentProcessRetention) return;
  dialAfter(route, std::clamp(entry.timeout, kSilentProcessDialPeriod, kSilentProcessRetention));
  const auto onAnswer = [this, route](const net::Dialer::Result& answer) {
    if (answer.status == net::HandshakeStatus::kUnreachable && !answer.nobodyListens) {
      return dialAfter(route, kSilentProcessDialPeriod);
    }
    entries_.erase(route);
  };
  try {
    entry.dialer =
        std::make_unique<net::Dialer>(loop_, Address::parse(std::get<1>(route), std::get<2>(route)),
                                      entry.hello, entry.key, onAnswer);
  } catch (const std::system_error& error) {
    logLine(LogLevel::kDebug, error.what());
  }
}

void SilentProcesses::dialAfter(const Route& route, Duration delay) {
  entries_.at(route).timer = loop_.after(delay, [this, route] { dial(route); });
}

}  // namespace multiworld::control
