// Importing this module adds the device to torch, for the rest of the process.
#include <torch/csrc/utils/pybind.h>

#include "collectives.h"

using namespace sim;

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

PYBIND11_MODULE(sim_gpu_extension, module) {
  c10::SetAllocator(kType, &immortal<DeviceMemory>());
  at::RegisterPrivateUse1HooksInterface(&immortal<Hooks>());
  at::globalContext().lazyInitDevice(kType);  // until then, no memory counts as pinned

  module.attr("DEVICES") = static_cast<int>(kDevices);
  module.def("host_view", host_view);
  module.def("pin", [](uintptr_t start, size_t size) {
    return immortal<PinnedMemory>().add(start, size);
  });
  module.def("unpin", [](uintptr_t start) { return immortal<PinnedMemory>().remove(start); });

  py::class_<Collectives, c10d::Backend, c10::intrusive_ptr<Collectives>>(module, "Collectives")
      .def(py::init([](c10::intrusive_ptr<c10d::Backend> gloo, int device) {
        return c10::make_intrusive<Collectives>(std::move(gloo), device);
      }))
      .def_property_readonly("options", [](const Collectives& self) -> py::object {
        return py::cast(self.gloo).attr("options");
      });
}
