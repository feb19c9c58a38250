#include "torch/requests.h"

#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "base/text.h"
#include "nccl/calls.h"
#include "torch/arguments.h"

namespace multiworld {
namespace {

using collectives::Call;
using collectives::Kind;

at::Tensor factorOf(const c10d::ReduceOp& op) {
  const auto* factor = dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  if (factor == nullptr) throw std::invalid_argument("ReduceOp.PREMUL_SUM needs a factor");
  return factor->tensor_factor.defined() ? factor->tensor_factor.reshape({})
                                         : at::scalar_tensor(factor->double_factor, at::kDouble);
}

Staging::Combine combinerOf(const c10d::ReduceOp& op) {
  using Tensor = const at::Tensor&;
  switch (op.op_) {
    case c10d::ReduceOp::SUM: return [](Tensor all, Tensor more) { all.add_(more); };
    case c10d::ReduceOp::PRODUCT: return [](Tensor all, Tensor more) { all.mul_(more); };
    case c10d::ReduceOp::MIN: return [](Tensor all, Tensor more) { all.copy_(all.minimum(more)); };
    case c10d::ReduceOp::MAX: return [](Tensor all, Tensor more) { all.copy_(all.maximum(more)); };
    case c10d::ReduceOp::BAND: return [](Tensor all, Tensor more) { all.bitwise_and_(more); };
    case c10d::ReduceOp::BOR: return [](Tensor all, Tensor more) { all.bitwise_or_(more); };
    case c10d::ReduceOp::BXOR: return [](Tensor all, Tensor more) { all.bitwise_xor_(more); };
    default: throw std::invalid_argument("ReduceOp.AVG and PREMUL_SUM take one tensor per rank");
  }
}

void requireElements(const Call& call, Bytes block, size_t bytes, const char* what) {
  if (block.size() == bytes) return;
  const size_t element = sizeOf(call.dtype);
  throw std::invalid_argument(concat(nameOf(call.kind), " needs ", bytes / element, " elements in ",
                                     what, ", not ", block.size() / element));
}

std::vector<Bytes> equalBlocks(Bytes data, size_t count) {
  std::vector<Bytes> blocks(count);
  const size_t size = data.size() / count;
  for (size_t i = 0; i < count; ++i) blocks[i] = data.subspan(i * size, size);
  return blocks;
}

}  // namespace

Reduction reductionOf(c10d::ReduceOp::RedOpType op) {
  switch (op) {
    case c10d::ReduceOp::SUM:
    case c10d::ReduceOp::PREMUL_SUM: return Reduction::kSum;
    case c10d::ReduceOp::AVG: return Reduction::kAvg;
    case c10d::ReduceOp::PRODUCT: return Reduction::kProduct;
    case c10d::ReduceOp::MIN: return Reduction::kMin;
    case c10d::ReduceOp::MAX: return Reduction::kMax;
    case c10d::ReduceOp::BAND: return Reduction::kAnd;
    case c10d::ReduceOp::BOR: return Reduction::kOr;
    case c10d::ReduceOp::BXOR: return Reduction::kXor;
    default: throw std::invalid_argument("this ReduceOp is not a reduction");
  }
}

bool averagesNarrowIntegers(DType dtype, Reduction reduction) {
  const bool isInteger = dtype >= DType::kInt8 && dtype <= DType::kUInt64;
  return reduction == Reduction::kAvg && isInteger && sizeOf(dtype) < sizeof(int64_t);
}

int checkedRank(int64_t rank, int size, const char* role) {
  if (rank >= 0 && rank < size) return static_cast<int>(rank);
  throw std::invalid_argument(
      concat("the ", role, " must be a rank of the world, 0 to ", size - 1, ", not ", rank));
}

StagedRequest RequestBuilder::transfer(bool outgoing, const at::Tensor& tensor,
                                       std::optional<int> peer, int tag) const {
  if (route_ == Route::kDevice && !peer) {
    throw std::invalid_argument(
        "NCCL cannot receive from any source: name one, or use transport=\"host\"");
  }
  const int rank =
      peer ? checkedRank(*peer, team_.size, outgoing ? "destination" : "source") : kAnySource;
  Staging staging(route_);
  const Bytes buffer = outgoing ? staging.input(tensor) : staging.output(tensor);
  return {Transfer{outgoing, rank, tag, dtypeOf(tensor), buffer}, std::move(staging)};
}

// In a fake world a broadcast leaves the tensor unchanged, so it is an input on every rank.
StagedRequest RequestBuilder::broadcast(const at::Tensor& tensor, int64_t root) const {
  StagedRequest request = begin(Kind::kBroadcast, dtypeOf(tensor));
  request.call().root = checkedRank(root, team_.size, "source");
  const StageMethod receiving = route_ == Route::kFake ? &Staging::inPlace : &Staging::output;
  request.call().own =
      (request.staging.*(root == team_.rank ? &Staging::input : receiving))(tensor);
  return request;
}

StagedRequest RequestBuilder::allReduce(const at::Tensor& tensor, const c10d::ReduceOp& op) const {
  StagedRequest request = reducing(Kind::kAllReduce, tensor, op);
  request.call().own = request.staging.inPlace(tensor);
  return request;
}

StagedRequest RequestBuilder::reduce(const at::Tensor& tensor, const c10d::ReduceOp& op,
                                     int64_t root) const {
  StagedRequest request = reducing(Kind::kReduce, tensor, op);
  request.call().root = checkedRank(root, team_.size, "destination");
  request.call().own =
      root == team_.rank ? request.staging.inPlace(tensor) : request.staging.input(tensor);
  return request;
}

StagedRequest RequestBuilder::allReduceDiscarded(const at::Tensor& tensor,
                                                 const c10d::ReduceOp& op) const {
  StagedRequest request = reducing(Kind::kAllReduce, tensor, op);
  request.call().own = request.staging.scratch(tensor);
  return request;
}

StagedRequest RequestBuilder::broadcastToMany(Tensors tensors, const at::Tensor& sent,
                                              int64_t root) const {
  StagedRequest request = begin(Kind::kBroadcast, dtypeOf(sent));
  request.call().root = checkedRank(root, team_.size, "source");
  const bool reads = root == team_.rank || route_ == Route::kFake;
  request.call().own = request.staging.joined(1, reads ? sent : Tensors(), tensors);
  request.staging.requireSeparateOutputs();
  return request;
}

StagedRequest RequestBuilder::allReduceMany(Tensors tensors, const c10d::ReduceOp& op) const {
  StagedRequest request = reducing(Kind::kAllReduce, tensors.front(), op);
  request.call().own = request.staging.joined(1, tensors, tensors, combinerOf(op));
  request.staging.requireSeparateOutputs();
  return request;
}

StagedRequest RequestBuilder::allGatherMany(const std::vector<std::vector<at::Tensor>>& outputs,
                                            Tensors inputs) const {
  arguments::requireSameLength(outputs.size(), inputs.size());
  const int64_t blocks = std::ssize(inputs) * team_.size;
  for (const auto& list : outputs) {
    if (std::ssize(list) == blocks) continue;
    throw std::invalid_argument(concat("all_gather of ", inputs.size(), " tensors per rank needs ",
                                       "lists of ", blocks, " outputs, not ", list.size()));
  }
  StagedRequest request = begin(Kind::kAllGather, dtypeOf(inputs.front()));
  Call& call = request.call();
  call.own = request.staging.joined(std::ssize(inputs), inputs, {});
  const Bytes all = request.staging.joined(blocks, {}, arguments::flattened(outputs));
  requireElements(call, all, call.own.size() * team_.size, "each list of outputs");
  call.received = equalBlocks(all, team_.size);
  request.collective().flat = true;
  return finished(std::move(request));
}

StagedRequest RequestBuilder::gather(Tensors outputs, const at::Tensor& input, int64_t root) const {
  StagedRequest request = begin(Kind::kGather, dtypeOf(input));
  Call& call = request.call();
  call.root = checkedRank(root, team_.size, "destination");
  call.own = request.staging.input(input);
  if (root == team_.rank) call.received = stageEach(request, &Staging::output, outputs);
  for (const Bytes block : call.received) {
    requireElements(call, block, call.own.size(), "each output");
  }
  return finished(std::move(request));
}

StagedRequest RequestBuilder::scatter(const at::Tensor& output, Tensors inputs,
                                      int64_t root) const {
  StagedRequest request = begin(Kind::kScatter, dtypeOf(output));
  Call& call = request.call();
  call.root = checkedRank(root, team_.size, "source");
  call.own = request.staging.output(output);
  if (root == team_.rank) call.sent = stageEach(request, &Staging::input, inputs);
  for (const Bytes block : call.sent) requireElements(call, block, call.own.size(), "each input");
  return finished(std::move(request));
}

StagedRequest RequestBuilder::allGather(Tensors outputs, const at::Tensor& input) const {
  StagedRequest request = begin(Kind::kAllGather, dtypeOf(input));
  Call& call = request.call();
  call.own = request.staging.input(input);
  request.collective().flat = isWorthJoining(outputs, input);
  call.received = request.collective().flat
                      ? equalBlocks(request.staging.joined(team_.size, {}, outputs), team_.size)
                      : stageEach(request, &Staging::output, outputs);
  requireElements(call, call.received[team_.rank], call.own.size(), "this rank's output");
  return finished(std::move(request));
}

StagedRequest RequestBuilder::allGatherFlat(const at::Tensor& output,
                                            const at::Tensor& input) const {
  StagedRequest request = begin(Kind::kAllGather, dtypeOf(input));
  Call& call = request.call();
  call.own = request.staging.input(input);
  const Bytes all = request.staging.output(output);
  requireElements(call, all, call.own.size() * team_.size, "its output");
  call.received = equalBlocks(all, team_.size);
  request.collective().flat = true;
  return finished(std::move(request));
}

StagedRequest RequestBuilder::reduceScatter(const at::Tensor& output, Tensors inputs,
                                            const c10d::ReduceOp& op) const {
  StagedRequest request = reducing(Kind::kReduceScatter, output, op);
  Call& call = request.call();
  call.own = request.staging.output(output);
  request.collective().flat = isWorthJoining(inputs, output);
  call.sent = request.collective().flat
                  ? equalBlocks(request.staging.joined(team_.size, inputs, {}), team_.size)
                  : stageEach(request, &Staging::input, inputs);
  requireElements(call, call.sent[team_.rank], call.own.size(), "this rank's input");
  return finished(std::move(request));
}

StagedRequest RequestBuilder::reduceScatterFlat(const at::Tensor& output, const at::Tensor& input,
                                                const c10d::ReduceOp& op) const {
  StagedRequest request = reducing(Kind::kReduceScatter, output, op);
  Call& call = request.call();
  call.own = request.staging.output(output);
  const Bytes all = request.staging.input(input);
  requireElements(call, all, call.own.size() * team_.size, "its input");
  call.sent =
      equalBlocks(request.staging.separateContiguous(all, call.own, team_.rank), team_.size);
  request.collective().flat = true;
  return request;
}

StagedRequest RequestBuilder::allToAll(Tensors outputs, Tensors inputs) const {
  StagedRequest request = begin(Kind::kAllToAll, DType::kOpaque);
  Call& call = request.call();
  call.sent = stageEach(request, &Staging::input, inputs);
  call.received = stageEach(request, &Staging::output, outputs);
  call.dtype = dtypeOf(inputs[0]);
  requireElements(call, call.received[team_.rank], call.sent[team_.rank].size(),
                  "this rank's own output");
  return finished(std::move(request));
}

StagedRequest RequestBuilder::allToAllFlat(const at::Tensor& output, const at::Tensor& input,
                                           c10::IntArrayRef outputSplits,
                                           c10::IntArrayRef inputSplits) const {
  StagedRequest request = begin(Kind::kAllToAll, dtypeOf(input));
  Call& call = request.call();
  const Bytes sent = request.staging.input(input);
  call.sent = cut(sent, input, inputSplits);
  const Bytes received = request.staging.output(output);
  call.received = cut(received, output, outputSplits);
  requireElements(call, call.received[team_.rank], call.sent[team_.rank].size(),
                  "this rank's own output");
  if (overlap(sent, received)) request.staging.separate(call, team_.rank);
  return request;
}

StagedRequest RequestBuilder::reducing(Kind kind, const at::Tensor& tensor,
                                       const c10d::ReduceOp& op) const {
  StagedRequest request = begin(kind, dtypeOf(tensor));
  Call& call = request.call();
  call.reduction = reductionOf(op.op_);
  // complex32 and float8 are reduced in a wider copy, so the result is rounded only once, by torch.
  const bool complex32 = call.dtype == DType::kComplex32;
  if (complex32 || (call.dtype >= DType::kFloat8E4M3 && call.dtype <= DType::kFloat8E5M2Fnuz)) {
    call.original = std::exchange(call.dtype, complex32 ? DType::kComplex64 : DType::kFloat32);
    request.staging.convertTo(complex32 ? at::kComplexFloat : at::kFloat);
  }
  if (averagesNarrowIntegers(call.dtype, call.reduction)) {
    call.original = std::exchange(call.dtype, DType::kInt64);
    request.staging.convertTo(at::kLong);
  }
  const bool overNccl = route_ == Route::kDevice;
  if (overNccl && (call.dtype == DType::kInt16 || call.dtype == DType::kUInt16)) {
    call.original = std::exchange(call.dtype, DType::kInt32);  // NCCL has no 16-bit integers.
    request.staging.convertTo(at::kInt);
  }

  const bool scales = op.op_ == c10d::ReduceOp::PREMUL_SUM;
  const bool hostSupports = collectives::kernelsFor(call.dtype, call.reduction).size != 0 &&
                            (!scales || tensor.is_floating_point() || tensor.is_complex());
  if (overNccl && !scales ? !nccl::canReduce(call.dtype, call.reduction) : !hostSupports) {
    const std::string_view name = scales ? "PREMUL_SUM" : nameOf(call.reduction);
    const std::string_view dtype = nameOf(dtypeOf(tensor));
    throw TypeError(hostSupports ? concat("NCCL has no ReduceOp.", name, " for ", dtype,
                                          ": use CPU tensors, or transport=\"host\"")
                                 : concat("ReduceOp.", name, " has no meaning for ", dtype));
  }
  if (scales) scale(request, tensor, factorOf(op));
  return request;
}

// Applies the factor of a PREMUL_SUM. NCCL does so itself for floating-point tensors that need no
// conversion. Otherwise Staging scales a copy of the input. It also does with a single rank, where
// NCCL before 2.29.7 can skip the last elements.
void RequestBuilder::scale(StagedRequest& request, const at::Tensor& tensor,
                           const at::Tensor& factor) const {
  const at::Tensor localFactor =
      factor.is_cpu() || route_ != Route::kDevice ? factor : factor.to(tensor.device());
  if (route_ != Route::kDevice || team_.size == 1 || !tensor.is_floating_point() ||
      request.call().original) {
    return request.staging.scaleBy(localFactor);
  }
  const at::Tensor element = localFactor.detach().to(tensor.scalar_type());
  Factor& native = request.collective().factor.emplace();
  if (element.is_cpu()) {
    std::memcpy(native.value.data(), element.data_ptr(), element.nbytes());
  } else {
    native.onDevice = request.staging.hold(element).data();
  }
}

// Whether to copy `blocks` into one buffer. NCCL handles equal, contiguous blocks in one call, and
// otherwise needs a call per block. The call signature covers the block sizes, so all ranks make
// the same choice.
bool RequestBuilder::isWorthJoining(Tensors blocks, const at::Tensor& own) const {
  const auto isLikeOwn = [&own](const at::Tensor& block) {
    return block.defined() && block.numel() == own.numel();
  };
  return route_ == Route::kDevice && team_.size > 1 && std::cmp_equal(blocks.size(), team_.size) &&
         std::ranges::all_of(blocks, isLikeOwn);
}

std::vector<Bytes> RequestBuilder::stageEach(StagedRequest& request, StageMethod stage,
                                             Tensors tensors) const {
  if (std::cmp_not_equal(tensors.size(), team_.size)) {
    throw std::invalid_argument(concat(nameOf(request.call().kind), " needs a list of ", team_.size,
                                       " tensors, one per rank, not ", tensors.size()));
  }
  std::vector<Bytes> blocks;
  blocks.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) blocks.push_back((request.staging.*stage)(tensor));
  return blocks;
}

