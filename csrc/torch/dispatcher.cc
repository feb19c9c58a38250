#include "torch/dispatcher.h"

#include <algorithm>
#include <iterator>
#include <ranges>

#include "nccl/polling.h"
#include "torch/done_work.h"

namespace multiworld {
namespace {

template <typename T>
void remember(std::vector<std::weak_ptr<T>>& jobs, const std::shared_ptr<T>& job) {
  if (jobs.size() == jobs.capacity()) {
    std::erase_if(jobs, std::mem_fn(&std::weak_ptr<T>::expired));
    jobs.reserve(2 * jobs.size());
  }
  jobs.push_back(job);
}

template <typename T>
void moveTo(std::vector<T>& all, std::vector<T>& more) {
  std::ranges::move(more, std::back_inserter(all));
}

bool isCapturingOn(int device) {
  return nccl::isCapturing(gpu::Stream::current(device).handle);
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
  if (options_.stagedThroughHost || device_ < 0) return;
  const gpu::DeviceScope scope(device_);
  const std::shared_ptr<nccl::Engine> engine = engineOf(*epoch);
  engine->connect();
  if (!wait) return;
  const Operation& outcome = engine->connectWithin(options_.connectTimeout);
  const auto isOver = [&] { return outcome.done() || epoch->status().ended(); };
  Deadline().await([&](Time until) { return nccl::pollUntil(until, isOver); });
  throwIfBroken(*epoch);
}

// Nothing that follows on the current stream may meet a dying kernel of the epoch before.
std::shared_ptr<nccl::Engine> Dispatcher::engineOf(Epoch& epoch) {
  std::shared_ptr<nccl::Engine> engine = epoch.nccl(device_, options_.nccl);
  if (epoch.status().ended()) return engine;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<nccl::Engine> last = std::exchange(lastEngine_, engine).lock();
  lock.unlock();
  if (last == engine) return engine;
  nccl::StreamHandle stream = gpu::Stream::current(device_).handle;
  if (nccl::isCapturing(stream)) return engine;  // Starting a capture waits for the whole device.
  if (last) last->fence(stream);
  graphs_.onEpoch(epoch, stream);
  return engine;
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
  if (options_.stagedThroughHost) return Route::kStaged;
  const gpu::DeviceScope scope(device_);
  if (!options_.allowsGraphs && isCapturingOn(device_)) {
    throw std::invalid_argument(
        "a world's operations can be captured in a CUDA graph only with cuda_graphs=True or "
        "MULTIWORLD_CUDA_GRAPHS=1, because nothing checks a replay's result or deadline");
  }
  return Route::kNccl;
}

// Only the calling thread changes or removes its batch, so using it needs no lock.
Dispatcher::Batch* Dispatcher::openBatch(Batching batching) {
  if (!hasBatches_ || batching == Batching::kBypass) return nullptr;
  const std::lock_guard lock(mutex_);
  const auto found = batches_.find(std::this_thread::get_id());
  return found != batches_.end() && !found->second.abandoned ? &found->second : nullptr;
}

std::shared_ptr<Epoch> Dispatcher::epoch() {
  std::shared_ptr<Epoch> current = world_.epoch();  // Throws in a forked child.
  const Batch* batch = openBatch();
  if (batch == nullptr || batch->epoch == current) return current;
  throw supersededError(world_.name(), batch->epoch->view().epoch, batch->epoch->rank());
}

void Dispatcher::separateBatchFrom(const Staging& collective) {
  if (const Batch* batch = openBatch()) batch->transfers->separateFrom(collective);
}

Dispatcher::WorkPtr Dispatcher::issued(c10::intrusive_ptr<HostWork> work, Batching batching) {
  for (const auto& job : work->jobs()) {
    if (job->isConcluded()) continue;
    const std::lock_guard lock(mutex_);
    remember(hostJobs_, job);
  }
  if (Batch* batch = openBatch(batching)) {
    batch->jobs.append(work->jobs());
    batch->outputs.insert(batch->outputs.end(), work->outputs().begin(), work->outputs().end());
  }
  return work;
}

Dispatcher::WorkPtr Dispatcher::issue(const std::shared_ptr<Epoch>& epoch, const CallInfo& call,
                                      transport::MessagePtr message, Staging staging,
                                      Batching batching) {
  std::shared_ptr<Job> job;
  if (const Batch* batch = openBatch(batching)) {
    const auto startEarly = [weak = std::weak_ptr(batch->transfers)] {
      if (const auto transfers = weak.lock()) transfers->start();
    };
    job = std::make_shared<Job>(epoch, std::move(message), std::move(staging), startEarly);
    batch->transfers->add(job);
  } else {
    epoch->host().post(message, world_.timeout());
    job = std::make_shared<Job>(epoch, std::move(message), std::move(staging));
  }
  return issued(c10::make_intrusive<HostWork>(epoch->rank(), call.type, call.title, call.inputs,
                                              HostWork::Jobs{std::move(job)}, call.outputs.vec()),
                batching);
}

Dispatcher::WorkPtr Dispatcher::issue(const std::shared_ptr<Epoch>& epoch, const CallInfo& call,
                                      NcclBatch batch, Duration timeout, Batching batching) {
  Batch* const open = openBatch(batching);
  WorkPtr work;
  tracer_.profile(*epoch, call, batch.entries, [&] {
    if (open == nullptr) {
      work = submit(epoch, call, std::move(batch), timeout, nccl::Form::kSingle);
      return;
    }
    moveTo(open->deferred.entries, batch.entries);
    moveTo(open->deferred.stagings, batch.stagings);
    open->outputs.insert(open->outputs.end(), call.outputs.begin(), call.outputs.end());
  });
  return work;
}

Dispatcher::WorkPtr Dispatcher::submit(const std::shared_ptr<Epoch>& epoch, const CallInfo& call,
                                       NcclBatch batch, Duration timeout, nccl::Form form) {
  const gpu::DeviceScope scope(device_);
  auto engine = engineOf(*epoch);
  const gpu::Stream stream = gpu::Stream::current(device_);
  const bool captured = options_.allowsGraphs && nccl::isCapturing(stream.handle);
  if (captured) graphs_.onCapture(*epoch, device_, stream.handle);

  const auto job = std::make_shared<NcclJob>(epoch, std::move(engine), stream,
                                             nccl::Submission{.entries = std::move(batch.entries),
                                                              .timeout = timeout,
                                                              .form = form,
                                                              .synchronous = call.synchronous,
                                                              .captured = captured,
                                                              .timed = timing_ && !captured},
                                             std::move(batch.stagings));
  auto work = c10::make_intrusive<NcclWork>(call, job, options_.blockingWait);
  nccl::Task& task = job->task();
  if (!captured) tracer_.record(*epoch, call, task);
  if (task.ready || !task.launched.done()) {
    job->forbidResizing();
    const std::lock_guard lock(mutex_);
    remember(ncclJobs_, job);
  }
  if (!task.launched.done()) {
    // A captured launch that came after the end of the capture would run at once.
    const bool evenIfConnecting = captured || (options_.dropIn && task.collectiveCount > 0);
    hooks.withoutGil([&] {
      if (evenIfConnecting) return job->awaitLaunch();
      Deadline().await(
          [&task](Time until) { return nccl::Engine::awaitPromptLaunch(task, until); });
    });
  }
  // The kernel is on the caller's stream, so a wait would do nothing. Torch's backend, too, returns
  // no Work then.
  if (task.ready || options_.blockingWait || epoch->status().ended()) return work;
  task.committed = true;
  job->orderCurrentStream();
  return {};
}

void Dispatcher::dropBatch() {
  if (openBatch() == nullptr) return;
  takeBatch();
  hooks.forgetBatch(world_);
}

void Dispatcher::abandonBatch() {
  const Batch* open = openBatch();
  if (open == nullptr) return;
  Batch batch;
  batch.abandoned = std::make_exception_ptr(
      supersededError(world_.name(), open->epoch->view().epoch, open->epoch->rank()));
  dropBatch();
  putBatch(std::move(batch));
}

void Dispatcher::startBatch() {
  Batch batch;
  batch.epoch = world_.epoch();
  batch.transfers = std::make_shared<TransferBatch>(world_.timeout());
  takeBatch();
  putBatch(std::move(batch));
}

void Dispatcher::putBatch(Batch batch) {
  const std::lock_guard lock(mutex_);
  batches_.emplace(std::this_thread::get_id(), std::move(batch));
  hasBatches_ = true;
}

Dispatcher::Batch Dispatcher::takeBatch() {
  const std::lock_guard lock(mutex_);
  auto entry = batches_.extract(std::this_thread::get_id());
  hasBatches_ = !batches_.empty();
  return entry ? std::move(entry.mapped()) : Batch{};
}

Dispatcher::WorkPtr Dispatcher::endBatch() {
  Batch batch = takeBatch();
  if (batch.abandoned) {
    return c10::make_intrusive<DoneWork>(world_.epoch()->rank(), c10d::OpType::COALESCED, nullptr,
                                         Tensors(), batch.abandoned);
  }
  if (batch.deferred.entries.empty()) {
    if (batch.transfers) batch.transfers->start();
    return c10::make_intrusive<HostWork>(world_.epoch()->rank(), c10d::OpType::COALESCED, nullptr,
                                         Tensors(), std::move(batch.jobs),
                                         std::move(batch.outputs));
  }
  if (!batch.jobs.empty()) {
    throw std::invalid_argument(
        "a batch cannot mix CPU and CUDA tensors; only its CPU collectives have been started");
  }
  std::vector<Operand> operands;
  for (size_t i = 0; const Staging& staging : batch.deferred.stagings) {
    staging.listOperands(i++, operands);
  }
  requireIndependent(operands);
  const CallInfo call{c10d::OpType::COALESCED, "multiworld:coalesced", {}, batch.outputs};
  WorkPtr work;
  tracer_.profile(*batch.epoch, call, batch.deferred.entries, [&] {
    work = submit(batch.epoch, call, std::move(batch.deferred), world_.timeout(),
                  nccl::Form::kBatched);
  });
  return work;
}

void Dispatcher::reportUnnoticedFailure() {
  if (!options_.dropIn || device_ < 0) return;
  const std::shared_ptr<Epoch> epoch = world_.epoch();
  const std::shared_ptr<nccl::Engine> engine = epoch->ncclIfStarted();
  if (!engine || epoch->wasAnyFailureReported() || !engine->hasLostResults()) return;
  const auto error = epoch->breakage();
  if (!error) return;
  Failure failure = error->failure;
  failure.detail += ". The program has not noticed, and CUDA tensors that it used may hold garbage";
  throw BrokenWorldError(BrokenWorld(error->world, error->epoch, std::move(failure)));
}

void Dispatcher::drainGpu() {
  if (device_ < 0) return;
  const std::shared_ptr<Epoch> epoch = world_.epoch();
  const std::shared_ptr<nccl::Engine> engine = epoch->ncclIfStarted();
  if (!engine) return;
  const gpu::DeviceScope scope(device_);
  hooks.withoutGil([&] {
    const Deadline unlimited;
    awaitCurrentStream(*epoch, unlimited);
    for (const nccl::TaskPtr& task : engine->open()) {
      if (task->number != 0) unlimited.await([&](Time until) { return engine->wait(task, until); });
    }
    engine->fence(gpu::Stream::current(device_).handle);
    allowResizingOfFinished();
  });
}

void Dispatcher::allowResizingOfFinished() {
  std::unique_lock lock(mutex_);
  const auto jobs = ncclJobs_;
  lock.unlock();
  for (const auto& each : jobs) {
    if (const auto job = each.lock(); job && job->task().done()) job->allowResizing();
  }
}

// Returns early if the epoch ends. Replays of CUDA graphs are on the stream, and nowhere else.
void Dispatcher::awaitCurrentStream(const Epoch& epoch, const Deadline& deadline) {
  if (isCapturingOn(device_)) {
    throw std::invalid_argument(
        "a CUDA graph cannot capture barrier() or synchronize(), which wait on the host");
  }
  const nccl::Event drained = nccl::recordEvent(device_, gpu::Stream::current(device_).handle);
  const auto isOver = [&] { return epoch.status().ended() || nccl::hasPassed(drained); };
  deadline.await([&](Time until) { return nccl::pollUntil(until, isOver); });
  graphs_.check(epoch);
}

void Dispatcher::synchronize(const Deadline& deadline) {
  const std::shared_ptr<Epoch> epoch = world_.epoch();
  try {
    awaitIssued(*epoch, deadline);
  } catch (const BrokenWorldError&) {
    epoch->markReported();
    if (const auto engine = epoch->ncclIfStarted()) {
      const gpu::DeviceScope scope(device_);
      engine->fence(gpu::Stream::current(device_).handle);
    }
    throw;
  }
}

void Dispatcher::awaitIssued(Epoch& epoch, const Deadline& deadline) {
  if (const Batch* batch = openBatch()) batch->transfers->start();
  std::unique_lock lock(mutex_);
  const auto hostJobs = hostJobs_;
  lock.unlock();

  const std::vector<std::shared_ptr<Operation>> operations = epoch.host().pending();
  if (const std::shared_ptr<nccl::Engine> engine = epoch.ncclIfStarted()) {
    const gpu::DeviceScope scope(device_);
    if (graphs_.hasGraphs()) awaitCurrentStream(epoch, deadline);
    // The newest first: it usually ends last, so the others then need no sleep of their own.
    const std::vector<nccl::TaskPtr> tasks = engine->open();
    for (const nccl::TaskPtr& task : std::views::reverse(tasks)) {
      deadline.await([&](Time until) { return engine->wait(task, until); });
      if (const auto error = errorOf(*task)) std::rethrow_exception(error);
    }
  }
  for (const auto& operation : operations) {
    deadline.await([&](Time until) { return epoch.host().wait(*operation, until); });
    // A cancelled receive has not failed.
    if (operation->error() && epoch.status().ended()) throw BrokenWorldError(*epoch.ending());
  }
  for (const auto& each : hostJobs) {
    if (const auto job = each.lock(); job && job->operation().done()) job->conclude();
  }
  allowResizingOfFinished();
  throwIfBroken(epoch);
  if (epoch.takeLostResult()) throw ResultLost();
}

}  // namespace multiworld
