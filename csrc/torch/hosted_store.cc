#include "torch/hosted_store.h"

#include <fcntl.h>
#include <sys/socket.h>

#include <array>
#include <system_error>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/crypto.h"
#include "base/error.h"
#include "base/log.h"
#include "base/shared_by_key.h"
#include "base/text.h"
#include "base/thread.h"
#include "base/timing.h"
#include "io/event_loop.h"
#include "io/load_shedding.h"
#include "io/socket.h"
#include "store/server_address.h"

namespace multiworld {
namespace {

// With fewer free descriptors, libuv may abort the process, or torch's client retry until its
// timeout. The first server needs about 12, and the rest are for the first members.
constexpr size_t kServerDescriptors = 16;

constexpr std::string_view kAction = "host a store";

// The ports on which we run a multi-tenant server. Torch caches one such server per port, whatever
// its address, so a second store of ours on the port must not be multi-tenant: torch would reuse
// the first server and ignore our socket. Torch's cache survives a fork, and so does this table.
std::array<std::atomic<bool>, UINT16_MAX + 1> sharedPorts;

}  // namespace

class HostedStore::Server {
 public:
  // Binds the socket itself, because a TCPStore would listen on every address.
  explicit Server(const Address& address)
      : listener_(listenOn(address)), shedding_(allowShedding(address.port())) {
    requireDescriptors(kServerDescriptors, kAction);
    const Fd duplicate =
        Fd::open(kAction, [this] { return fcntl(listener_.get(), F_DUPFD_CLOEXEC, 0); });
    c10d::TCPStoreOptions options;
    options.port = address.port();
    options.isServer = true;
    options.waitWorkers = false;
    options.timeout = std::chrono::duration_cast<std::chrono::milliseconds>(kStoreTimeout);
    options.masterListenFd = listener_.get();
    // Multi-tenancy lets init_process_group on the same port use this server instead of failing to
    // bind.
    options.multiTenant = !sharedPorts.at(options.port).exchange(true);
    if (options.multiTenant) {
      portShare_ = Subscription([port = options.port] { sharedPorts.at(port) = false; });
    }
    // A TCPStore that fails to start may or may not close the socket. Shutting down a duplicate
    // frees the port in both cases.
    const Subscription cleanupOnFailure([&] {
      if (store_) return;
      listener_.release();
      shutdown(duplicate.get(), SHUT_RDWR);
    });
    try {
      // Either wildcard includes IPv4's loopback, which exists even where IPv6 is turned off.
      const std::string ip = address.isWildcard() ? "127.0.0.1" : address.ip();
      store_ = c10::make_intrusive<c10d::TCPStore>(ip, options);
    } catch (const std::system_error& error) {  // The server's thread could not be started.
      throw systemError(error.code().value(), kAction);
    }
  }

  // The TCPStore closes the socket. listener_ exists only to keep it from forked children.
  ~Server() { listener_.release(); }

  // Whether `client` is connected to this server, as opposed to any other.
  bool serves(store::TcpStoreClient& client) {
    const std::string key = concat("multiworld/probe/", randomId());
    // Unlike set, this returns only once the server has the key.
    store_->compareSet(key, {}, {1});
    const Subscription removeKey([&] { runLogged([&] { store_->deleteKey(key); }); });
    return !client.TcpStoreClient::read(key).empty();
  }

  // Returns this process's server on `address`. If there is none, starts one or returns null.
  static std::shared_ptr<Server> on(const Address& address, bool start) {
    return sharedByKey<Server>(joinHostPort(address.ip(), address.port()),
                               [&] { return start ? std::make_shared<Server>(address) : nullptr; });
  }

 private:
  Fd listener_;
  Subscription shedding_;
  Subscription portShare_;
  c10::intrusive_ptr<c10d::TCPStore> store_;
};

std::string HostedStore::read(const std::string& key) {
  if (!joining_) return TcpStoreClient::read(key);
  try {
    std::string value = TcpStoreClient::read(key);
    firstBindFailure_.reset();
    if (!server_) acquireServer(false);
    confirmServer();
    return value;
  } catch (const Unreachable&) {
    if (!server_) acquireServer(true);
    std::string value = TcpStoreClient::read(key);
    confirmServer();
    return value;
  } catch (const Timeout& timeout) {
    if (server_) throw;
    throw JoinError(timeout.what());  // Rank 0 needs the port, so it fails. Others keep waiting.
  }
}

void HostedStore::acquireServer(bool start) {
  std::optional<store::ServerAddress> chosen;
  try {
    chosen = store::chooseServerAddress(host(), port(), interfaceIp_);
    if (!chosen) return;
    *hosted = start;  // The port is bound before the server has started.
    const Subscription updateFlag([this] { *hosted = server_ != nullptr; });
    server_ = Server::on(chosen->address, start);
  } catch (const std::system_error& error) {
    // If the store is on another host, it does not matter who has that port on this one.
    const bool isPortDenied =
        error.code() == std::errc::address_in_use || error.code() == std::errc::permission_denied;
    if (!start || (chosen && chosen->mayBeElsewhere && isPortDenied)) return;
    if (!firstBindFailure_) firstBindFailure_ = Clock::now();
    const bool mayBeTransient = error.code() == std::errc::address_in_use &&
                                Clock::now() < *firstBindFailure_ + kBusyPortTimeout;
    if (mayBeTransient) throw;
    throw JoinError(error.what());
  }
  isOnLoopback_ = server_ && isLoopback(chosen->address.ip());
  isUnconfirmed_ = server_ && chosen->mayBeElsewhere;
  if (!start || chosen->whyWildcard.empty()) return;
  logOnce("store " + address(),
          concat("the store for ", address(), " listens on every address of this host, because ",
                 chosen->whyWildcard, ". To have it listen on one, give rank 0 that IP address"));
}

// Called once a store has answered at the address.
void HostedStore::confirmServer() {
  if (!isUnconfirmed_) return;
  if (!server_->serves(*this)) {
    server_.reset();
    *hosted = false;
  }
  isUnconfirmed_ = false;
}

}  // namespace multiworld
