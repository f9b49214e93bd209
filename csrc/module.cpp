// dlmfast._native. Each area binds its own functions, in <area>_binding.h.
// They are headers so that pybind11, which takes most of the build's time, is compiled once.
#include "attention_binding.h"
#include "binding.h"
#include "constraint_binding.h"
#include "kl_binding.h"
#include "layer_binding.h"
#include "score_binding.h"
#include "select_binding.h"

namespace dlmfast {

PYBIND11_MODULE(_native, module) {
  module.def("simd_targets", &simd_targets);
  bind_attention(module);
  bind_constraint(module);
  bind_kl(module);
  bind_layer(module);
  bind_score(module);
  bind_select(module);
}

}  // namespace dlmfast
