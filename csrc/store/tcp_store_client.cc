#include "store/tcp_store_client.h"

#include <poll.h>

#include <array>
#include <cerrno>
#include <mutex>

#include "base/shared_by_key.h"
#include "base/text.h"
#include "base/timing.h"
#include "base/wire.h"
#include "io/socket.h"

namespace multiworld::store {
namespace {

// A request is an opcode followed by its fields, and strings have a 64-bit length. The values are
// those of torch's TCPStoreBackend.hpp.
constexpr uint8_t kValidate = 0;
constexpr uint8_t kCompareSet = 2;
constexpr uint8_t kDeleteKey = 8;
constexpr uint8_t kPing = 13;
constexpr uint32_t kValidationMagic = 0x3C85F7CE;

// The server echoes a ping's four bytes. These four also end a line and an HTTP request, so most
// other servers reply at once, with something else.
constexpr std::string_view kNonce = "\r\n\r\n";

constexpr size_t kMaxValueSize = 8 * kMiB;

std::string field(std::string_view text) {
  return encode(uint64_t{text.size()}).append(text);
}

// Torch's client puts a slash before every key.
std::string keyField(const std::string& key) {
  return field("/" + key);
}

}  // namespace

// The one idle connection to an address that the clients of this process share.
struct TcpStoreClient::KeptConnection {
  std::mutex mutex;
  Fd socket;
};

std::string TcpStoreClient::address() const {
  return joinHostPort(host_, port_);
}

std::string TcpStoreClient::read(const std::string& key) {
  std::string value = compareSet(key, kNoValue, kNoValue);
  return value == kNoValue ? std::string() : value;
}

void TcpStoreClient::replace(const std::string& key, const std::string& expected,
                             const std::string& desired) {
  compareSet(key, expected, desired);
}

void TcpStoreClient::erase(const std::string& key) {
  connect();
  send(encode(kDeleteKey) + keyField(key));
  receive(sizeof(int64_t));
}

bool TcpStoreClient::isReachable() {
  try {
    connect();
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

std::string TcpStoreClient::remedy() const {
  if (isLoopback(host_) || isLoopbackName(host_)) {
    return "that is this host's loopback, so for a store on another host give that host's address";
  }
  return concat(
      "if it is running, let the firewall pass port ", port_,
      ". A store that was given localhost or 127.0.0.1 listens only on loopback, so give it this "
      "address, or 0.0.0.0");
}

void TcpStoreClient::keepConnection() {
  if (kept_) return;
  kept_ = sharedByKey<KeptConnection>(address(), [] { return std::make_shared<KeptConnection>(); });
}

void TcpStoreClient::onIdle() {
  if (kept_ && socket_) {
    const std::lock_guard lock(kept_->mutex);
    kept_->socket = std::move(socket_);
  }
  socket_.reset();
}

// The server may have closed the idle connection, and another may have taken its place since.
bool TcpStoreClient::reuseConnection() {
  if (!kept_) return false;
  std::unique_lock lock(kept_->mutex);
  socket_ = std::move(kept_->socket);
  lock.unlock();
  try {
    if (socket_) ping("");
    return static_cast<bool>(socket_);
  } catch (const Unreachable&) {
    return false;
  }
}

void TcpStoreClient::ping(const std::string& preamble) {
  send(preamble + encode(kPing).append(kNonce));
  if (receive(kNonce.size()) != kNonce) throwNotAStore();
}

void TcpStoreClient::connect() {
  if (socket_ || reuseConnection()) return;
  for (const Address& candidate : Address::resolve(host_, port_)) {
    socket_ = connectTo(candidate);
    if (socket_ && await(POLLOUT, deadlineIn(kStoreTimeout)) && isConnected(socket_)) break;
    socket_.reset();
  }
  if (!socket_) throwUnreachable();
  ping(encode(kValidate, kValidationMagic));
}

std::string TcpStoreClient::compareSet(const std::string& key, std::string_view expected,
                                       std::string_view desired) {
  connect();
  send(encode(kCompareSet) + keyField(key) + field(expected) + field(desired));
  const auto size = Reader(receive(sizeof(uint64_t))).get<uint64_t>();
  if (size > kMaxValueSize) throwNotAStore();
  return receive(size);
}

void TcpStoreClient::send(std::string_view request) {
  const Time deadline = deadlineIn(kStoreTimeout);
  while (!request.empty()) {
    if (!await(POLLOUT, deadline)) throwTimeout();
    const IoResult sent = sendSome(socket_, std::array{std::as_bytes(std::span(request))});
    if (!sent) throwUnreachable();
    request.remove_prefix(*sent);
  }
}

std::string TcpStoreClient::receive(size_t count) {
  const Time deadline = deadlineIn(kStoreTimeout);
  std::string reply(count, '\0');
  for (Bytes unread = std::as_writable_bytes(std::span(reply)); !unread.empty();) {
    if (!await(POLLIN, deadline)) throwTimeout();
    const IoResult got = receiveSome(socket_, unread);
    if (!got) throwUnreachable();
    unread = unread.subspan(*got);
  }
  return reply;
}

bool TcpStoreClient::await(int16_t events, Time deadline) const {
  pollfd watched{socket_.get(), events, 0};
  for (;;) {
    const int ready = poll(&watched, 1, millisecondsUntil(deadline));
    if (ready >= 0) return ready > 0;
    if (errno != EINTR) throwErrno("wait for the store");
  }
}

void TcpStoreClient::throwUnreachable() {
  socket_.reset();
  throw Unreachable("no store answers at " + address());
}

void TcpStoreClient::throwNotAStore() {
  socket_.reset();
  throw JoinError(
      concat("the port at ", address(), " is in use by a program that is not a TCPStore"));
}

void TcpStoreClient::throwTimeout() {
  socket_.reset();
  throw Timeout(concat("the port at ", address(),
                       " is in use by a program that is not a TCPStore, or is frozen"));
}

}  // namespace multiworld::store
