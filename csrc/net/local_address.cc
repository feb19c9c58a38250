// The first of these that applies gives the address:
//
//   1. The interface that a variable names, with its IPv4 address if it has both kinds. Gloo's and
//      NCCL's variables are skipped if they match no interface that is up, and for a HashStore. The
//      join may still correct NCCL's choice, and loopback where a "^" pattern leaves nothing else.
//   2. MULTIWORLD_ADVERTISE, if that is an address of this host.
//   3. The local end of the route to a TCP store or to etcd.
//   4. Loopback, for a HashStore.
//   5. The address of the host's name.
//
// A world cannot leave loopback once it has formed. So join_world does not start there if the
// store's host is a wildcard, or a name other than localhost: those are meant for other hosts too.

#include "net/local_address.h"

#include <algorithm>
#include <memory>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "base/timing.h"
#include "io/address.h"
#include "io/interfaces.h"

namespace multiworld::net {
namespace {

// Runs a DNS lookup on its own thread, because the resolver ignores deadlines and Ctrl-C.
std::string lookUpWithin(const LookupLimit& limit, const std::string& what,
                         std::function<std::string()> lookUp) {
  const auto ip = std::make_shared<std::string>();
  const Time deadline = std::max(limit.deadline, deadlineIn(kMinLookupTimeout));
  if (runUntil(deadline, limit.interrupt, "mw-store",
               [ip, lookUp = std::move(lookUp)] { *ip = lookUp(); })) {
    return *ip;
  }
  throw JoinError(concat("the join timed out; DNS did not answer for ", what));
}

// Calls `attempt` until it returns true. `problem` is a clause that says what is missing until
// then.
void retryWithin(const LookupLimit& limit, const std::string& problem,
                 const std::function<bool()>& attempt) {
  const Time start = Clock::now();
  for (Duration nextLog = kFirstJoinLogDelay; !attempt();) {
    const Time now = Clock::now();
    if (now >= limit.deadline) throw JoinError("the join timed out; " + problem);
    if (now >= start + nextLog) {
      logLine(nextLog < kJoinWarningDelay ? LogLevel::kInfo : LogLevel::kWarning,
              concat("world ", quote(limit.world), " is still joining after ", describe(nextLog),
                     "; ", problem));
      nextLog *= 2;
    }
    const Duration pause = std::clamp((now - start) / 10, kInterruptPeriod, kMaxLookupInterval);
    for (const Time next = std::min(limit.deadline, now + pause); Clock::now() < next;) {
      std::this_thread::sleep_until(std::min(next, deadlineIn(kInterruptPeriod)));
      if (limit.interrupt) limit.interrupt();
    }
  }
}

std::string describeStoreHosts(const StoreLocation& store) {
  std::string names;
  for (const std::string& host : store.hosts) names += (names.empty() ? "" : " or ") + quote(host);
  return "the store's host " + names;
}

// The route to the first host that is not on loopback, if there is one. Empty if none has a route.
std::string routeToStore(const StoreLocation& store, const LookupLimit& limit) {
  const auto lookUp = [hosts = store.hosts] {
    std::string route;
    for (const std::string& host : hosts) {
      if (const auto ips = ipsTowards(host); !ips.empty()) route = ips.front();
      if (!route.empty() && !isLoopback(route)) break;
    }
    return route;
  };
  const auto isNumeric = [](const std::string& host) {
    return Address::parse(host, 0).has_value();
  };
  if (std::ranges::all_of(store.hosts, isNumeric)) return lookUp();
  return lookUpWithin(limit, describeStoreHosts(store), lookUp);
}

std::string awaitRouteToStore(const StoreLocation& store, const LookupLimit& limit) {
  std::string ip;
  retryWithin(limit, describeStoreHosts(store) + " is unknown or has no route",
              [&] { return !(ip = routeToStore(store, limit)).empty(); });
  return ip;
}

struct NamedInterfaces {
  std::vector<Interface> selected{};  // They all have an address.
  std::string source{};
  bool isGuess = false;  // The variable does not say that peers can reach them.
};

// Loopback is all that an exclusion leaves while the other interfaces have no address yet.
bool isLeftOver(const Interface& interface, const std::string& pattern) {
  return pattern.starts_with('^') && isLoopback(interface.ip);
}

NamedInterfaces namedInterfaces(const NetworkSettings& settings, const StoreLocation& store,
                                const LookupLimit& limit) {
  std::vector<Interface> selected;
  if (!settings.interface.empty()) {
    const std::vector<Interface> all = listInterfaces();
    selected = selectInterfaces(all, settings.interface);
    const std::string problem = describeNoInterface(all, settings.interface);
    if (selected.empty()) throw std::invalid_argument(problem);
    if (selected.front().ip.empty()) {  // It exists, so it may be about to get its address.
      retryWithin(limit, problem, [&] {
        selected = selectInterfaces(listInterfaces(), settings.interface);
        return !selected.empty() && !selected.front().ip.empty();
      });
    }
    return {selected, "MULTIWORLD_SOCKET_IFNAME=" + printable(settings.interface),
            isLeftOver(selected.front(), settings.interface)};
  }
  if (store.isInProcess) return {};  // No other process can join, so loopback is enough.
  // A variable that is meant for another library may well name an interface that this host lacks.
  for (const auto& [variable, pattern] : settings.borrowedInterfaces) {
    selected = selectInterfaces(listInterfaces(), pattern);
    if (selected.empty() || selected.front().ip.empty()) continue;
    // Gloo ignores NCCL's variable, so a job may work although that names a host-local interface.
    const bool isGuess = variable == "NCCL_SOCKET_IFNAME" || isLeftOver(selected.front(), pattern);
    if (isGuess && isLoopback(selected.front().ip)) continue;
    return {selected, concat(variable, "=", printable(pattern)), isGuess};
  }
  return {};
}

std::string awaitAdvertisedIp(const std::string& host, const LookupLimit& limit) {
  const std::string what = concat("the host ", quote(host), " of MULTIWORLD_ADVERTISE");
  std::string ip;
  retryWithin(limit, what + " is unknown", [&] {
    ip = lookUpWithin(limit, what, [host] {
      const std::vector<Address> found = Address::resolve(host, 0);
      const auto isRoutable = [](const Address& address) { return !isLoopback(address.ip()); };
      const auto routable = std::ranges::find_if(found, isRoutable);
      if (routable != found.end()) return routable->ip();
      return found.empty() ? std::string() : found.front().ip();
    });
    return !ip.empty();
  });
  if (Address::parse(ip, 0).value_or(Address()).isWildcard()) {
    throw std::invalid_argument(what + " is no address that a peer could connect to");
  }
  if (isLoopback(ip) && !Address::parse(host, 0) && !isLoopbackName(host)) {
    throw std::invalid_argument(concat(what, " means ", ip,
                                       " here, which no other host can reach. ",
                                       "Give an IP address instead"));
  }
  return ip;
}

LocalAddress guessAddress(const StoreLocation& store, const LookupLimit& limit) {
  if (store.isInProcess) return {"127.0.0.1", "a store inside this process"};
  if (!store.hosts.empty()) {
    return {awaitRouteToStore(store, limit),
            "the route to " + describeStoreHosts(store),
            false,
            {.isGuess = true}};
  }
  const std::string ip = lookUpWithin(limit, "this host's name", [] {
    const std::vector<std::string> ips = ipsTowards(hostName());
    return ips.empty() ? "127.0.0.1" : ips.front();
  });
  // This is Gloo's choice too, so only loopback leaves anything to correct.
  return {ip, "this host's name", false, {.isGuess = isLoopback(ip)}};
}

// Where connections to the advertised address are most likely to arrive.
LocalAddress addressBehind(const std::string& advertised, const StoreLocation& store,
                           const LookupLimit& limit) {
  if (isOwnIp(advertised)) return {advertised, "MULTIWORLD_ADVERTISE"};
  LocalAddress guess = guessAddress(store, limit);
  const std::vector<std::string> outward = ipsTowards(advertised);
  if (!isLoopback(guess.ip) || outward.empty()) return guess;
  return {outward.front(), "the route to MULTIWORLD_ADVERTISE"};
}

// Whether `host` reads as an address for other hosts too, even if its route is loopback here.
bool isPublicHost(const std::string& host) {
  const auto address = Address::parse(host, 0);
  return address ? address->isWildcard() : !isLoopbackName(host);
}

}  // namespace

std::string hostNameIp(const LookupLimit& limit) {
  return lookUpWithin(limit, "this host's name", [] {
    const std::vector<std::string> ips = ipsTowards(hostName());
    const auto routable = std::ranges::find_if_not(ips, isLoopback);
    return routable == ips.end() ? std::string() : *routable;
  });
}

std::string outwardIp(const LookupLimit& limit) {
  if (std::string ip = hostNameIp(limit); !ip.empty()) return ip;
  const std::vector<Interface> others =
      selectInterfaces(listInterfaces(), "^lo,docker,br-,virbr,cni,veth");
  return others.empty() ? "" : others.front().ip;
}

LocalAddress chooseLocalAddress(const NetworkSettings& settings, const StoreLocation& store,
                                const LookupLimit& limit) {
  const auto [interfaces, variable, isGuess] = namedInterfaces(settings, store, limit);
  const std::string advertised =
      settings.advertisedHost.empty() ? "" : awaitAdvertisedIp(settings.advertisedHost, limit);

  LocalAddress chosen;
  std::string route;
  if (!interfaces.empty()) {
    const bool isBorrowed = settings.interface.empty();
    chosen = {
        interfaces.front().ip, variable, !isGuess, {.isGuess = isGuess && !store.isInProcess}};
    if (!store.hosts.empty() && (interfaces.size() > 1 || isBorrowed || isGuess)) {
      route = awaitRouteToStore(store, limit);
      if (std::ranges::count(interfaces, route, &Interface::ip) > 0) chosen.ip = route;
    }
    chosen.overridesLoopback = isBorrowed && isLoopback(route) && !isLoopback(chosen.ip);
  } else {
    chosen =
        advertised.empty() ? guessAddress(store, limit) : addressBehind(advertised, store, limit);
  }

  PortRange ports = settings.ports;
  if (ports.first == 0) ports.first = ports.last = settings.advertisedPort;
  if (ports.first != ports.last) ports.reserved = store.port;
  chosen.listen = {ports, advertised, settings.advertisedPort,
                   chosen.listen.isGuess && advertised.empty(), route};
  chosen.listen.isStorePublic = chosen.listen.isGuess && interfaces.empty() &&
                                isLoopback(chosen.ip) &&
                                std::ranges::any_of(store.hosts, isPublicHost);
  return chosen;
}

}  // namespace multiworld::net
