#include "python/channel.h"

#include <ATen/EmptyTensor.h>

#include <algorithm>
#include <cstring>

#include "base/wire.h"

namespace multiworld::python::channel {
namespace {

// multiworld/_aio/peer_link.py continues this list.
constexpr int kHeaderTag = transport::kLowestUserTag;
constexpr int kOverflowTag = kHeaderTag + 1;
constexpr int kTensorTag = kHeaderTag + 2;

constexpr uint16_t kSplit = 1;   // The tensors, and any rest of the metadata, are later messages.
constexpr uint16_t kInline = 2;  // All the metadata is in the header, and then each tensor's bytes.

// A header's fields are followed by as much of the metadata as fits.
struct Fields {
  uint16_t format = 0;
  bool overNccl = false;  // Whether CUDA tensors go that way.
  uint32_t metadataBytes = 0;
};
constexpr size_t kHeaderBytes = 512;
constexpr size_t kFieldBytes = 7;
constexpr size_t kCapacity = kHeaderBytes - kFieldBytes;

at::Tensor emptyOnCpu(c10::IntArrayRef shape, at::ScalarType dtype) {
  return at::detail::empty_cpu(shape, dtype);
}

std::string_view contentOf(const at::Tensor& tensor) {
  return {static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes()};
}

// A tensor of `size` bytes that starts with `content`. Its rest is not initialized.
at::Tensor tensorOf(std::string_view content, size_t size) {
  at::Tensor tensor = emptyOnCpu(static_cast<int64_t>(size), at::kByte);
  content.copy(static_cast<char*>(tensor.data_ptr()), size);
  return tensor;
}

at::Tensor makeHeader(const Fields& fields, std::string_view content) {
  std::string header = encode(fields.format, fields.overNccl, fields.metadataBytes);
  header += content.substr(0, kCapacity);
  header.resize(kHeaderBytes);
  return tensorOf(header, kHeaderBytes);
}

Fields fieldsOf(const at::Tensor& header) {
  Fields fields;
  Reader(contentOf(header)).into(fields.format, fields.overNccl, fields.metadataBytes);
  return fields;
}

bool fitsInline(size_t bytes, c10::ArrayRef<at::Tensor> tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_cpu()) return false;
    bytes += tensor.nbytes();
  }
  return bytes <= kCapacity;
}

py::object decodeInline(std::string_view content, size_t metadataBytes, uint64_t maxBytes) {
  payload::Limit{"bytes for its header", kCapacity}.check(metadataBytes);
  std::string_view rest = content.substr(metadataBytes);
  const auto readTensor = [&rest](const payload::TensorSpec& spec) {
    if (spec.isCuda || spec.bytes() > rest.size()) {
      throw std::invalid_argument("the payload's header lacks the data of a tensor");
    }
    at::Tensor tensor = emptyOnCpu(spec.shape, spec.dtype);
    rest.remove_prefix(rest.copy(static_cast<char*>(tensor.data_ptr()), tensor.nbytes()));
    return tensor;
  };
  return payload::decode(content.substr(0, metadataBytes), maxBytes, readTensor).payload;
}

void addTensors(std::vector<Peer::Part>& parts, c10::ArrayRef<at::Tensor> tensors, bool overNccl) {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.numel() > 0 && !(overNccl && tensor.is_cuda()))
      parts.push_back({kTensorTag, tensor});
  }
}

// Gives the tensor of a finished receive the buffer that it has adopted, if any.
void installAdopted(const Job& job) {
  transport::MessageBuffer& adopted = dynamic_cast<transport::Message&>(job.operation()).adopted;
  if (!adopted) return;
  void* const data = adopted.release();
  job.staging().accesses().front().storage.set_data_ptr_noswap(
      {data, data, transport::freeMessageBuffer, c10::kCPU});
}

}  // namespace

// The GIL is kept while the engine copies, which takes one time slice at most. A thread that gave
// it up might wait for milliseconds to get it back.
std::vector<c10::intrusive_ptr<Work>> Peer::start(bool outgoing, c10::ArrayRef<Part> parts) const {
  prepareThread();
  backend->world()->epoch();  // Throws in a forked child.
  const auto type = outgoing ? c10d::OpType::SEND : c10d::OpType::RECV;
  std::vector<transport::MessagePtr> messages;
  Work::Jobs jobs;
  for (const auto& [tag, tensor] : parts) {
    std::optional<ReleasedGil> released;
    if (tensor.is_cuda()) released.emplace();
    const Route route = backend->dispatcher().gpu().route(tensor, {});
    auto [request, staging] =
        RequestBuilder({epoch->rank(), epoch->size()}, route).transfer(outgoing, tensor, rank, tag);
    const Transfer& transfer = std::get<Transfer>(request);
    const auto& message = messages.emplace_back(
        std::make_shared<transport::Message>(outgoing, rank, tag, transfer.dtype, transfer.buffer));
    message->timeout = backend->world()->timeout();
    message->mayAdopt = tag == kTensorTag && route == Route::kHost;
    jobs.push_back(std::make_shared<Job>(epoch, std::move(staging), message));
  }
  std::vector<c10::intrusive_ptr<Work>> works;
  works.reserve(parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    const CallInfo call{type, outgoing ? "multiworld:send" : "multiworld:recv", parts[i].tensor,
                        parts[i].tensor};
    works.push_back(c10::make_intrusive<Work>(epoch->rank(), call, Work::Jobs{jobs[i]}));
  }
  if (!messages.empty()) epoch->host().postAll(messages);
  return works;
}

