#include "transport/message_buffer.h"

#include <array>
#include <atomic>
#include <cstdint>
#include <new>

#include "transport/message.h"

namespace multiworld::transport {
namespace {

// A block has this many bytes before its data. The first holds its size class.
constexpr size_t kAlignment = 64;

// A block of class n has room for n steps. Those of class 0 have any size, and are not kept.
constexpr size_t kSizeStep = 64 * kKiB;
static_assert(kEagerLimit / kSizeStep < kAlignment);

// Each is null, or the address of a free block plus its class. A thread can thus choose a block
// without reading it, and no lock is needed, which a fork could leave locked.
std::array<std::atomic<std::byte*>, 16> spareBlocks;

size_t classOf(const std::byte* spare) {
  return reinterpret_cast<uintptr_t>(spare) % kAlignment;
}

std::byte* takeSpare(size_t sizeClass) {
  for (auto& slot : spareBlocks) {
    std::byte* spare = slot;
    if (classOf(spare) == sizeClass && slot.compare_exchange_strong(spare, nullptr)) {
      return spare - sizeClass;
    }
  }
  return nullptr;
}

// Returns the block that it has displaced, if any. Sizes that are no longer used thus give way.
std::byte* putSpare(std::byte* spare) {
  for (auto& slot : spareBlocks) {
    std::byte* empty = nullptr;
    if (slot == nullptr && slot.compare_exchange_strong(empty, spare)) return nullptr;
  }
  static std::atomic<size_t> evictions = 0;
  std::byte* const displaced = spareBlocks.at(evictions++ % spareBlocks.size()).exchange(spare);
  return displaced - classOf(displaced);
}

}  // namespace

MessageBuffer allocateMessageBuffer(size_t bytes) {
  const bool isKept = bytes >= kSizeStep && bytes <= kEagerLimit;
  const size_t sizeClass = isKept ? (bytes + kSizeStep - 1) / kSizeStep : 0;
  std::byte* block = isKept ? takeSpare(sizeClass) : nullptr;
  if (block == nullptr) {
    const size_t size = kAlignment + (isKept ? sizeClass * kSizeStep : bytes);
    block = static_cast<std::byte*>(::operator new(size, std::align_val_t(kAlignment)));
    *block = static_cast<std::byte>(sizeClass);
  }
  return MessageBuffer(block + kAlignment);
}

void freeMessageBuffer(void* data) {
  std::byte* block = static_cast<std::byte*>(data) - kAlignment;
  if (const auto sizeClass = static_cast<size_t>(*block)) block = putSpare(block + sizeClass);
  ::operator delete(block, std::align_val_t(kAlignment));
}

}  // namespace multiworld::transport
