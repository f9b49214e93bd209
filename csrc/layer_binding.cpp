// The Python binding of layer.h.
#include "binding.h"
#include "layer.h"

namespace dlmfast {
namespace {

void add_norm_arrays(Dense<float> residual, const std::optional<Dense<float>>& update, const Dense<float>& weight,
                     float eps, Dense<float> out, int threads) {
  const py::ssize_t width = last_axis(residual), size = residual.size();
  require(weight.size() == width && out.size() == size && (!update || update->size() == size), "sizes must match");
  float *sum = residual.mutable_data(), *normed = out.mutable_data();
  const float *added = update ? update->data() : nullptr, *scales = weight.data();
  py::gil_scoped_release unlocked;
  add_norm(sum, added, scales, eps, size / width, width, normed, threads);
}

void rope_arrays(const Dense<float>& packed, const Dense<float>& cos, const Dense<float>& sin,
                 const Dense<int64_t>& columns, Dense<float> queries, Dense<float> keys, Dense<float> values,
                 int threads) {
  require(cos.ndim() == 3 && queries.ndim() == 4 && keys.ndim() == 4, "cos must have 3 axes; queries and keys 4");
  const py::ssize_t rows = cos.shape(0), window = cos.shape(1), half = last_axis(cos);
  const py::ssize_t query_heads = queries.shape(1), kv_heads = keys.shape(1), capacity = keys.shape(2);
  require(has_shape(sin, {rows, window, half}) && has_shape(columns, {rows, window}) &&
              has_shape(queries, {rows, query_heads, window, 2 * half}) &&
              has_shape(keys, {rows, kv_heads, capacity, 2 * half}) &&
              has_shape(values, {rows, kv_heads, capacity, 2 * half}) &&
              has_shape(packed, {rows, window, (query_heads + 2 * kv_heads) * 2 * half}),
          "shapes must match");
  // A copy, so that what was checked is what is used.
  const std::vector<int64_t> checked(columns.data(), columns.data() + columns.size());
  for (int64_t column : checked) require(column >= 0 && column < capacity, "a column lies outside the cache");
  const RopeJob job{rows,
                    window,
                    query_heads,
                    kv_heads,
                    half,
                    capacity,
                    packed.data(),
                    cos.data(),
                    sin.data(),
                    checked.data(),
                    queries.mutable_data(),
                    keys.mutable_data(),
                    values.mutable_data()};
  py::gil_scoped_release unlocked;
  rope(job, threads);
}

void swiglu_arrays(const Dense<float>& packed, Dense<float> out, const std::string& target, int threads) {
  const py::ssize_t width = last_axis(out), tokens = out.size() / width;
  require(last_axis(packed) == 2 * width && packed.size() == 2 * out.size(), "packed must be twice as wide as out");
  const float* from = packed.data();
  float* to = out.mutable_data();
  py::gil_scoped_release unlocked;
  swiglu(from, tokens, width, to, target, threads);
}

}  // namespace

void bind_layer(py::module_& module) {
  module.def("add_norm", &add_norm_arrays, "residual"_a.noconvert(), "update"_a, "weight"_a, "eps"_a,
             "out"_a.noconvert(), "threads"_a);
  module.def("rope", &rope_arrays, "packed"_a, "cos"_a, "sin"_a, "columns"_a, "queries"_a.noconvert(),
             "keys"_a.noconvert(), "values"_a.noconvert(), "threads"_a);
  module.def("swiglu", &swiglu_arrays, "packed"_a, "out"_a.noconvert(), "target"_a, "threads"_a);
}

}  // namespace dlmfast