// Splits `data` along the tensor's first dimension, into blocks of `rows` rows, or into equal
// blocks if `rows` is empty.
std::vector<Bytes> RequestBuilder::cut(Bytes data, const at::Tensor& tensor,
                                       c10::IntArrayRef rows) const {
  const int64_t total = tensor.dim() == 0 ? 1 : tensor.size(0);
  if (rows.empty() && total % team_.size == 0) return equalBlocks(data, team_.size);
  if (std::cmp_not_equal(rows.size(), team_.size) ||
      std::ranges::any_of(rows, [total](int64_t count) { return count < 0 || count > total; }) ||
      std::accumulate(rows.begin(), rows.end(), int64_t{0}) != total) {
    throw std::invalid_argument(concat("all_to_all cannot split ", total, " rows among ",
                                       team_.size, " ranks ",
                                       rows.empty() ? "equally" : concat("as ", rows)));
  }
  const size_t row = total == 0 ? 0 : data.size() / total;
  std::vector<Bytes> blocks;
  for (const int64_t count : rows) {
    blocks.push_back(data.first(count * row));
    data = data.subspan(count * row);
  }
  return blocks;
}

StagedRequest RequestBuilder::finished(StagedRequest request) const {
  request.staging.requireSeparateOutputs();
  request.staging.separate(request.call(), team_.rank);
  return request;
}

}  // namespace multiworld
