#include "torch/dispatcher.h"

#include <algorithm>
#include <iterator>

namespace multiworld {
namespace {

template <typename T>
void remember(std::vector<std::weak_ptr<T>>& jobs, const std::shared_ptr<T>& job) {
  if (jobs.size() == jobs.capacity()) std::erase_if(jobs, std::mem_fn(&std::weak_ptr<T>::expired));
  jobs.push_back(job);
}

template <typename T>
void moveTo(std::vector<T>& all, std::vector<T>& more) {
  std::ranges::move(more, std::back_inserter(all));
}

void throwIfBroken(const Epoch& epoch) {
  if (const auto error = epoch.breakage()) throw BrokenWorldError(*error);
}

}  // namespace

std::optional<int> Dispatcher::device() const {
  const int device = device_;
  return device >= 0 ? std::optional(device) : std::nullopt;
}

void Dispatcher::bind(int device) {
  if (device < 0 || (device != device_ && device >= gpu::deviceCount())) {
    throw std::invalid_argument(
        concat("cuda:", device, " does not exist: torch sees ", gpu::deviceCount(), " GPUs"));
  }
  int bound = -1;
  if (device_.compare_exchange_strong(bound, device) || bound == device) return;
  throw std::invalid_argument(concat(
      "world ", quote(world_.name()), " is bound to cuda:", bound, " and cannot use cuda:", device,
      ". A member uses one GPU per world: the one in device=, or else that of its first tensor"));
}

void Dispatcher::connect(bool wait) {
  const std::shared_ptr<Epoch> epoch = world_.epoch();
  if (staged_ || device_ < 0) return;
  const gpu::DeviceScope scope(device_);
  const std::shared_ptr<nccl::Engine> engine = engineOf(*epoch);
  if (!wait) return;
  Patience().await([&](Time until) { return engine->wait(engine->connected(), until); });
  throwIfBroken(*epoch);
}

// Nothing that follows on the current stream may meet a dying kernel of the epoch before.
std::shared_ptr<nccl::Engine> Dispatcher::engineOf(Epoch& epoch) {
  std::shared_ptr<nccl::Engine> engine = epoch.nccl(device_);
  std::unique_lock lock(mutex_);
  const std::shared_ptr<nccl::Engine> last = std::exchange(lastEngine_, engine).lock();
  lock.unlock();
  if (last && last != engine) last->fence(gpu::Stream::current(device_).handle);
  return engine;
}

// The world's stream keeps collectives in order, but not the copies that some of them go through.
void Dispatcher::followEarlier(const NcclBatch& batch) {
  const bool copies = std::ranges::any_of(batch.stagings, &Staging::copiesInputs);
  std::unique_lock lock(mutex_);
  const auto earlier = copies ? collectivesOnGpu_ : unpackingOnGpu_;
  lock.unlock();
  bool stale = false;
  for (const auto& each : earlier) {
    const auto job = each.lock();
    if (!job || !job->mustPrecede(batch)) continue;
    withoutInterpreter([&job] { job->awaitLaunch(); });
    job->orderCurrentStream();
    stale = true;
  }
  if (stale) std::ranges::for_each(batch.stagings, &Staging::repack);
}

Route Dispatcher::routeFromGpu(c10::ArrayRef<at::Tensor> inputs,
                               c10::ArrayRef<at::Tensor> outputs) {
  const at::Tensor& first = inputs.empty() ? outputs.front() : inputs.front();
  for (const auto tensors : {inputs, outputs}) {
    for (const at::Tensor& tensor : tensors) {
      if (tensor.device() == first.device()) continue;
      throw std::invalid_argument(concat("the tensors of one operation must be on one device, not ",
                                         first.device(), " and ", tensor.device()));
    }
  }
  world_.epoch();  // Throws in a forked child, where CUDA cannot be used.
  bind(gpu::deviceOf(first));
  if (staged_) return Route::kStaged;
  const gpu::DeviceScope scope(device_);
  nccl::refuseCapture(gpu::Stream::current(device_).handle);
  return Route::kNccl;
}

Dispatcher::Batch* Dispatcher::openBatch() {
  const auto found = batches_.empty() ? batches_.end() : batches_.find(std::this_thread::get_id());
  return found != batches_.end() ? &found->second : nullptr;
}

Dispatcher::WorkPtr Dispatcher::issued(c10::intrusive_ptr<HostWork> work) {
  const std::lock_guard lock(mutex_);
  for (const auto& job : work->jobs()) {
    if (job->needsUnpacking()) remember(unpackingOnHost_, job);
  }
  if (Batch* batch = openBatch()) {
    batch->jobs.append(work->jobs());
    batch->outputs.insert(batch->outputs.end(), work->outputs().begin(), work->outputs().end());
  }
  return work;
}

Dispatcher::WorkPtr Dispatcher::issue(std::shared_ptr<Epoch> epoch, c10d::OpType type,
                                      const char* title, c10::ArrayRef<at::Tensor> inputs,
                                      Tensors outputs, NcclBatch batch, Duration timeout) {
  std::unique_lock lock(mutex_);
  if (Batch* open = openBatch()) {
    moveTo(open->deferred.entries, batch.entries);
    moveTo(open->deferred.stagings, batch.stagings);
    moveTo(open->outputs, outputs);
    return {};
  }
  lock.unlock();

  const gpu::DeviceScope scope(device_);
  auto engine = engineOf(*epoch);
  followEarlier(batch);
  auto job =
      std::make_shared<NcclJob>(std::move(epoch), std::move(engine), std::move(batch), timeout);
  lock.lock();
  if (job->needsUnpacking()) remember(unpackingOnGpu_, job);
  if (job->task().collectiveCount > 0) remember(collectivesOnGpu_, job);
  lock.unlock();
  return c10::make_intrusive<NcclWork>(type, title, inputs, std::move(job), std::move(outputs));
}

void Dispatcher::dropBatch() {
  std::unique_lock lock(mutex_);
  if (openBatch() == nullptr) return;
  lock.unlock();
  takeBatch();
  interpreterHooks.forgetBatch(world_);
}

void Dispatcher::startBatch() {
  takeBatch();
  const std::lock_guard lock(mutex_);
  batches_[std::this_thread::get_id()];
}

Dispatcher::Batch Dispatcher::takeBatch() {
  const std::lock_guard lock(mutex_);
  auto entry = batches_.extract(std::this_thread::get_id());
  return entry ? std::move(entry.mapped()) : Batch{};
}

Dispatcher::WorkPtr Dispatcher::endBatch() {
  Batch batch = takeBatch();
  const std::shared_ptr<Epoch> epoch = world_.epoch();
  if (batch.deferred.entries.empty()) {
    return c10::make_intrusive<HostWork>(epoch->rank(), c10d::OpType::COALESCED, nullptr, Tensors(),
                                         std::move(batch.jobs), std::move(batch.outputs));
  }
  if (!batch.jobs.empty()) {
    throw std::invalid_argument(
        "a batch cannot mix CPU and CUDA tensors; only its CPU operations have been started");
  }
  return issue(epoch, c10d::OpType::COALESCED, "multiworld:coalesced", {}, std::move(batch.outputs),
               std::move(batch.deferred), world_.timeout());
}

void Dispatcher::drainGpu() {
  if (device_ < 0) return;
  const std::shared_ptr<Epoch> epoch = world_.epoch();
  const std::shared_ptr<nccl::Engine> engine = epoch->ncclIfStarted();
  if (!engine) return;
  const gpu::DeviceScope scope(device_);
  nccl::StreamHandle stream = gpu::Stream::current(device_).handle;
  nccl::refuseCapture(stream);
  const nccl::Streams::Event drained = engine->streams().mark(stream);
  std::vector<nccl::TaskPtr> tasks = engine->open();
  const auto isOver = [&] {
    std::erase_if(tasks,
                  [&](const auto& task) { return task->number == 0 || engine->poll(*task); });
    return epoch->fate().ended() || (tasks.empty() && engine->streams().hasPassed(drained));
  };
  withoutInterpreter([&] {
    Patience().await([&](Time until) { return nccl::pollUntil(until, isOver); });
    engine->fence(stream);
  });
}

void Dispatcher::synchronize(const Patience& patience) {
  const std::shared_ptr<Epoch> epoch = world_.epoch();
  try {
    awaitIssued(*epoch, patience);
  } catch (const BrokenWorldError&) {
    if (const auto engine = epoch->ncclIfStarted()) {
      const gpu::DeviceScope scope(device_);
      engine->fence(gpu::Stream::current(device_).handle);
    }
    throw;
  }
}

void Dispatcher::awaitIssued(const Epoch& epoch, const Patience& patience) {
  std::unique_lock lock(mutex_);
  const auto onHost = unpackingOnHost_;
  const auto onGpu = unpackingOnGpu_;
  lock.unlock();

  const std::vector<std::shared_ptr<Operation>> operations = epoch.host().pending();
  if (const std::shared_ptr<nccl::Engine> engine = epoch.ncclIfStarted()) {
    const gpu::DeviceScope scope(device_);
    for (const nccl::TaskPtr& task : engine->open()) {
      patience.await([&](Time until) { return engine->wait(*task, until); });
      if (const auto error = errorOf(*task)) std::rethrow_exception(error);
    }
  }
  for (const auto& operation : operations) {
    patience.await([&](Time until) { return epoch.host().wait(*operation, until); });
    // A cancelled receive has not failed.
    if (operation->error() && epoch.fate().ended()) throw BrokenWorldError(*epoch.ending());
  }
  for (const auto& each : onHost) {
    if (const auto job = each.lock(); job && job->operation().done()) job->conclude();
  }
  for (const auto& each : onGpu) {
    if (const auto job = each.lock()) job->awaitVerdict(patience);
  }
  throwIfBroken(epoch);
}

}  // namespace multiworld
