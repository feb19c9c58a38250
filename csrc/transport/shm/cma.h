#pragma once

// Cross-memory attach (CMA) moves data between processes of one host with one copy instead of two.
// The sender posts the address of its buffer, and the receiver reads it with process_vm_readv. No
// process ever writes into another.
//
// If a read fails, as it does where ptrace is restricted, or if a seccomp filter would kill the
// reader, the receiver refuses CMA for the life of the link. The sender then sends the rest through
// its ring.
//
// A read may return the wrong data in two ways. A sender whose operation fails withdraws its buffer
// without waiting, and may then reuse it. And after a sender dies, another process may get its id.
// So every read also fetches a random cookie through the sender's mapping of the shared page. The
// read is valid only if the page still holds that cookie afterwards.

#include <sys/types.h>

#include <atomic>
#include <cstdint>

#include "base/bytes.h"

namespace multiworld::transport {

// The shared state of one direction, which starts as zeros. `posted` and `taken` are running totals
// in bytes. The sender writes the first group of fields, and the receiver the second.
struct CmaHeader {
  alignas(128) std::atomic<uint64_t> posted;
  std::atomic<uint64_t> end;  // The end of the posted buffer, as the sender's address.
  std::atomic<uint64_t> cookie;
  std::atomic<uint64_t> cookieAddress;

  alignas(128) std::atomic<uint64_t> taken;
  std::atomic<uint32_t> refused;
};

class CmaSender {
 public:
  CmaSender(CmaHeader& header, int peer);
  CmaSender(CmaSender&&) = delete;
  ~CmaSender();  // Withdraws the posted buffer.

  bool isPending() const { return taken_ < posted_; }
  bool isRefused() const { return refused_; }

  // Lets the receiver read `bytes`. No other buffer may be pending.
  void post(ConstBytes bytes);

  // Returns how many bytes the receiver has read since the last call. After a refusal, the buffer
  // is no longer pending.
  size_t collect();

 private:
  CmaHeader& header_;
  const int peer_;
  uint64_t posted_ = 0;
  uint64_t taken_ = 0;
  bool refused_ = false;
};

class CmaReceiver {
 public:
  // `sender` is 0 if that process is in a PID namespace that this one cannot see.
  CmaReceiver(CmaHeader& header, pid_t sender) : header_(header), sender_(sender) {}

  // How many posted bytes are still unread.
  size_t available() const { return refused_ ? 0 : header_.posted.load() - taken_; }

  // Reads into the start of `into`, given the last result of available(). Returns the number of
  // bytes read. If the read fails, calls refuse() and returns 0.
  size_t read(Bytes into, size_t available);

  void refuse();

 private:
  CmaHeader& header_;
  const pid_t sender_;
  uint64_t taken_ = 0;
  bool refused_ = false;
};

}  // namespace multiworld::transport
