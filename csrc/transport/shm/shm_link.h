#pragma once

#include <array>

#include "io/shared_memory.h"
#include "transport/link.h"
#include "transport/shm/cma.h"
#include "transport/shm/ring.h"
#include "transport/shm/store_policy.h"

namespace multiworld::transport {

// A link through two rings in shared memory. Its Unix socket carries only wake-ups and EOF, so
// while both ends are awake a message costs no system call.
//
// Large zero-copy writes bypass the ring (cma.h). To keep the stream in order, the reader empties
// the ring before it reads a posted buffer, and the writer adds nothing while one is pending.
class ShmLink final : public Link {
 public:
  static constexpr std::string_view kKind = "shm";
  static constexpr size_t kHeaderBytes = 4 * kKiB;

  // `memory` holds kHeaderBytes of counters, then the rings' chunks. The dialer writes to ring 0.
  ShmLink(int peer, Fd socket, SharedMemory memory, bool isDialer);

  std::string_view kind() const override { return kKind; }
  size_t write(ConstBytes head, ConstBytes body) override;
  size_t writeZeroCopy(ConstBytes head, ConstBytes body) override;
  size_t read(Bytes into) override;
  ConstBytes peek(size_t element) override;
  void consume(size_t count) override;
  void requestWakeup(bool readable, bool writable) override;
  void setCorked(bool corked) override;
  void onEvents(uint32_t events) override;

 private:
  void copyOneWay(std::byte* to, ConstBytes piece, size_t remaining);
  size_t readCma(Bytes into);
  void wakeIf(bool asleep);

  const SharedMemory memory_;
  RingSide out_;
  RingSide in_;
  CmaSender cmaSender_;
  CmaReceiver cmaReceiver_;
  StorePolicy storePolicy_;
  uint64_t writtenAtLastSwap_ = 0;
  bool isCorked_ = false;
  bool owesWakeup_ = false;
  std::array<std::byte, kMaxElementSize> splitElement_{};  // For peek() across two chunks.
};

}  // namespace multiworld::transport
