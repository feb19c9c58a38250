#include "nccl/group.h"

#include <algorithm>
#include <chrono>
#include <list>
#include <utility>

#include "nccl/arithmetic.h"

namespace virtual_gpu {
namespace {

// What a group holds for one communicator.
struct Batch {
  Communicator* communicator;
  const char* name = nullptr;
  Stream* stream = nullptr;
  std::vector<Call> calls{};
  std::function<Result()> job{};
};

struct Group {
  int depth = 0;
  Result error = kSuccess;
  std::vector<Batch> batches;
  std::vector<Communicator*> freed;
};

thread_local Group group;

Batch& batchOf(Communicator& communicator) {
  const auto known = std::ranges::find(group.batches, &communicator, &Batch::communicator);
  return known != group.batches.end() ? *known : group.batches.emplace_back(Batch{&communicator});
}

std::string problemWith(const Call& call, const Communicator& communicator, Stream* stream) {
  if (communicator.state == kInProgress) return "while the last call is in progress";
  if (sizeOfType(call.type) == 0) return "with an unknown type";
  if (call.peer < 0 || call.peer >= communicator.size) return "with a peer that does not exist";
  if (call.op < kSum || call.op > kAvg) {
    const auto factor = communicator.factors.find(call.op);
    if (factor == communicator.factors.end()) return "with an unknown reduction";
    if (factor->second.type != call.type) return "with a reduction that was made for another type";
  }
  if (deviceOf(stream) != communicator.device) {
    return "on the wrong device: its communicator is on " + nameOf(communicator.device) +
           " and its stream on " + nameOf(deviceOf(stream));
  }
  for (const Batch& batch : group.batches) {
    if (batch.communicator->blocking != communicator.blocking) {
      return "in a group that mixes blocking and nonblocking communicators";
    }
    if (batch.communicator == &communicator && batch.stream != nullptr && batch.stream != stream) {
      return "with two streams for one communicator in a group, which is not imitated";
    }
  }
  return {};
}

Result add(const char* name, Call call, Communicator* communicator, void* handle) {
  if (communicator == nullptr) return fail(kInvalidArgument, "the communicator is null");
  const Visit visit(*communicator, name);
  if (!visit.valid) return kInvalidArgument;
  std::this_thread::sleep_for(std::chrono::microseconds(knobs.call_delay_us));
  Stream* const stream = streamOf(handle, communicator->device);
  Result result = communicator->state;
  if (const std::string problem = problemWith(call, *communicator, stream); !problem.empty()) {
    complain(name + (" was called " + problem));
    result = fail(kInvalidArgument, problem);
  } else if (knobs.refuse_calls != 0) {
    result = fail(kInvalidArgument, "said the imitation");
  } else if (result == kSuccess && knobs.network_error == communicator->number) {
    result = fail(kRemoteError, "said the imitation");
  }
  if (result != kSuccess) {
    if (!communicator->blocking) communicator->state = result;
    return result;
  }
  if (call.op > kAvg) {
    call.factor = communicator->factors.at(call.op);
    call.op = kPreMulSum;
  }
  if (call.count == 0 && !call.isTransfer()) return kSuccess;
  Batch& batch = batchOf(*communicator);
  batch.name = batch.name == nullptr || batch.name == name ? name : "a group of NCCL calls";
  batch.stream = stream;
  batch.calls.push_back(call);
  return kSuccess;
}

Result finish(Batch& batch) {
  if (batch.job) return batch.job();
  std::this_thread::sleep_for(std::chrono::microseconds(knobs.launch_delay_us));
  if (const Result failed = batch.communicator->awaitConnections(batch.calls)) return failed;
  return batch.communicator->launch(batch.name, batch.stream, std::move(batch.calls));
}

Result run(std::vector<Batch>& batches) {
  std::list<Visit> visits;
  for (const Batch& batch : batches) {
    if (!visits.emplace_back(*batch.communicator, "ncclGroupEnd").valid) return kInvalidArgument;
  }
  for (const Batch& batch : batches) {
    if (batch.job) continue;
    ++knobs.groups;
    batch.communicator->offerConnections(batch.calls);
  }
  // One thread may start several ranks of a communicator, so all jobs but the last get a thread.
  std::atomic<Result> result = kSuccess;
  std::vector<std::thread> helpers;
  for (Batch& batch : batches) {
    const auto finishBlocking = [&result, &batch] {
      if (const Result failed = finish(batch)) {
        result = failed;
        if (batch.job) batch.communicator->state = failed;
      }
    };
    if (!batch.communicator->blocking) {
      batch.communicator->startJob([batch]() mutable { return finish(batch); });
      result = kInProgress;
    } else if (batch.job && &batch != &batches.back()) {
      helpers.emplace_back(finishBlocking);
    } else {
      finishBlocking();
    }
  }
  for (std::thread& helper : helpers) helper.join();
  return result;
}

}  // namespace

void startGroup() {
  ++group.depth;
}

Result endGroup() {
  if (group.depth == 0) {
    complain("ncclGroupEnd was called outside a group");
    return kInvalidUsage;
  }
  if (--group.depth > 0) return kSuccess;
  Group ended = std::exchange(group, {});
  Result result = ended.error != kSuccess ? ended.error : run(ended.batches);
  for (Communicator* const communicator : ended.freed) {
    if (const Result failed = communicator->free()) result = failed;
  }
  return result;
}

Result enqueue(const char* name, Call call, Communicator* communicator, void* stream) {
  startGroup();
  const Result result = add(name, call, communicator, stream);
  if (result != kSuccess) group.error = result;
  const Result ended = endGroup();
  return result != kSuccess ? result : ended;
}

Result defer(Communicator& communicator, std::function<Result()> job) {
  startGroup();
  group.batches.push_back({.communicator = &communicator, .job = std::move(job)});
  return endGroup();
}

Result freeAtEndOfGroup(Communicator& communicator) {
  startGroup();
  group.freed.push_back(&communicator);
  return endGroup();
}

}  // namespace virtual_gpu
