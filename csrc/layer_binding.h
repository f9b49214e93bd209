// The Python binding of layer.h and matmul.h.
#pragma once

#include "binding.h"
#include "layer.h"
#include "matmul.h"

namespace dlmfast {
namespace {

using Shape = std::initializer_list<py::ssize_t>;
using OptionalArray = std::optional<py::array>;
using Scales = std::optional<Dense<float>>;

void require_dense(const py::array& array, Shape shape) {
  require(has_shape(array, shape), "the shapes must match");
  require(array.flags() & py::array::c_style, "the arrays must be contiguous");
}

Input floats(const OptionalArray& array, Shape shape) {
  if (!array) return {nullptr, Dtype::fp32};
  require_dense(*array, shape);
  return {array->data(), dtype_of(*array)};
}

void require_quantized(const py::array& values, const Dense<float>& scales, py::ssize_t rows, py::ssize_t width) {
  require(values.dtype().equal(py::dtype::of<int8_t>()), "values that have scales must be int8");
  require_dense(values, {rows, round_up(width, kRotation)});
  require_dense(scales, {rows});
}

// The place for a result with the rows and dtype of `like`, and one part in `parts` of its width.
Rows rows_like(const py::array& like, int parts, py::array& out, Scales& scales) {
  require(like.ndim() == 2 && like.shape(1) >= parts, "activations must be [tokens, width]");
  const py::ssize_t tokens = like.shape(0), width = like.shape(1) / parts;
  const Dtype dtype = floats(like, {tokens, parts * width}).dtype;
  if (scales) {
    require_quantized(out, *scales, tokens, width);
  } else {
    require(floats(out, {tokens, width}).dtype == dtype, "the dtypes must match");
  }
  return {tokens, width, out.mutable_data(), dtype, scales ? scales->mutable_data() : nullptr};
}

void quantize_arrays(const py::array& x, py::array out, Scales scales, const std::string& target, int threads) {
  const Rows rows = rows_like(x, 1, out, scales);
  const Input from{x.data(), rows.dtype};
  py::gil_scoped_release unlocked;
  quantize(from, rows, target, threads);
}

void add_norm_arrays(py::array residual, const OptionalArray& update, const py::array& weight, float eps, py::array out,
                     Scales scales, const std::string& target, int threads) {
  const Rows rows = rows_like(residual, 1, out, scales);
  const Input added = floats(update, {rows.tokens, rows.width}), weights = floats(weight, {rows.width});
  void* sum = residual.mutable_data();
  py::gil_scoped_release unlocked;
  add_norm(sum, added, weights, eps, rows, target, threads);
}

void swiglu_arrays(const py::array& packed, py::array out, Scales scales, const std::string& target, int threads) {
  const Rows rows = rows_like(packed, 2, out, scales);
  const Input from{packed.data(), rows.dtype};
  py::gil_scoped_release unlocked;
  swiglu(from, rows, target, threads);
}

void rope_arrays(const py::array& packed, const py::array& cos, const py::array& sin, const OptionalArray& norms,
                 float eps, py::array queries, OptionalArray cache, const std::optional<Dense<int64_t>>& slot_mapping,
                 const std::string& target, int threads) {
  require(cos.ndim() == 2 && queries.ndim() == 3, "cos must have 2 axes, and queries 3");
  require(!cache || (cache->ndim() == 4 && slot_mapping), "a cache must have 4 axes, and a slot mapping");
  RopeJob job{};
  job.tokens = cos.shape(0), job.half = cos.shape(1), job.eps = eps;
  job.query_heads = queries.shape(1), job.kv_heads = cache ? cache->shape(1) : 0, job.head_dim = last_axis(queries);
  require(job.head_dim <= kMaxLength && job.half <= job.head_dim / 2, "cos is too wide for a head");
  job.packed = floats(packed, {job.tokens, (job.query_heads + 2 * job.kv_heads) * job.head_dim});
  job.cos = floats(cos, {job.tokens, job.half}), job.sin = floats(sin, {job.tokens, job.half});
  job.norms = floats(norms, {2, job.head_dim});
  const Dtype dtype = floats(queries, {job.tokens, job.query_heads, job.head_dim}).dtype;
  require(dtype == job.packed.dtype && (!cache || dtype == dtype_of(*cache)), "the dtypes must match");
  job.queries = queries.mutable_data();

  std::vector<int64_t> slots;  // a copy, so that what was checked is what is used
  if (job.kv_heads && job.tokens) {
    require(cache->shape(0) == 2 && cache->shape(3) == job.head_dim && cache->strides(3) == cache->itemsize(),
            "the cache must be [2, KV heads, slots, head_dim], with each head contiguous");
    require_dense(*slot_mapping, {job.tokens});
    slots.assign(slot_mapping->data(), slot_mapping->data() + job.tokens);
    for (int64_t slot : slots) require(slot >= 0 && slot < cache->shape(2), "a slot lies outside the cache");
    job.slot_mapping = slots.data(), job.cache = cache->mutable_data();
    std::copy_n(cache->strides(), 3, job.cache_strides);
  }
  py::gil_scoped_release unlocked;
  rope(job, target, threads);
}

void matmul_arrays(const py::array& x, const Scales& x_scales, const py::array& weight, const Scales& weight_scales,
                   const OptionalArray& bias, py::array out, const std::string& target, int threads) {
  require(x.ndim() == 2 && weight.ndim() == 2, "x must be [tokens, depth], and the weight [outputs, depth]");
  MatmulJob job{};
  job.tokens = x.shape(0), job.outputs = weight.shape(0), job.depth = last_axis(x);
  job.dtype = floats(out, {job.tokens, job.outputs}).dtype;
  if (x_scales && weight_scales) {
    require(job.depth <= kMaxInt8Depth, "an int8 layer may have at most 131,072 inputs");
    require(job.depth % kRotation == 0, "int8 rows must be padded to a multiple of 64");
    require_quantized(x, *x_scales, job.tokens, job.depth);
    require_quantized(weight, *weight_scales, job.outputs, job.depth);
    job.x_scales = x_scales->data(), job.weight_scales = weight_scales->data();
  } else {
    require(job.dtype != Dtype::fp32 && floats(x, {job.tokens, job.depth}).dtype == job.dtype &&
                floats(weight, {job.outputs, job.depth}).dtype == job.dtype,
            "without scales, x, the weight and out must have one 16-bit dtype");
  }
  job.x = x.data(), job.weight = weight.data(), job.bias = floats(bias, {job.outputs}), job.out = out.mutable_data();
  py::gil_scoped_release unlocked;
  matmul(job, target, threads);
}

}  // namespace

inline void bind_layer(py::module_& module) {
  const auto out = "out"_a.noconvert(), scales = "scales"_a.noconvert();
  module.def("quantize", &quantize_arrays, "x"_a, out, scales, "target"_a, "threads"_a);
  module.def("add_norm", &add_norm_arrays, "residual"_a.noconvert(), "update"_a, "weight"_a, "eps"_a, out, scales,
             "target"_a, "threads"_a);
  module.def("swiglu", &swiglu_arrays, "packed"_a, out, scales, "target"_a, "threads"_a);
  module.def("rope", &rope_arrays, "packed"_a, "cos"_a, "sin"_a, "norms"_a, "eps"_a, "queries"_a.noconvert(),
             "cache"_a.noconvert(), "slot_mapping"_a, "target"_a, "threads"_a);
  module.def("matmul", &matmul_arrays, "x"_a, "x_scales"_a, "weight"_a, "weight_scales"_a, "bias"_a, out, "target"_a,
             "threads"_a);
}

}  // namespace dlmfast
