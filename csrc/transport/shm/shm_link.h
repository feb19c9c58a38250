#pragma once

#include <array>

#include "io/shared_memory.h"
#include "transport/link.h"
#include "transport/shm/cma.h"
#include "transport/shm/ring.h"

namespace multiworld::transport {

// A link through two rings in shared memory. Its Unix socket carries only wake-ups and EOF, so
// while both ends are awake a message costs no system call.
//
// In the stream, a loan follows all that is in the ring, and nothing follows a loan until it is
// closed.
class ShmLink final : public Link {
 public:
  static constexpr std::string_view kKind = "shm";
  static constexpr size_t kHeaderBytes = 4 * kKiB;

  // `memory` is a page of counters and then the chunks of the two rings. `first` differs at the two
  // ends.
  ShmLink(int peer, Fd socket, SharedMemory memory, bool first);

  std::string_view kind() const override { return kKind; }
  size_t write(ConstBytes head, ConstBytes body) override;
  size_t lend(ConstBytes head, ConstBytes body) override;
  size_t read(Bytes into) override;
  ConstBytes peek(size_t element) override;
  void consume(size_t count) override;
  void expect(bool readable, bool writable) override;
  void onEvents(uint32_t events) override;

 private:
  size_t borrow(Bytes into);
  void wakeIf(bool asleep);

  const SharedMemory memory_;
  RingSide out_;
  RingSide in_;
  CmaSender cmaSender_;
  CmaReceiver cmaReceiver_;
  uint64_t writtenAtLastRead_ = 0;
  std::array<std::byte, kLargestElement> straddler_{};  // An element that lies in two chunks.
};

}  // namespace multiworld::transport
