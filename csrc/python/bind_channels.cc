// Support for multiworld/_codec/payload.py and multiworld/_aio/endpoint.py.

#include "python/channel.h"

namespace multiworld::python {
namespace {

void bindPayloads(py::module_& module) {
  using payload::Snapshot;

  module.def("install_payload_types", [](py::dict dtypes, py::dict dtypeNames, py::object toPlain) {
    payload::types() = {std::move(dtypes), std::move(dtypeNames), std::move(toPlain)};
  });

  py::class_<Snapshot>(module, "Snapshot", py::is_final())
      .def_property_readonly("metadata",
                             [](const Snapshot& self) { return py::bytes(self.metadata()); })
      .def_property_readonly("tensors", &Snapshot::tensors)
      .def("copy_shared_tensors", &Snapshot::copySharedTensors)
      .def(py::init<py::handle, uint64_t, uint64_t>(), py::arg("payload"),
           py::arg("max_bytes") = payload::kDefaultMaxBytes, py::arg("depth") = 1)
      .def("pack", [](Snapshot& self) {
        self.pack();
        std::vector<at::Tensor> onGpu;
        std::ranges::copy_if(self.tensors(), std::back_inserter(onGpu), &at::Tensor::is_cuda);
        return onGpu;
      });
  module.attr("MAX_PAYLOAD_BYTES") = payload::kDefaultMaxBytes;

  module.def("decode_payload",
             [](const py::bytes& metadata, uint64_t maxBytes, py::handle allocate) {
               auto [value, tensors] =
                   payload::decode(metadata, maxBytes, [&](const payload::TensorSpec& spec) {
                     return allocate(c10::IntArrayRef(spec.shape).vec(), spec.dtype, spec.isCuda)
                         .cast<at::Tensor>();
                   });
               return std::pair(std::move(value), std::move(tensors));
             });
}

}  // namespace

void bindChannels(py::module_& module) {
  using channel::Peer;
  using channel::Receiver;

  bindPayloads(module);
  py::class_<Peer>(module, "ChannelPeer")
      .def(py::init<c10::intrusive_ptr<ProcessGroupMultiWorld>, std::shared_ptr<Epoch>, int>())
      .def("send", &channel::send);
  py::class_<Receiver>(module, "ChannelReceiver")
      .def(py::init<Peer>())
      .def("advance", &Receiver::advance)
      .def("take", &Receiver::take)
      .def("withdraw", &Receiver::withdraw)
      .def("reset", &Receiver::reset);
}

}  // namespace multiworld::python
