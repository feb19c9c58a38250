#include "torch/hosted_store.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/socket.h>

#include <array>
#include <map>
#include <mutex>
#include <system_error>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/error.h"
#include "base/timing.h"
#include "io/event_loop.h"
#include "io/socket.h"

namespace multiworld {
namespace {

// With fewer, libuv may abort the process, and torch's own client retries until its timeout. The
// first server takes a dozen, and the rest are for the first members.
constexpr size_t kServerDescriptors = 16;

constexpr std::string_view kAction = "host a store";

// Torch keeps one shared server per port, whatever its address, and would hand that to a second
// store of ours instead of serving its socket. These are the ports on which we have shared a
// server. Torch's servers stay listed in a forked child, so a fork does not reset this either.
std::array<std::atomic<bool>, UINT16_MAX + 1> sharedPorts;

}  // namespace

class HostedStore::Server {
 public:
  // Left to itself, a TCPStore would listen on every address.
  explicit Server(const Address& address) : listener_(listenOn(address)) {
    requireDescriptors(kServerDescriptors, kAction);
    const Fd twin =
        Fd::open(kAction, [this] { return fcntl(listener_.get(), F_DUPFD_CLOEXEC, 0); });
    c10d::TCPStoreOptions options;
    options.port = address.port();
    options.isServer = true;
    options.waitWorkers = false;
    options.timeout = std::chrono::duration_cast<std::chrono::milliseconds>(kStoreTimeout);
    options.masterListenFd = listener_.get();
    // So that init_process_group, on the same port, uses this server instead of failing to bind.
    options.multiTenant = !sharedPorts.at(options.port).exchange(true);
    if (options.multiTenant) {
      sharing_ = Subscription([port = options.port] { sharedPorts.at(port) = false; });
    }
    // A store that fails to start may or may not close the socket, and the port must be free again.
    const Subscription unlessStarted([&] {
      if (store_) return;
      listener_.release();
      shutdown(twin.get(), SHUT_RDWR);
    });
    try {
      store_ = c10::make_intrusive<c10d::TCPStore>(address.ip(), options);
    } catch (const std::system_error& error) {  // It got no thread.
      throw systemError(error.code().value(), kAction);
    }
  }

  // The store closes the socket. We hold on to it only to keep it from forked children.
  ~Server() { listener_.release(); }

  // The server of this process on `address`; with `start`, a new one if there is none.
  static std::shared_ptr<Server> on(const Address& address, bool start) {
    struct Table {
      std::mutex mutex;
      std::map<std::string, std::weak_ptr<Server>> servers;
    };
    static Table* table = [] {
      pthread_atfork(nullptr, nullptr, [] { table = new Table; });
      return new Table;
    }();
    const std::lock_guard lock(table->mutex);
    std::erase_if(table->servers, [](const auto& entry) { return entry.second.expired(); });
    auto& known = table->servers[joinHostPort(address.ip(), address.port())];
    std::shared_ptr<Server> server = known.lock();
    if (!server && start) known = server = std::make_shared<Server>(address);
    return server;
  }

 private:
  Fd listener_;
  Subscription sharing_;
  c10::intrusive_ptr<c10d::TCPStore> store_;
};

std::string HostedStore::read(const std::string& key) {
  if (!joining_) return TcpStoreClient::read(key);
  try {
    std::string value = TcpStoreClient::read(key);
    absentSince_.reset();
    if (!server_) takeServer(false);
    return value;
  } catch (const Absent&) {
    takeServer(true);
    return TcpStoreClient::read(key);
  } catch (const Silent& silent) {
    if (server_) throw;
    throw JoinError(silent.what());  // The others wait on, but this member would have hosted it.
  }
}

// An address of another host is not ours to serve: its store may yet come.
void HostedStore::takeServer(bool start) {
  for (const Address& candidate : Address::resolve(host(), port())) {
    try {
      *hosted = start;  // The port is taken before the server is up.
      const Subscription settling([this] { *hosted = server_ != nullptr; });
      server_ = Server::on(candidate, start);
      if (server_) return;
    } catch (const std::system_error& error) {
      if (error.code() == std::errc::address_not_available) continue;
      if (!absentSince_) absentSince_ = Clock::now();
      const bool mayClear = error.code() == std::errc::address_in_use &&
                            Clock::now() < *absentSince_ + kBusyPortTimeout;
      if (mayClear) throw;
      throw JoinError(error.what());
    }
  }
}

}  // namespace multiworld
