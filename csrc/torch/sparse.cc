// all_reduce of sparse COO tensors. Every rank gathers all indices and values and adds them in rank
// order, so the results are bitwise identical. The receive sizes are known only after a first
// exchange, and all ranks must issue their collectives in the same order, so the call is
// synchronous.

#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/text.h"
#include "torch/errors.h"
#include "torch/process_group.h"

namespace multiworld {
namespace sparse {
namespace {

// The ranks exchange headers before their indices and values.
struct Header {
  int64_t entries = 0;
  std::array<char, 248> call{};  // Describes the call, and must be the same on all ranks.

  std::string described() const { return printable({call.begin(), std::ranges::find(call, 0)}); }
};

Header headerOf(const at::Tensor& tensor, const c10d::ReduceOp& op) {
  const bool averages = op.op_ == c10d::ReduceOp::AVG;
  if (op.op_ != c10d::ReduceOp::SUM && !averages) {
    throw std::invalid_argument("sparse tensors can be reduced only with ReduceOp.SUM or AVG");
  }
  if (averages && !tensor.is_floating_point() && !tensor.is_complex()) {
    throw TypeError(
        concat("ReduceOp.AVG cannot take a sparse ", nameOf(dtypeOf(tensor)), " tensor"));
  }
  const std::string call =
      concat("all_reduce(sparse ", nameOf(dtypeOf(tensor)), tensor.sizes(), " with ",
             tensor.sparse_dim(), " sparse dimensions, ", averages ? "AVG" : "SUM", ")");
  Header own{tensor._nnz()};
  if (call.size() > own.call.size()) throw std::invalid_argument(call + ": too many dimensions");
  std::ranges::copy(call, own.call.begin());
  return own;
}

// Gathers every rank's tensor and concatenates them. The tensors have `rows[rank]` rows each, and
// the same shape otherwise.
at::Tensor gatherRows(c10d::Backend& backend, const at::Tensor& own,
                      const std::vector<int64_t>& rows, const c10d::AllgatherOptions& opts) {
  std::vector<std::vector<at::Tensor>> outputs(1);
  std::vector<int64_t> shape = own.sizes().vec();
  for (const int64_t count : rows) {
    shape[0] = count;
    outputs[0].push_back(at::empty(shape, own.options()));
  }
  std::vector<at::Tensor> inputs{own};
  // Over NCCL, wait() blocks for the verified result only if it is given a timeout.
  backend.allgather(outputs, inputs, opts)->wait(std::chrono::milliseconds::max());
  return at::cat(outputs[0]);
}

// Returns each rank's nnz. Throws a Fault if the ranks' calls differ.
std::vector<int64_t> countEntries(c10d::Backend& backend, int size, const Header& own,
                                  const c10d::AllgatherOptions& opts) {
  const at::Tensor row = at::zeros({1, sizeof own}, at::kByte);
  std::memcpy(row.data_ptr(), &own, sizeof own);
  const at::Tensor rows = gatherRows(backend, row, std::vector<int64_t>(size, 1), opts);
  std::vector<Header> all(size);
  std::memcpy(static_cast<void*>(all.data()), rows.data_ptr(), rows.nbytes());

  std::vector<int64_t> counts;
  for (int rank = 0; rank < size; ++rank) {
    if (all[rank].call != all[0].call) {
      throwMismatch(0, all[0].described(), rank, all[rank].described());
    }
    if (all[rank].entries < 0) throwCorrupt(rank, "a negative number of entries");
    counts.push_back(all[rank].entries);
  }
  return counts;
}

at::Tensor sumOverRanks(c10d::Backend& backend, const at::Tensor& own,
                        const std::vector<int64_t>& counts, const c10d::AllgatherOptions& opts) {
  const at::Tensor indices = gatherRows(backend, own._indices().t(), counts, opts).t().contiguous();
  const at::Tensor values = gatherRows(backend, own._values(), counts, opts);
  // Torch lets a peer build a tensor with an index out of range, which must not cause an
  // out-of-bounds write here.
  at::_validate_sparse_coo_tensor_args(indices, values, own.sizes());
  return at::_sparse_coo_tensor_with_dims_and_tensors(own.sparse_dim(), own.dense_dim(),
                                                      own.sizes(), indices, values, own.options())
      .coalesce();
}

}  // namespace
}  // namespace sparse

ProcessGroupMultiWorld::WorkPtr ProcessGroupMultiWorld::allreduce_sparse(
    Tensors& tensors, const c10d::AllreduceOptions& opts) {
  if (tensors.size() != 1) {
    throw std::invalid_argument(concat("expected one tensor, not ", tensors.size()));
  }
  if (!tensors[0].is_sparse()) return allreduce(tensors, opts);

  const c10::NoGradGuard noAutograd;
  const std::shared_ptr<Epoch> epoch = this->epoch();
  const at::Tensor own = tensors[0].coalesce();
  const sparse::Header header = sparse::headerOf(own, opts.reduceOp);
  c10d::AllgatherOptions options;
  options.timeout = opts.timeout;

  const CallInfo call{c10d::OpType::_ALLREDUCE_SPARSE, "multiworld:sparse_all_reduce", {}, tensors};
  if (epoch->isFake()) {  // Fake peers have the same indices, so only the values change.
    Tensors values{tensors[0]._values()};
    return c10::make_intrusive<Work>(epoch->rank(), call, allreduce(values, opts)->exception());
  }
  std::exception_ptr error;
  try {
    const auto counts = sparse::countEntries(*this, epoch->size(), header, options);
    at::Tensor sum = sparse::sumOverRanks(*this, own, counts, options);
    // If another thread has regrouped meanwhile, the later exchanges ran with different members.
    if (this->epoch() != epoch) {
      throw supersededError(world_->name(), *epoch);
    }
    if (opts.reduceOp.op_ == c10d::ReduceOp::AVG) sum.div_(epoch->size());
    tensors[0].copy_(sum);
  } catch (const BrokenWorldError&) {
    error = std::current_exception();
  } catch (const Fault& fault) {
    epoch->revoke(fault.failure);
    error = endErrorOf(*epoch);
  }
  return c10::make_intrusive<Work>(epoch->rank(), call, error);
}

}  // namespace multiworld
