// An extension that runs a collective on a world made in Python, and handles its failure.

#include <multiworld/python.h>

#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace {

at::Tensor mean(const mw::WorldPtr& world, const at::Tensor& tensor) {
  std::vector<at::Tensor> tensors{tensor.clone()};
  world->group()->allreduce(tensors)->wait();
  return tensors[0].div_(world->size());
}

// Falls back on this member's own tensor, and says who is to blame.
std::pair<at::Tensor, std::string> meanOrOwn(const std::string& name, const at::Tensor& tensor) {
  try {
    return {mean(mw::getWorld(name), tensor), ""};
  } catch (const mw::BrokenWorldError& error) {
    std::string report = "world " + error.world + " is broken (" + error.cause + ")";
    for (const int rank : error.ranks) report += ", by rank " + std::to_string(rank);
    return {tensor, report};
  }
}

void requireHealthy(const mw::WorldPtr& world) {
  if (std::optional<mw::BrokenWorldError> error = world->error()) throw *std::move(error);
}

}  // namespace

PYBIND11_MODULE(mean, module) {
  using WithoutGil = pybind11::call_guard<pybind11::gil_scoped_release>;
  module.def("mean", &mean, WithoutGil());
  module.def("mean_or_own", &meanOrOwn, WithoutGil());
  module.def("require_healthy", &requireHealthy);
}
