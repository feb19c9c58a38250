#pragma once

#include <memory>
#include <optional>
#include <string>

#include "control/tcp_store_client.h"

namespace multiworld {

// A rank 0's client of a TCP address: where it finds nothing listening, it starts torch's TCPStore.
class HostedStore final : public control::TcpStoreClient {
 public:
  using TcpStoreClient::TcpStoreClient;

  std::string read(const std::string& key) override;

 private:
  class Server;

  void takeServer(bool start);

  std::shared_ptr<Server> server_;  // Shared by the worlds of this process that host the address.
  std::optional<Time> absentSince_;
};

}  // namespace multiworld
