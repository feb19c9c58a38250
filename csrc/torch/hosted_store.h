#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "store/tcp_store_client.h"

namespace multiworld {

// Rank 0's client of a TCP store. If nothing listens at the address, it starts a TCPStore server.
class HostedStore final : public store::TcpStoreClient {
 public:
  // `interfaceIp` is the address of the interface that the user has named, if any.
  HostedStore(std::string host, uint16_t port, std::string interfaceIp)
      : TcpStoreClient(std::move(host), port), interfaceIp_(std::move(interfaceIp)) {}

  std::string read(const std::string& key) override;
  std::string restartAddress() const override { return *hosted ? "" : address(); }
  // A store that other hosts can reach is checked, since their newcomers may query the record.
  std::string location() const override { return isOnLoopback_ ? "" : address(); }
  std::string remedy() const override { return *hosted ? "" : TcpStoreClient::remedy(); }
  bool isHostedOnLoopback() const override { return isOnLoopback_; }

  // Only a join may start a server. Later, that could take the port from a store that is
  // restarting.
  void onIdle() override {
    joining_ = false;
    TcpStoreClient::onIdle();
  }

 private:
  class Server;

  void acquireServer(bool start);
  void confirmServer();

  const std::string interfaceIp_;
  std::shared_ptr<Server> server_;  // Shared by the worlds of this process that host the address.
  bool isUnconfirmed_ = false;      // The address may lead to another host instead of server_.
  std::atomic<bool> isOnLoopback_ = false;
  std::optional<Time> firstBindFailure_;
  bool joining_ = true;
};

}  // namespace multiworld
