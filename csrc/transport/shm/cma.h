#pragma once

// One copy instead of two between processes of one host: the sender lends its bytes where they lie,
// and the receiver reads them with process_vm_readv. Nobody ever writes into a peer.
//
// The first read is the probe. If any fails, as it does where ptrace is restricted, the borrower
// refuses loans for good and the lender sends the rest through its ring.
//
// A lender that fails takes its bytes back without waiting for anyone, and may then reuse them; one
// that dies leaves its process id to a stranger. So every read also fetches a random *seal* through
// the lender's own mapping of the shared page, and counts only if that is the seal that stands in
// the page afterwards.

#include <sys/types.h>

#include <atomic>
#include <cstdint>

#include "base/bytes.h"

namespace multiworld::transport {

// The shared state of one direction. Zeroed memory is a valid start. Counts are totals in bytes.
struct CmaHeader {
  alignas(128) std::atomic<uint64_t> lent;
  std::atomic<uint64_t> end;  // The lender's address just past what is lent.
  std::atomic<uint64_t> seal;
  std::atomic<uint64_t> sealAddress;

  alignas(128) std::atomic<uint64_t> taken;
  std::atomic<uint32_t> refused;
};

class CmaSender {
 public:
  CmaSender(CmaHeader& desk, int peer);
  CmaSender(CmaSender&&) = delete;
  ~CmaSender();  // Takes back what is lent.

  bool isOpen() const { return taken_ < lent_; }
  bool isRefused() const { return refused_; }

  // Only while no loan is open.
  void lend(ConstBytes bytes);

  // How much more of the open loan has been taken. A refusal closes it.
  size_t collect();

 private:
  CmaHeader& desk_;
  const int peer_;
  uint64_t lent_ = 0;
  uint64_t taken_ = 0;
  bool refused_ = false;
};

class CmaReceiver {
 public:
  // `lender` is 0 if this process cannot see it.
  CmaReceiver(CmaHeader& desk, pid_t lender) : desk_(desk), cmaSender_(lender) {}

  // How much is lent and not yet taken.
  size_t offered() const { return refused_ ? 0 : desk_.lent.load() - taken_; }

  // Fills the start of `into` from the `offered` bytes, and returns how much that was; or refuses,
  // and returns 0.
  size_t take(Bytes into, size_t offered);

  void refuse();

 private:
  CmaHeader& desk_;
  const pid_t cmaSender_;
  uint64_t taken_ = 0;
  bool refused_ = false;
};

}  // namespace multiworld::transport
