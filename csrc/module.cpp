// dlmfast._native. Each area binds its own functions, in <area>_binding.cpp.
#include "binding.h"

namespace dlmfast {

void bind_constraint(py::module_& module);
void bind_kl(py::module_& module);
void bind_layer(py::module_& module);
void bind_score(py::module_& module);
void bind_select(py::module_& module);

PYBIND11_MODULE(_native, module) {
  module.def("simd_targets", &simd_targets);
  bind_constraint(module);
  bind_kl(module);
  bind_layer(module);
  bind_score(module);
  bind_select(module);
}

}  // namespace dlmfast