std::vector<WorkPtr> send(const Peer& peer, const payload::Snapshot& snapshot, bool overNccl) {
  std::string content = snapshot.metadata();
  const auto metadataBytes = static_cast<uint32_t>(content.size());
  std::vector<Peer::Part> parts;
  if (fitsInline(metadataBytes, snapshot.tensors())) {
    for (const at::Tensor& tensor : snapshot.tensors()) content += contentOf(tensor);
    parts.push_back({kHeaderTag, makeHeader({kInline, false, metadataBytes}, content)});
  } else {
    parts.push_back({kHeaderTag, makeHeader({kSplit, overNccl, metadataBytes}, content)});
    if (metadataBytes > kCapacity) {
      const std::string_view overflow = std::string_view(content).substr(kCapacity);
      parts.push_back({kOverflowTag, tensorOf(overflow, overflow.size())});
    }
    addTensors(parts, snapshot.tensors(), overNccl);
  }
  std::vector<WorkPtr> unfinished;
  for (auto& work : peer.start(true, parts)) {
    if (!work->isSuccess()) unfinished.emplace_back(std::move(work));
  }
  return unfinished;
}

Receiver::Receiver(Peer peer) : peer_(std::move(peer)), header_(tensorOf({}, kHeaderBytes)) {}

WorkPtr Receiver::advance(uint64_t maxBytes, py::handle allocateCuda) {
  for (;;) {
    for (; !pending_.empty(); pending_.pop_front()) {
      const c10::intrusive_ptr<Work>& work = pending_.front();
      const Job& job = *work->jobs().front();
      if (job.isWriting()) return work;
      if (const std::exception_ptr error = work->exception()) std::rethrow_exception(error);
      installAdopted(job);
    }
    switch (step_) {
      case Step::kNothing: start(Step::kHeader, Peer::Part{kHeaderTag, header_}); break;
      case Step::kHeader: onHeader(maxBytes); break;
      case Step::kOverflow: onMetadata(maxBytes, allocateCuda); break;
      case Step::kTensors: return {};
    }
  }
}

py::object Receiver::take() {
  py::object payload = std::move(payload_);
  reset();
  return payload;
}

void Receiver::withdraw() {
  if (step_ == Step::kHeader && !pending_.empty() && pending_.front()->cancel()) reset();
}

void Receiver::reset() {
  step_ = Step::kNothing;
  pending_.clear();
  metadata_.reset();
  payload_ = py::object();
}

void Receiver::start(Step step, c10::ArrayRef<Peer::Part> parts) {
  if (!parts.empty()) std::ranges::move(peer_.start(false, parts), std::back_inserter(pending_));
  step_ = step;
}

void Receiver::onHeader(uint64_t maxBytes) {
  const auto [format, overNccl, metadataBytes] = fieldsOf(header_);
  const std::string_view content = contentOf(header_).substr(kFieldBytes);
  if (format == kInline) {
    payload_ = decodeInline(content, metadataBytes, maxBytes);
    return start(Step::kTensors, {});
  }
  if (format != kSplit) {
    throw std::invalid_argument(
        concat("it has format ", format, ", and this release reads ", kSplit, " and ", kInline));
  }
  payload::checkSize(metadataBytes, {}, maxBytes);
  metadata_ = tensorOf(content, metadataBytes);
  if (metadataBytes <= kCapacity) return start(Step::kOverflow, {});
  start(Step::kOverflow, Peer::Part{kOverflowTag, metadata_.slice(0, kCapacity)});
}

void Receiver::onMetadata(uint64_t maxBytes, py::handle allocateCuda) {
  const bool overNccl = fieldsOf(header_).overNccl;
  const auto allocate = [&](const payload::TensorSpec& spec) {
    if (!spec.isCuda) return emptyOnCpu(spec.shape, spec.dtype);
    return allocateCuda(c10::IntArrayRef(spec.shape).vec(), spec.dtype, overNccl)
        .cast<at::Tensor>();
  };
  payload::Decoded decoded = payload::decode(contentOf(metadata_), maxBytes, allocate);
  std::vector<Peer::Part> parts;
  addTensors(parts, decoded.tensors, overNccl);
  start(Step::kTensors, parts);
  payload_ = std::move(decoded.payload);
}

}  // namespace multiworld::python::channel
