#include "torch/stores.h"

#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/error.h"
#include "base/log.h"
#include "base/text.h"
#include "base/timing.h"
#include "io/load_shedding.h"
#include "io/socket.h"
#include "store/store_file.h"
#include "store/tcp_store_client.h"
#include "torch/file_store.h"
#include "torch/hooks.h"
#include "torch/hosted_store.h"
#include "torch/store_keepalive.h"

namespace multiworld {
namespace {

// PrefixStore has no accessor for its prefix.
struct PrefixReader : c10d::PrefixStore {
  static const std::string& of(const PrefixStore& store) { return store.*&PrefixReader::prefix_; }
};

// The combined key prefix of the PrefixStores around a store.
std::string prefixOf(c10d::Store& store) {
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(&store);
  if (prefixed == nullptr) return "";
  return prefixOf(*prefixed->getUnderlyingStore()) + PrefixReader::of(*prefixed) + "/";
}

// Adapts a store that the user or torch created. Torch's stores cannot reconnect, so a failure is
// permanent. Only the client of a service, such as etcd, reports failures that may pass.
class C10dStore final : public store::Store {
 public:
  C10dStore(c10::intrusive_ptr<c10d::Store> store, c10d::Store& base, std::string serviceAddress)
      : store_(std::move(store)),
        base_(base),
        tcpStore_(dynamic_cast<c10d::TCPStore*>(&base)),
        serviceAddress_(std::move(serviceAddress)) {
    if (tcpStore_ == nullptr) return;
    checker_ = std::make_unique<store::TcpStoreClient>(tcpStore_->getHost(), tcpStore_->getPort());
    shedding_ = allowShedding(tcpStore_->getPort());
  }

  std::string read(const std::string& key) override { return readFrom(*store_, key); }

  void replace(const std::string& key, const std::string& expected,
               const std::string& desired) override {
    callOrThrow([&] { return store_->compareSet(key, expected, desired); });
  }

  void erase(const std::string& key) override {
    hooks.callStore(base_, [&] { store_->deleteKey(key); });
  }

  std::string peek(const std::string& key) override {
    if (isService()) return callOrThrow([&] { return hooks.peekService(base_, prefix_ + key); });
    if (!checker_) return read(key);
    // A call of torch's client would fail again, and print a stack trace each time.
    if (hasFailed_) throw JoinError("its store has failed");
    return checker_->read(prefix_ + key);
  }

  void keepConnection() override {
    if (!checker_ || std::exchange(keepsConnection_, true)) return;
    checker_->keepConnection();
    checker_->isReachable();
  }

  void onIdle() override {
    if (checker_) checker_->onIdle();
  }

  std::string location() const override {
    if (isService()) return serviceAddress_;
    if (checker_) return checker_->address() + " (a TCPStore object)";
    if (dynamic_cast<const c10d::HashStore*>(&base_) != nullptr) return "";
    return concat(&base_, " (a dist.Store object)");
  }

  bool canReconnect() const override { return tcpStore_ == nullptr; }

  // The probe uses the kept connection if there is one. A flooded server may turn a new connection
  // away while torch's client still works.
  bool isReachable() override {
    if (!checker_ || Clock::now() < lastAnswer_ + kStoreProbePeriod) return true;
    checker_->onIdle();  // An idle connection is pinged before it is used again.
    return checker_->isReachable();
  }

  bool isServedHere() const override {
    return tcpStore_ != nullptr && listensOn(tcpStore_->getPort());
  }

  bool isStandalone() override {
    if (isService()) return true;
    return tcpStore_ != nullptr &&
           !readFrom(*tcpStore_, std::string(store::kStandaloneKey)).empty();
  }

 private:
  bool isService() const { return !serviceAddress_.empty(); }

  std::string readFrom(c10d::Store& store, const std::string& key) {
    const std::string none(store::kNoValue);
    std::string value = callOrThrow([&] { return store.compareSet(key, none, none); });
    return value == none ? std::string() : value;
  }

  std::string callOrThrow(const auto& call) {
    try {
      std::string answer;
      hasFailed_ = true;
      hooks.callStore(base_, [&] { answer = call(); });
      hasFailed_ = false;
      lastAnswer_ = Clock::now();
      return answer;
    } catch (const store::Unavailable& error) {
      if (isService()) throw;
      throw JoinError(concat("its store failed: ", error.what()));
    } catch (const c10::Error& error) {
      // Torch uses this message for any method that a C++ or Python store lacks.
      if (error.msg().find("Not implemented") != std::string::npos) {
        throw JoinError(
            "its store has no compare_set method, which multiworld needs. A store written in "
            "Python must define it, and the program must keep a reference to that store");
      }
      throw JoinError(concat("its store failed: ", error.what_without_backtrace()));
    } catch (const std::exception& error) {
      throw JoinError(concat("its store failed: ", error.what()));
    }
  }

