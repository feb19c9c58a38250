// Implements the public headers in include/multiworld, for users' C++ extensions.

#include "include/multiworld/python.h"
#include "python/bindings.h"
#include "torch/errors.h"
#include "world/world.h"

namespace multiworld::python {
namespace {

class PublicWorld final : public mw::World {
 public:
  PublicWorld(std::shared_ptr<multiworld::World> world,
              c10::intrusive_ptr<c10d::ProcessGroup> group)
      : world_(std::move(world)), group_(std::move(group)) {}

  std::string name() const override { return world_->name(); }
  int rank() const override { return world_->epoch()->rank(); }
  int size() const override { return world_->epoch()->size(); }
  uint64_t epoch() const override { return world_->epoch()->view().epoch; }
  c10::intrusive_ptr<c10d::ProcessGroup> group() const override { return group_; }
  void abort(const std::string& reason) override { world_->abort(reason); }

  std::optional<mw::BrokenWorldError> error() const override {
    const auto broken = world_->epoch()->revokeError();
    if (!broken) return std::nullopt;
    return BrokenWorldError(*broken);
  }

 private:
  const std::shared_ptr<multiworld::World> world_;
  const c10::intrusive_ptr<c10d::ProcessGroup> group_;
};

py::capsule makeCapsule(std::shared_ptr<World> world,
                        c10::intrusive_ptr<c10d::ProcessGroup> group) {
  auto held = std::make_unique<mw::WorldPtr>(
      std::make_shared<PublicWorld>(std::move(world), std::move(group)));
  return {held.release(), mw::detail::kCapsuleName,
          +[](void* pointer) { delete static_cast<mw::WorldPtr*>(pointer); }};
}

}  // namespace

void bindExtensions(py::module_& module) {
  module.def("make_capsule", &makeCapsule);
}

}  // namespace multiworld::python
