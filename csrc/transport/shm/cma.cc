#include "transport/shm/cma.h"

#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <utility>

#include "base/crypto.h"
#include "base/error.h"
#include "io/seccomp.h"

namespace multiworld::transport {
namespace {

constexpr size_t kMaxCmaRead = kMiB;

iovec remote(uint64_t address, size_t size) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): another process's address, never dereferenced.
  return {reinterpret_cast<void*>(address), size};
}

}  // namespace

CmaSender::CmaSender(CmaHeader& header, int peer) : header_(header), peer_(peer) {
  header_.cookieAddress = reinterpret_cast<uintptr_t>(&header_.cookie);
  header_.cookie = randomId() | 1;
}

// exchange() is a full barrier: no later write to the buffer is seen before the cookie is gone.
CmaSender::~CmaSender() {
  header_.cookie.exchange(0);
}

void CmaSender::post(ConstBytes bytes) {
  header_.end = reinterpret_cast<uintptr_t>(bytes.data() + bytes.size());
  header_.posted = posted_ += bytes.size();
}

size_t CmaSender::collect() {
  refused_ = header_.refused != 0;  // Loaded first: once it is set, `taken` is final.
  const uint64_t count = header_.taken - taken_;
  if (count > posted_ - taken_) throwCorrupt(peer_, "it read more than was posted");
  taken_ += count;
  if (refused_) posted_ = taken_;
  return count;
}

size_t CmaReceiver::read(Bytes into, size_t available) {
  if (!isSafeToCall(OptionalCall::kReadOtherProcess)) {
    refuse();
    return 0;
  }
  const size_t count = std::min({into.size(), available, kMaxCmaRead});
  uint64_t cookie = 0;
  const std::array localParts{iovec{into.data(), count}, iovec{&cookie, sizeof cookie}};
  const std::array remoteParts{remote(header_.end - available, count),
                               remote(header_.cookieAddress, sizeof cookie)};
  const ssize_t got = process_vm_readv(sender_, localParts.data(), localParts.size(),
                                       remoteParts.data(), remoteParts.size(), 0);
  // fetch_or(0) is a load that cannot be reordered before the copy.
  if (!std::cmp_equal(got, count + sizeof cookie) || cookie == 0 ||
      header_.cookie.fetch_or(0) != cookie) {
    refuse();
    return 0;
  }
  header_.taken = taken_ += count;
  return count;
}

void CmaReceiver::refuse() {
  refused_ = true;
  header_.refused = 1;
}

}  // namespace multiworld::transport
