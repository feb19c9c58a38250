#include "transport/shm/cma.h"

#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/crypto.h"
#include "base/error.h"

namespace multiworld::transport {
namespace {

constexpr size_t kLargestRead = kMiB;

iovec remote(uint64_t address, size_t size) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it is another process's, and never dereferenced.
  return {reinterpret_cast<void*>(address), size};
}

}  // namespace

CmaSender::CmaSender(CmaHeader& desk, int peer) : desk_(desk), peer_(peer) {
  desk_.sealAddress = reinterpret_cast<uintptr_t>(&desk_.seal);
  desk_.seal = randomId() | 1;
}

// An exchange, so that no later write to the bytes can be seen before it.
CmaSender::~CmaSender() {
  desk_.seal.exchange(0);
}

void CmaSender::lend(ConstBytes bytes) {
  desk_.end = reinterpret_cast<uintptr_t>(bytes.data() + bytes.size());
  desk_.lent = lent_ += bytes.size();
}

size_t CmaSender::collect() {
  refused_ = desk_.refused != 0;  // First, since the count is final once this is set.
  const uint64_t count = desk_.taken - taken_;
  if (count > lent_ - taken_) throwCorrupt(peer_, "it took more than it was lent");
  taken_ += count;
  if (refused_) lent_ = taken_;
  return count;
}

size_t CmaReceiver::take(Bytes into, size_t offered) {
  const size_t count = std::min({into.size(), offered, kLargestRead});
  uint64_t seal = 0;
  const std::array here{iovec{into.data(), count}, iovec{&seal, sizeof seal}};
  const std::array there{remote(desk_.end - offered, count),
                         remote(desk_.sealAddress, sizeof seal)};
  const ssize_t got =
      process_vm_readv(cmaSender_, here.data(), here.size(), there.data(), there.size(), 0);
  // An update that changes nothing, so that it cannot be seen before the copy.
  if (!std::cmp_equal(got, count + sizeof seal) || seal == 0 || desk_.seal.fetch_or(0) != seal) {
    refuse();
    return 0;
  }
  desk_.taken = taken_ += count;
  return count;
}

void CmaReceiver::refuse() {
  refused_ = true;
  desk_.refused = 1;
}

}  // namespace multiworld::transport
