#include "torch/renumber.h"

namespace multiworld {
namespace {

// Before 2.14, torch declares a group's rank and size const. Its way to let them vary is a subclass
// of ProcessGroup, but a backend that returns one to init_process_group loses mixed backend
// strings, device_id and coalescing. These objects live on the heap, and torch reads the fields at
// every call, so we write the fields directly. Later versions make them mutable for this purpose.
template <typename Base>
struct RankAndSize : Base {
  static void set(Base& object, int rank, int size) {
    const_cast<int&>(object.*(&RankAndSize::rank_)) = rank;
    const_cast<int&>(object.*(&RankAndSize::size_)) = size;
  }
};

}  // namespace

void renumber(c10d::ProcessGroup& group, int rank, int size) {
  RankAndSize<c10d::ProcessGroup>::set(group, rank, size);
  for (const c10::Device& device : group.getDeviceTypes()) {
    RankAndSize<c10d::Backend>::set(*group.getBackend(device.type()), rank, size);
  }
}

}  // namespace multiworld
