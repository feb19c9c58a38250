#pragma once

#include <memory>
#include <optional>
#include <string>

#include "store/tcp_store_client.h"

namespace multiworld {

// Rank 0's client of a TCP store. If nothing listens at the address, it starts a TCPStore server.
class HostedStore final : public store::TcpStoreClient {
 public:
  using TcpStoreClient::TcpStoreClient;

  std::string read(const std::string& key) override;
  std::string restartAddress() const override { return *hosted ? "" : address(); }

  // Only a join may start a server. Later, that could take the port from a store that is
  // restarting.
  void onIdle() override {
    joining_ = false;
    TcpStoreClient::onIdle();
  }

 private:
  class Server;

  void acquireServer(bool start);

  std::shared_ptr<Server> server_;  // Shared by the worlds of this process that host the address.
  std::optional<Time> firstBindFailure_;
  bool joining_ = true;
};

}  // namespace multiworld
