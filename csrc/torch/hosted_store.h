#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "store/tcp_store_client.h"

namespace multiworld {

// A rank 0's client of a TCP address: where it finds nothing listening, it starts torch's TCPStore.
class HostedStore final : public store::TcpStoreClient {
 public:
  using TcpStoreClient::TcpStoreClient;

  std::string read(const std::string& key) override;
  std::string revivableAt() const override { return *hosted ? "" : address(); }

  // Only a join starts a store. Later, that would take the port from one that is being restarted.
  void rest() override {
    joining_ = false;
    TcpStoreClient::rest();
  }

 private:
  class Server;

  void takeServer(bool start);

  std::shared_ptr<Server> server_;  // Shared by the worlds of this process that host the address.
  std::optional<Time> absentSince_;
  bool joining_ = true;
};

}  // namespace multiworld
