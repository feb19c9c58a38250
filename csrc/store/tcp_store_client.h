#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "io/fd.h"
#include "store/store.h"

namespace multiworld::store {

// A client of torch's TCPStore server. It connects on demand, and is not thread-safe.
//
// Stores come and go in normal operation here, which c10d::TCPStore does not allow for:
// - It prints a stack trace whenever a connection is lost, as one is each time a rank 0 stops its
//   store while other members poll it. A probe beforehand cannot close that race.
// - It has no receive timeout and hides its socket, so it blocks forever on a frozen store or
//   another program's port, and a forked child would inherit its connection.
//
// The tests run this client against the server of the installed torch.
class TcpStoreClient : public Store {
 public:
  // Nothing listens at the address, or the server has closed the connection.
  struct Unreachable : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  // The server does not answer: it is slow, frozen, or another program.
  struct Timeout : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  TcpStoreClient(std::string host, uint16_t port) : host_(std::move(host)), port_(port) {}

  std::string read(const std::string& key) override;
  void replace(const std::string& key, const std::string& expected,
               const std::string& desired) override;
  void erase(const std::string& key) override;
  bool isReachable() override;
  bool isStandalone() override { return !read(std::string(kStandaloneKey)).empty(); }
  std::string restartAddress() const override { return address(); }
  std::string remedy() const override;
  void keepConnection() override;
  void onIdle() override;

  const std::string& host() const { return host_; }
  uint16_t port() const { return port_; }
  std::string address() const;

 private:
  struct KeptConnection;

  void connect();
  bool reuseConnection();
  void ping(const std::string& preamble);
  std::string compareSet(const std::string& key, std::string_view expected,
                         std::string_view desired);
  void send(std::string_view request);
  std::string receive(size_t count);
  bool await(int16_t events, Time deadline) const;
  [[noreturn]] void throwUnreachable();
  [[noreturn]] void throwNotAStore();
  [[noreturn]] void throwTimeout();

  const std::string host_;
  const uint16_t port_;
  Fd socket_;
  std::shared_ptr<KeptConnection> kept_;  // Null until keepConnection().
};

}  // namespace multiworld::store
