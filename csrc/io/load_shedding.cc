#include "io/load_shedding.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "base/log.h"
#include "base/per_process.h"
#include "base/text.h"
#include "base/timing.h"
#include "io/machine.h"
#include "io/socket.h"

namespace multiworld {
namespace {

// So few connections are no flood, and shedding them would only add a second failure.
constexpr size_t kKeptConnections = 16;

// The server may close a connection at any moment, and another thread may then get its number. So a
// connection is checked and shut down through a duplicate, for which a number is reserved early.
struct Reserve {
  static Fd openUnused() {
    return Fd::tryOpen([] { return eventfd(0, EFD_CLOEXEC); });
  }

  bool isComplete() const { return duplicate && placeholder; }

  void shutDownIfOnPort(int fd, uint16_t port) const {
    if (dup3(fd, duplicate.get(), O_CLOEXEC) < 0) return;
    if (localPortOf(duplicate.get()) == port) shutdown(duplicate.get(), SHUT_RDWR);
    dup3(placeholder.get(), duplicate.get(), O_CLOEXEC);
  }

  Fd duplicate{};
  Fd placeholder{};  // What `duplicate` refers to in between, so that its number is never free.
};

struct Ports {
  std::mutex mutex;  // Fd::tryOpen takes it while shedding, so no Fd may open or close under it.
  std::multiset<uint16_t> allowed;
  Reserve reserve;  // Kept while any port is allowed.
};

struct ServerSockets {
  std::vector<int> listeners;
  std::vector<int> connections;  // In the order of their numbers.
};

// Reading /proc/self/fd would take a descriptor, so this tries every number. All are in use.
ServerSockets findSockets(uint16_t port) {
  ServerSockets found;
  for (int fd = 0, end = static_cast<int>(descriptorLimit()); fd < end; ++fd) {
    if (localPortOf(fd) != port) continue;
    (isListening(fd) ? found.listeners : found.connections).push_back(fd);
  }
  return found;
}

// Torch's clients cannot reconnect, so those that have never been answered go first. If that is not
// enough, so does the half with the highest numbers, which are mostly the newest.
void shed(uint16_t port, std::vector<int> connections, const Reserve& reserve) {
  const auto unanswered = std::ranges::stable_partition(connections, hasSentData);
  const size_t half = connections.size() / 2;
  const size_t kept = unanswered.size() >= half / 2 ? connections.size() - unanswered.size()
                                                    : std::max(half, kKeptConnections);
  for (const int fd : std::span(connections).subspan(kept)) reserve.shutDownIfOnPort(fd, port);
}

bool retryAfterShedding(uint16_t port, const Reserve& reserve,
                        const std::function<bool()>& attempt) {
  const ServerSockets sockets = findSockets(port);
  if (sockets.listeners.empty() || sockets.connections.size() <= kKeptConnections) return false;
  logOnce(concat("shed ", port),
          concat("this process has run out of descriptors (`ulimit -n` is ", descriptorLimit(),
                 "), and its store on port ", port, " has ", sockets.connections.size(),
                 " connections, so it closes some. If they are no flood, raise that limit, or run ",
                 "the store with `multiworld store`"));

  // Otherwise new connections could take every descriptor that becomes free.
  for (const int fd : sockets.listeners) dropConnectionRequests(fd, true);
  const Subscription resume([&sockets] {
    for (const int fd : sockets.listeners) dropConnectionRequests(fd, false);
  });
  // Attempts are counted, rather than time, since the whole process may be paused meanwhile.
  constexpr int kAttemptsPerScan = 20;
  for (int count = 0; count < kSheddingTimeout / kSheddingPollInterval; ++count) {
    // The server may have replaced the shed connections with some from its backlog.
    if (count % kAttemptsPerScan == 0) {
      std::vector<int> connections = findSockets(port).connections;
      if (connections.size() <= kKeptConnections) return attempt();
      shed(port, std::move(connections), reserve);
    }
    std::this_thread::sleep_for(kSheddingPollInterval);
    if (attempt()) return true;
  }
  return false;
}

void retryOnAnyPort(const std::function<bool()>& attempt) {
  Ports* const ports = perProcess<Ports>;
  const std::lock_guard lock(ports->mutex);
  if (!ports->reserve.isComplete()) return;
  for (const uint16_t port : std::set(ports->allowed.begin(), ports->allowed.end())) {
    if (retryAfterShedding(port, ports->reserve, attempt)) return;
  }
}

}  // namespace

Subscription allowShedding(uint16_t port) {
  Fd::onExhaustion(retryOnAnyPort);
  Ports* const ports = perProcess<Ports>;
  Reserve reserve{Reserve::openUnused(), Reserve::openUnused()};
  const std::lock_guard lock(ports->mutex);
  if (!ports->reserve.isComplete()) std::swap(ports->reserve, reserve);
  return Subscription([ports, entry = ports->allowed.insert(port)] {
    if (ports != perProcess<Ports>) return;  // A forked child must leave its parent's lock alone.
    Reserve unneeded;
    const std::lock_guard relock(ports->mutex);
    ports->allowed.erase(entry);
    if (ports->allowed.empty()) std::swap(ports->reserve, unneeded);
  });
}

}  // namespace multiworld
