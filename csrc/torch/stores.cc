#include "torch/stores.h"

#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include "base/error.h"
#include "base/text.h"
#include "base/timing.h"
#include "control/tcp_store_client.h"
#include "io/address.h"
#include "torch/hosted_store.h"

namespace multiworld {
namespace {

// A store that the user or torch made. It cannot reconnect, so its failures are final.
class GivenStore final : public control::Store {
 public:
  GivenStore(c10::intrusive_ptr<c10d::Store> store, c10d::TCPStore* server, bool isFile)
      : store_(std::move(store)), server_(server), isFile_(isFile) {}

  std::string read(const std::string& key) override { return readFrom(*store_, key); }

  void replace(const std::string& key, const std::string& expected,
               const std::string& desired) override {
    orFail([&] { return store_->compareSet(key, expected, desired); });
  }

  void erase(const std::string& key) override { store_->deleteKey(key); }

  bool isReachable() override {
    return server_ == nullptr || Clock::now() < answered_ + kStoreTrust ||
           control::TcpStoreClient(server_->getHost(), server_->getPort()).isReachable();
  }

  bool isStandalone() override {
    return isFile_ || (server_ != nullptr &&
                       !readFrom(*server_, std::string(control::kStandaloneKey)).empty());
  }

 private:
  std::string readFrom(c10d::Store& store, const std::string& key) {
    const std::string none(control::kNoValue);
    std::string value = orFail([&] { return store.compareSet(key, none, none); });
    return value == none ? std::string() : value;
  }

  std::string orFail(const auto& call) {
    try {
      std::string answer = call();
      answered_ = Clock::now();
      return answer;
    } catch (const c10::Error& error) {
      throw JoinError(concat("its store failed: ", error.what_without_backtrace()));
    } catch (const std::exception& error) {
      throw JoinError(concat("its store failed: ", error.what()));
    }
  }

  const c10::intrusive_ptr<c10d::Store> store_;
  c10d::TCPStore* const server_;  // What store_ comes down to, if that is a TCPStore.
  const bool isFile_;
  Time answered_;
};

std::string ipTowardsStore(const std::string& host) {
  if (const auto ip = ipTowards(host)) return *ip;
  throw JoinError(concat("the store's host ", quote(host), " is unknown or has no route"));
}

}  // namespace

MeetingPoint meetAt(c10::intrusive_ptr<c10d::Store> store, const std::string& interface) {
  c10d::Store* base = store.get();
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get())) {
    base = prefixed->getUnderlyingNonPrefixStore().get();
  }
  auto* server = dynamic_cast<c10d::TCPStore*>(base);
  const bool isFile = dynamic_cast<const c10d::FileStore*>(base) != nullptr;
  MeetingPoint point{std::make_shared<GivenStore>(std::move(store), server, isFile), "127.0.0.1"};
  if (!interface.empty()) {
    point.ip = ipOfInterface(interface);
  } else if (server != nullptr) {
    point.ip = ipTowardsStore(server->getHost());
  } else if (dynamic_cast<const c10d::HashStore*>(base) == nullptr) {
    point.ip = ipOfThisHost();
  }
  return point;
}

MeetingPoint meetAt(const std::string& host, uint16_t port, bool mayHost,
                    const std::string& interface) {
  std::string ip = interface.empty() ? ipTowardsStore(host) : ipOfInterface(interface);
  if (mayHost) return {std::make_shared<HostedStore>(host, port), std::move(ip)};
  return {std::make_shared<control::TcpStoreClient>(host, port), std::move(ip)};
}

}  // namespace multiworld
