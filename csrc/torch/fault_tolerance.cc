// Implements c10d's own interfaces for fault tolerance: shrink, reconfigure and abort hooks.

#include <map>

#include "torch/hooks.h"
#include "torch/process_group.h"

namespace multiworld {
namespace {

using Group = ProcessGroupMultiWorld;

constexpr int kShrinkAbort = 1;  // torch.distributed's SHRINK_ABORT.

}  // namespace

c10::intrusive_ptr<c10d::Backend> Group::shrink(
    const std::vector<int64_t>& excluded, int flags,
    const c10::intrusive_ptr<c10d::Backend::Options>& opts) {
  // The old group is not renumbered, since torch reads its rank and size after this call.
  c10::intrusive_ptr<Group> successor;
  hooks.handOver(*world_, [&] {
    if (flags == kShrinkAbort) world_->abort("it is shrinking");
    if (opts) setTimeout(opts->timeout);
    world_->shrink(excluded, world_->timeout(), hooks.interrupt);
    successor = c10::make_intrusive<Group>(world_, dispatcher_.gpu().options());
    if (const auto device = dispatcher_.gpu().device()) successor->dispatcher_.gpu().bind(*device);
    successor->dispatcher_.gpu().connect(false);
    return successor;
  });
  succeeded_ = true;
  return successor;
}

#ifdef C10D_BACKEND_HAS_RECONFIGURE

Group::WorkPtr Group::reconfigure(const c10d::ReconfigureOptions& opts) {
  std::vector<std::string> handles;
  std::visit([&handles](const auto& given) { handles.assign(given.begin(), given.end()); },
             opts.handles);
  if (!std::holds_alternative<std::vector<std::string>>(opts.handles)) std::ranges::sort(handles);
  const Duration timeout = opts.timeout ? fromMilliseconds(*opts.timeout) : world_->timeout();
  hooks.changeMembers(*world_,
                      [&] { world_->reconfigure(opts.uuid, handles, timeout, hooks.interrupt); });
  return c10::make_intrusive<Work>(rank_, CallInfo{c10d::OpType::UNKNOWN}, Work::Jobs());
}

#endif

#ifdef C10D_BACKEND_HAS_HOOKS

// Copying or dropping a hook may need the GIL, so only pointers to hooks are moved under the lock.
struct Group::AbortHooks {
  using Hook = std::shared_ptr<const c10d::AbortHook>;

  Hook exchange(int64_t id, Hook hook) {
    const std::lock_guard lock(mutex);
    auto old = byId.extract(id);
    if (hook) byId.emplace(id, std::move(hook));
    return old ? std::move(old.mapped()) : nullptr;
  }

  void run() {
    std::unique_lock lock(mutex);
    const auto snapshot = byId;
    lock.unlock();
    for (const auto& [id, hook] : snapshot) runLogged(*hook);
  }

  std::mutex mutex;
  std::map<int64_t, Hook> byId;
};

void Group::registerAbortHook(int64_t id, c10d::AbortHook hook) {
  const bool isFirst = !abortHooks_;
  if (isFirst) abortHooks_ = std::make_shared<AbortHooks>();
  abortHooks_->exchange(id, std::make_shared<const c10d::AbortHook>(std::move(hook)));
  if (isFirst)
    world_->onBroken([registered = abortHooks_](const BrokenWorld&) { registered->run(); });
}

void Group::unregisterAbortHook(int64_t id) {
  if (abortHooks_) abortHooks_->exchange(id, nullptr);
}

#endif

}  // namespace multiworld
