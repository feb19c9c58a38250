#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/clock.h"
#include "io/fd.h"
#include "store/store.h"

namespace multiworld::store {

// A client of torch's TCPStore, for the three requests that meeting needs.
//
// Torch's own client assumes that its store outlives it. It retries a connection once a second,
// prints a stack trace for every lost one, and cannot tell another program from a slow store. Here
// a store that comes and goes is the normal case. The tests hold this to torch's server.
//
// It connects on demand. One thread uses it at a time.
class TcpStoreClient : public Store {
 public:
  // Nothing listens at the address, or what listened has hung up.
  struct Absent : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  // What listens there says nothing: it is slow, frozen, or some other program.
  struct Silent : std::runtime_error {
    using std::runtime_error::runtime_error;
  };

  TcpStoreClient(std::string host, uint16_t port) : host_(std::move(host)), port_(port) {}

  std::string read(const std::string& key) override;
  void replace(const std::string& key, const std::string& expected,
               const std::string& desired) override;
  void erase(const std::string& key) override;
  bool isReachable() override;
  bool isStandalone() override { return !read(std::string(kStandaloneKey)).empty(); }
  std::string revivableAt() const override { return address(); }
  void rest() override { socket_.reset(); }

  const std::string& host() const { return host_; }
  uint16_t port() const { return port_; }
  std::string address() const;

 private:
  void connect();
  std::string compareSet(const std::string& key, std::string_view expected,
                         std::string_view desired);
  void send(std::string_view request);
  std::string receive(size_t count);
  bool await(int16_t events, Time deadline) const;
  [[noreturn]] void throwAbsent();
  [[noreturn]] void throwForeign();
  [[noreturn]] void throwSilent();

  const std::string host_;
  const uint16_t port_;
  Fd socket_;
};

}  // namespace multiworld::store