  const c10::intrusive_ptr<c10d::Store> store_;
  const c10d::Store& base_;         // The store under store_'s prefixes.
  c10d::TCPStore* const tcpStore_;  // base_ if it is a TCPStore, or null.
  const std::string serviceAddress_;
  const std::string prefix_ = prefixOf(*store_);
  const std::shared_ptr<void> keptAlive_ = keepStoreAlive(tcpStore_);
  // Checks tcpStore_'s server. Torch's client has a lock that the program holds while it waits.
  std::unique_ptr<store::TcpStoreClient> checker_;
  Subscription shedding_;
  bool keepsConnection_ = false;
  bool hasFailed_ = false;  // The last call of store_ threw.
  Time lastAnswer_;
};

// Accesses a file store's file directly. That is done even for torch's FileStore, which corrupts
// the file if its process dies during a write.
class FileBackedStore final : public store::Store {
 public:
  FileBackedStore(c10::intrusive_ptr<c10d::Store> store, const std::string& path)
      : store_(std::move(store)),
        file_(store::StoreFile::at(path)),
        prefix_("/" + prefixOf(*store_)) {}

  std::string read(const std::string& key) override { return update(key, std::identity()); }

  void replace(const std::string& key, const std::string& expected,
               const std::string& desired) override {
    update(key, [&](const Value& now) { return now.value_or("") == expected ? desired : now; });
  }

  void erase(const std::string& key) override {
    update(key, [](const Value&) { return std::nullopt; });
  }

  std::string peek(const std::string& key) override {
    try {
      return file_->peek(prefix_ + key, deadlineIn(lockTimeout_)).value_or("");
    } catch (const std::system_error& error) {
      if (error.code() == std::errc::too_many_files_open) throw;  // That is no loss of the store.
      throw store::Unavailable(error.what());
    } catch (const std::invalid_argument& error) {
      throw store::Unavailable(error.what());
    }
  }

  bool isStandalone() override { return true; }
  std::string location() const override { return file_->path(); }

  // The join retries on Locked, but later callers do not, so they get a longer timeout.
  void onIdle() override { lockTimeout_ = kStoreTimeout; }

 private:
  using Value = store::StoreFile::Value;

  std::string update(const std::string& key, const std::function<Value(const Value&)>& change) {
    try {
      return file_->update(prefix_ + key, change, deadlineIn(lockTimeout_)).value_or("");
    } catch (const store::StoreFile::Locked&) {
      throw;
    } catch (const std::exception& error) {
      throw JoinError(explain(error));
    }
  }

  const c10::intrusive_ptr<c10d::Store> store_;  // Torch deletes the file with its last store.
  const std::shared_ptr<store::StoreFile> file_;
  const std::string prefix_;
  Duration lockTimeout_ = kJoinLockTimeout;
};

std::shared_ptr<store::Store> adapt(c10::intrusive_ptr<c10d::Store> store, c10d::Store* base,
                                    std::string serviceAddress) {
  if (const auto* ours = dynamic_cast<const FileStore*>(base)) {
    return std::make_shared<FileBackedStore>(std::move(store), ours->path());
  }
  if (const auto* theirs = dynamic_cast<const c10d::FileStore*>(base)) {
    return std::make_shared<FileBackedStore>(std::move(store), theirs->getPath());
  }
  return std::make_shared<C10dStore>(std::move(store), *base, std::move(serviceAddress));
}

net::LocalAddress chooseAndLogAddress(const net::NetworkSettings& settings,
                                      const net::StoreLocation& store,
                                      const net::LookupLimit& limit) {
  net::LocalAddress local = net::chooseLocalAddress(settings, store, limit);
  if (local.overridesLoopback) {
    logOnce(concat("interface ", local.source),
            concat("world ", quote(limit.world), ": this member listens on ", local.ip,
                   " because of ", local.source, ", although its store is on loopback. ",
                   "For a job on one host, set MULTIWORLD_SOCKET_IFNAME=lo"));
  }
  return local;
}

}  // namespace

c10::intrusive_ptr<c10d::Store> withOwnFileStore(c10::intrusive_ptr<c10d::Store> store) {
  if (const auto* theirs = dynamic_cast<const c10d::FileStore*>(store.get())) {
    return c10::make_intrusive<FileStore>(theirs->getPath());
  }
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  if (prefixed == nullptr) return store;
  auto inner = withOwnFileStore(prefixed->getUnderlyingStore());
  if (inner == prefixed->getUnderlyingStore()) return store;
  return c10::make_intrusive<c10d::PrefixStore>(PrefixReader::of(*prefixed), std::move(inner));
}

StoreEndpoint openStore(c10::intrusive_ptr<c10d::Store> store, const net::NetworkSettings& settings,
                        const net::LookupLimit& limit) {
  c10d::Store* base = store.get();
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get())) {
    base = prefixed->getUnderlyingNonPrefixStore().get();
  }
  const Service service = hooks.serviceOf(*base);
  net::StoreLocation location{.hosts = service.hosts,
                              .isInProcess = dynamic_cast<const c10d::HashStore*>(base) != nullptr};
  if (const auto* tcpStore = dynamic_cast<const c10d::TCPStore*>(base)) {
    location = {{tcpStore->getHost()}, tcpStore->getPort()};
  }
  return {adapt(std::move(store), base, service.address),
          chooseAndLogAddress(settings, location, limit)};
}

StoreEndpoint openStore(const std::string& host, uint16_t port, bool mayHost,
                        const net::NetworkSettings& settings, const net::LookupLimit& limit) {
  const net::LocalAddress local = chooseAndLogAddress(settings, {{host}, port}, limit);
  if (!mayHost) return {std::make_shared<store::TcpStoreClient>(host, port), local};
  return {std::make_shared<HostedStore>(host, port, local.isInterface ? local.ip : ""), local};
}

}  // namespace multiworld
