#include "nccl/router.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/log.h"
#include "nccl/limits.h"

namespace multiworld::nccl {
namespace {

bool conflict(const Task& earlier, const Task& later) {
  return std::ranges::any_of(earlier.options.extents, [&later](const Extent& first) {
    return std::ranges::any_of(later.options.extents, [&first](const Extent& second) {
      return (first.written || second.written) && overlap(first.memory, second.memory);
    });
  });
}

bool isReleased(const TaskPtr& task) {
  return task->released.done();
}

bool usesWorld(const Task& task) {
  return task.collectiveCount > 0 ||
         std::ranges::count(task.routing, Form::kBatched, &Task::Routing::chosen) > 0;
}

}  // namespace

Router::Router(std::shared_ptr<const Context> context)
    : context_(std::move(context)),
      world_(std::make_shared<Launcher>(context_,
                                        Members::ofWorld(context_->rank(), context_->size()))) {}

std::vector<std::shared_ptr<Launcher>> Router::launchers() {
  std::vector all{world_};
  const std::lock_guard lock(mutex_);
  for (const auto& [direction, launcher] : pairs_) all.push_back(launcher);
  return all;
}

Form Router::formFor(const Task& task) const {
  const Connector& connector = world_->connector();
  if (!task.options.batched) return Form::kSingle;
  if (task.collectiveCount > 0 || connector.hasSucceeded()) return Form::kBatched;
  std::set<int> peers;
  task.forEachTransfer(
      [&](const Transfer& transfer, size_t /*index*/) { peers.insert(transfer.peer); });
  peers.erase(context_->rank());
  if (peers.size() > kMaxPeersWithoutWorld || std::ssize(peers) == context_->size() - 1) {
    return Form::kBatched;
  }
  world_->connect();
  return connector.isStalled() ? Form::kSingle : Form::kUnknown;
}

KernelPtr Router::tryReserve(const TaskPtr& task) {
  const std::lock_guard lock(mutex_);
  Modes changes;
  if (closed_ || context_->hasEnded() || !waiting_.empty() || !chooseForms(*task, changes)) {
    return {};
  }
  split(task, predecessorsOf(*task));
  KernelPtr kernel(task, &task->kernels.front());
  if (task->kernels.size() > 1 || !kernel->launcher.tryReserve(kernel)) {
    task->kernels.clear();
    return {};
  }
  task->onRouted();
  trackBuffers(task);
  return kernel;
}

void Router::add(const TaskPtr& task) {
  const std::lock_guard lock(mutex_);
  waiting_.push_back({task, predecessorsOf(*task), deadlineIn(kConnectWarningTime)});
  trackBuffers(task);
  routeWaiting();
}

void Router::advance() {
  const std::lock_guard lock(mutex_);
  routeWaiting();
}

void Router::close() {
  std::unique_lock lock(mutex_);
  closed_ = true;
  for (const Waiting& each : std::exchange(waiting_, {})) each.task->drop();
  lock.unlock();
  for (const auto& launcher : launchers()) launcher->close();
}

// Returns the earlier tasks whose buffers conflict with those of `task`. Two collectives need no
// check, since they share a communicator, which keeps them in order.
std::vector<TaskPtr> Router::predecessorsOf(const Task& task) {
  std::erase_if(transfers_, isReleased);
  while (!collectives_.empty() && isReleased(collectives_.front())) collectives_.pop_front();

  std::vector<TaskPtr> found;
  const auto precedes = [&task](const TaskPtr& earlier) { return conflict(*earlier, task); };
  std::ranges::copy_if(transfers_, std::back_inserter(found), precedes);
  if (task.hasTransfers()) std::ranges::copy_if(collectives_, std::back_inserter(found), precedes);
  return found;
}

void Router::trackBuffers(const TaskPtr& task) {
  task->hasTransfers() ? transfers_.push_back(task) : collectives_.push_back(task);
}

// Sets the `chosen` form of each transfer, and records the resulting mode changes in `changes`.
// Returns false if the choice must wait for a peer's call signature or for the task's own form.
bool Router::chooseForms(Task& task, Modes& changes) const {
  const Form form = task.form;
  if (form == Form::kUnknown) return false;
  bool decided = true;
  task.forEachTransfer([&](const Transfer& transfer, size_t index) {
    const Modes& known = changes.contains(transfer.direction()) ? changes : modes_;
    const auto found = known.find(transfer.direction());
    Form mode = found != known.end() ? found->second : Form::kSingle;
    if (transfer.peer == context_->rank()) mode = form;

    if (mode != form && !task.routing[index].follows) {
      const Form theirs = task.routing[index].peer;
      decided = decided && theirs != Form::kUnknown;
      if (theirs == form) changes[transfer.direction()] = mode = theirs;
    }
    task.routing[index].chosen = mode;
  });
  return decided;
}

void Router::split(const TaskPtr& task, const std::vector<TaskPtr>& predecessors) {
  for (size_t index = 0; index < task->requests.size(); ++index) {
    Launcher& launcher = launcherFor(*task, index);
    auto kernel = std::ranges::find_if(
        task->kernels, [&launcher](const Kernel& each) { return &each.launcher == &launcher; });
    if (kernel == task->kernels.end()) {
      kernel = task->kernels.emplace(kernel, *task, launcher, predecessors);
    }
    kernel->requestIndices.push_back(index);
  }
}

Launcher& Router::launcherFor(const Task& task, size_t index) {
  const auto* transfer = std::get_if<Transfer>(&task.requests[index]);
  if (transfer == nullptr || task.routing[index].chosen == Form::kBatched) return *world_;
  // A send to oneself and its receive share a communicator.
  const Transfer::Direction direction{transfer->peer,
                                      transfer->outgoing || transfer->peer == context_->rank()};
  std::shared_ptr<Launcher>& pair = pairs_[direction];
  if (!pair) {
    pair = std::make_shared<Launcher>(context_, Members::ofPair(context_->rank(), direction));
  }
  return *pair;
}

void Router::warnDelayed(Waiting& waiting) const {
  waiting.warnAt = kNever;
  logLine(LogLevel::kWarning,
          context_->session->view().withLabels(concat(
              "on rank ", context_->rank(), ", ", waiting.task->describe(), " has waited ",
              describe(kConnectWarningTime),
              " to be launched. A first batch, and any change "
              "between single and batched transfers, starts only once all its peers have made "
              "their calls")));
}

// A waiting task blocks later tasks in the same directions, and later tasks on the world's
// communicator, to which it may yet be routed. Other tasks overtake it.
void Router::routeWaiting() {
  if (waiting_.empty()) return;
  if (closed_) context_->fail("the process is ending, and has closed its NCCL communicators");
  const Time now = Clock::now();
  // The verifier stops at the first task whose form is unknown, and cannot report timeouts from
  // there on. So once any task is past its deadline, unknown forms become kBatched.
  const bool isOverdue = std::ranges::any_of(
      waiting_, [now](const Waiting& each) { return each.task->deadline <= now; });
  std::set<Transfer::Direction> blocked;
  std::erase_if(waiting_, [&](Waiting& each) {
    Task& task = *each.task;
    if (context_->hasEnded()) {
      task.drop();
      return true;
    }
    if (task.form == Form::kUnknown) task.form = isOverdue ? Form::kBatched : formFor(task);
    Modes changes;
    bool waits = !chooseForms(task, changes) || (!blocked.empty() && usesWorld(task));
    task.forEachTransfer([&](const Transfer& transfer, size_t /*index*/) {
      waits = waits || blocked.contains(transfer.direction());
    });
    if (waits) {
      if (blocked.empty() && now >= each.warnAt) warnDelayed(each);
      task.forEachTransfer([&](const Transfer& transfer, size_t /*index*/) {
        blocked.insert(transfer.direction());
      });
      return false;
    }
    for (const auto& [direction, mode] : changes) modes_[direction] = mode;
    split(each.task, each.predecessors);
    task.onRouted();
    for (Kernel& kernel : task.kernels) kernel.launcher.enqueue({each.task, &kernel});
    return true;
  });
}

}  // namespace multiworld::nccl
