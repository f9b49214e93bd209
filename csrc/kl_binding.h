// The Python binding of kl.h.
#pragma once

#include "binding.h"
#include "kl.h"

namespace dlmfast {
namespace {

void kl_arrays(const py::array& p, const py::array& q, Dense<float> out, const std::string& target, int threads) {
  require(p.ndim() == 2 && has_shape(q, {p.shape(0), p.shape(1)}), "p and q must both be [rows, vocabulary]");
  require(p.flags() & q.flags() & py::array::c_style, "p and q must be contiguous");
  require(has_shape(out, {p.shape(0)}), "out must be [rows]");
  const Dtype dtype = dtype_of(p);
  require(dtype_of(q) == dtype, "p and q must have one dtype");
  const py::ssize_t rows = p.shape(0), vocab = last_axis(p);
  const void *first = p.data(), *second = q.data();
  float* to = out.mutable_data();
  py::gil_scoped_release unlocked;
  kl(first, second, dtype, rows, vocab, to, target, threads);
}

}  // namespace

inline void bind_kl(py::module_& module) {
  module.def("kl", &kl_arrays, "p"_a, "q"_a, "out"_a.noconvert(), "target"_a, "threads"_a);
}

}  // namespace dlmfast
