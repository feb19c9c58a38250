#include "torch/dispatcher.h"

#include <algorithm>
#include <iterator>
#include <ranges>

#include "nccl/streams.h"
#include "torch/fake_engine.h"

namespace multiworld {
namespace {

// Throws std::invalid_argument if one request writes memory that another uses.
void requireIndependent(std::span<const StagedRequest> requests) {
  if (requests.size() < 2) return;
  std::vector<Operand> operands;
  for (size_t i = 0; i < requests.size(); ++i) requests[i].staging.listOperands(i, operands);
  forEachConflict(std::move(operands), [](const Operand& first, const Operand& second) {
    if (first.operation == second.operation) return;
    const auto [earlier, later] = std::minmax(first.operation, second.operation);
    throw std::invalid_argument(concat("operations ", earlier, " and ", later,
                                       " of this call share memory that one of them writes"));
  });
}

std::shared_ptr<Engine> hostEngineFor(const std::shared_ptr<Epoch>& epoch, Route route,
                                      const Staging& staging) {
  if (route == Route::kFake) return std::make_shared<FakeEngine>(*epoch, staging.bufferOptions());
  return {epoch, &epoch->host()};
}

}  // namespace

std::shared_ptr<Epoch> Dispatcher::epoch() {
  std::shared_ptr<Epoch> current = world_.epoch();  // Throws in a forked child.
  const Batch* batch = batches_.find();
  if (batch == nullptr || batch->epoch == current) return current;
  throw supersededError(world_.name(), *batch->epoch);
}

Dispatcher::WorkPtr Dispatcher::issue(const std::shared_ptr<Epoch>& epoch, const CallInfo& call,
                                      Route route, std::span<StagedRequest> requests,
                                      Duration timeout, Batching batching) {
  requireIndependent(requests);
  Batch* const batch = batching == Batching::kJoin ? batches_.find() : nullptr;
  WorkPtr work;
  if (route != Route::kDevice) {
    work = issueOnHost(epoch, call, route, requests, timeout, batch);
  } else {
    tracer_.profile(*epoch, call, requests[0].request, [&] {
      if (batch != nullptr) {
        std::ranges::move(requests, std::back_inserter(batch->deviceRequests));
      } else {
        work = issueOnDevice(epoch, call, requests, {.timeout = timeout});
      }
    });
  }
  if (batch != nullptr) std::ranges::copy(call.outputs, std::back_inserter(batch->outputs));
  return work;
}

Dispatcher::WorkPtr Dispatcher::issueOnHost(const std::shared_ptr<Epoch>& epoch,
                                            const CallInfo& call, Route route,
                                            std::span<StagedRequest> requests, Duration timeout,
                                            Batch* batch) {
  const bool isTransfer =
      !requests.empty() && std::holds_alternative<Transfer>(requests[0].request);
  if (batch != nullptr && !isTransfer) {
    for (const StagedRequest& request : requests) batch->transfers->separateFrom(request.staging);
  }
  // A fake operation is done at once, so it is never held or ordered.
  const bool held = isTransfer && batch != nullptr && route != Route::kFake;
  const bool ordered = !isTransfer && route != Route::kFake;
  Work::Jobs jobs;
  for (StagedRequest& request : requests) {
    auto engine = hostEngineFor(epoch, route, request.staging);
    jobs.push_back(ordered ? sequencer_.start(epoch, std::move(engine), request,
                                              {.timeout = timeout, .synchronous = call.synchronous})
                           : std::make_shared<Job>(epoch, std::move(engine), std::span(&request, 1),
                                                   SubmitOptions{timeout, held}));
    if (held) batch->transfers->add(jobs.back());
    track(jobs.back());
  }
  if (batch != nullptr) batch->hostJobs.append(jobs);
  return c10::make_intrusive<Work>(epoch->rank(), call, std::move(jobs));
}

Dispatcher::WorkPtr Dispatcher::adopt(const std::shared_ptr<Epoch>& epoch, const CallInfo& call,
                                      Staging staging, OperationPtr operation) {
  const auto job = std::make_shared<Job>(epoch, std::move(staging), std::move(operation));
  sequencer_.forgetFinished();
  sequencer_.add(job);
  track(job);
  return c10::make_intrusive<Work>(epoch->rank(), call, Work::Jobs{job});
}

Dispatcher::WorkPtr Dispatcher::issueOnDevice(const std::shared_ptr<Epoch>& epoch,
                                              const CallInfo& call,
                                              std::span<StagedRequest> requests,
                                              SubmitOptions options) {
  const GpuOptions& settings = gpu_.options();
  const int device = gpu_.device().value_or(-1);  // Choosing the route has bound one.
  const c10::DeviceGuard onDevice(gpu::cuda(device));
  const std::shared_ptr<DeviceEngine> engine = gpu_.engineOf(*epoch);
  const gpu::Stream stream = gpu::Stream::current(device);
  const bool captured = settings.allowsGraphs && nccl::isCapturing(stream.handle);
  if (captured) gpu_.graphs().onCapture(*epoch, device, stream.handle);
  options.synchronous = call.synchronous;
  options.captured = captured;
  options.timed = timing_ && !captured;

  const Request first = requests[0].request;  // A copy, since the job moves from the requests.
  const auto job = std::make_shared<Job>(epoch, engine, requests, std::move(options), stream);
  auto work =
      c10::make_intrusive<Work>(epoch->rank(), call, Work::Jobs{job}, settings.blockingWait);
  Operation& operation = job->operation();
  if (!captured) tracer_.record(*epoch, call, first, operation);
  track(job);

  if (!operation.at(Stage::kLaunched).done()) {
    // A captured launch that came after the end of the capture would run at once.
    const bool evenIfConnecting = captured || (settings.dropIn && operation.sequence != 0);
    hooks.withoutGil([&] {
      if (evenIfConnecting) return job->awaitLaunch();
      Deadline().await([&](Time until) { return engine->awaitPromptLaunch(operation, until); });
    });
  }
  if (!engine->runsOnCallersStream(operation) || settings.blockingWait || epoch->status().ended()) {
    return work;
  }
  job->fenceCurrentStream();
  return {};
}

void Dispatcher::startBatch() {
  batches_.replace({world_.epoch(), std::make_shared<TransferBatch>()});
}

Dispatcher::WorkPtr Dispatcher::endBatch() {
  Batch batch = batches_.take();
  CallInfo call{.type = c10d::OpType::COALESCED, .outputs = batch.outputs};
  const int rank = world_.epoch()->rank();
  if (batch.abandoned) return c10::make_intrusive<Work>(rank, call, batch.abandoned);
  if (batch.deviceRequests.empty()) {
    if (batch.transfers) batch.transfers->start();
    return c10::make_intrusive<Work>(rank, call, std::move(batch.hostJobs));
  }
  if (!batch.hostJobs.empty()) {
    throw std::invalid_argument(
        "a batch cannot mix CPU and CUDA tensors; only its CPU collectives have been started");
  }
  requireIndependent(batch.deviceRequests);
  call.title = "multiworld:coalesced";
  WorkPtr work;
  tracer_.profile(*batch.epoch, call, batch.deviceRequests[0].request, [&] {
    work = issueOnDevice(batch.epoch, call, batch.deviceRequests,
                         {.timeout = world_.timeout(), .batched = true});
  });
  return work;
}

void Dispatcher::dropBatch() {
  if (batches_.find() == nullptr) return;
  batches_.take();
  hooks.forgetBatch(world_);
}

void Dispatcher::abandonBatch() {
  const Batch* open = batches_.find();
  if (open == nullptr) return;
  Batch marker;
  marker.abandoned = std::make_exception_ptr(supersededError(world_.name(), *open->epoch));
  dropBatch();
  batches_.replace(std::move(marker));
}

void Dispatcher::track(const std::shared_ptr<Job>& job) {
  if (job->isConcluded()) return;
  const std::lock_guard lock(mutex_);
  if (jobs_.size() == jobs_.capacity()) {
    std::erase_if(jobs_, std::mem_fn(&std::weak_ptr<Job>::expired));
    jobs_.reserve(2 * jobs_.size());
  }
  jobs_.push_back(job);
}

void Dispatcher::concludeFinished() {
  std::unique_lock lock(mutex_);
  const auto jobs = jobs_;
  lock.unlock();
  for (const auto& each : jobs) {
    if (const auto job = each.lock(); job && job->operation().done()) job->conclude();
  }
}

void Dispatcher::drainGpu() {
  if (!gpu_.device()) return;
  const std::shared_ptr<Epoch> epoch = world_.epoch();
  const std::shared_ptr<DeviceEngine> engine = epoch->deviceEngine();
  if (!engine) return;
  const c10::DeviceGuard onDevice(gpu::cuda(engine->device()));
  hooks.withoutGil([&] {
    const Deadline unlimited;
    gpu_.awaitCurrentStream(*epoch, unlimited);
    for (const OperationPtr& operation : engine->pending()) {
      if (operation->sequence == 0) continue;
      unlimited.await([&](Time until) { return engine->wait(operation, until); });
    }
    engine->fenceAborted(gpu::Stream::current(engine->device()).handle);
    concludeFinished();
  });
}

void Dispatcher::synchronize(const Deadline& deadline) {
  const std::shared_ptr<Epoch> epoch = world_.epoch();
  try {
    awaitIssued(*epoch, deadline);
  } catch (const BrokenWorldError&) {
    if (const auto engine = epoch->deviceEngine()) {
      const c10::DeviceGuard onDevice(gpu::cuda(engine->device()));
      engine->fenceAborted(gpu::Stream::current(engine->device()).handle);
    }
    throw;
  }
}

void Dispatcher::awaitIssued(Epoch& epoch, const Deadline& deadline) {
  // The newest operation usually ends last, so waiting for it first spares the others a sleep each.
  const auto awaitAll = [&](Engine& owner, const std::vector<OperationPtr>& operations) {
    for (const OperationPtr& operation : std::views::reverse(operations)) {
      deadline.await([&](Time until) { return owner.wait(operation, until); });
      // While the epoch lasts, the only error is that of a cancelled receive, which is no failure.
      if (operation->error() && epoch.status().ended()) throw BrokenWorldError(*epoch.endError());
    }
  };
  if (const Batch* batch = batches_.find()) batch->transfers->start();
  const std::vector<OperationPtr> onHost = epoch.host().pending();
  const std::shared_ptr<DeviceEngine> engine = epoch.deviceEngine();
  if (engine) {
    const c10::DeviceGuard onDevice(gpu::cuda(engine->device()));
    // The engine does not see replays of CUDA graphs. Only the stream does.
    if (gpu_.graphs().hasGraphs()) gpu_.awaitCurrentStream(epoch, deadline);
    awaitAll(*engine, engine->pending());
  }
  awaitAll(epoch.host(), onHost);
  concludeFinished();
  throwIfBroken(epoch);
  // Leaving an epoch aborts its kernels without breaking it, and they may no longer be pending.
  if (engine && engine->hasLostResults()) throw BrokenWorldError(*epoch.endError());
  if (epoch.takeLostResult()) throw ResultLost();
}

}  // namespace multiworld
