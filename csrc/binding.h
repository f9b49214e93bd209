// What the Python bindings share. They take arrays, never addresses, and check every shape and index before the
// arithmetic. An output argument is declared `noconvert`, or the results would land in a temporary.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>

#include "simd.h"

namespace dlmfast {

namespace py = pybind11;
using namespace pybind11::literals;

template <class T>
using Dense = py::array_t<T, py::array::c_style>;

// Far above any real length, and far enough below INT_MAX for the index arithmetic.
constexpr int64_t kMaxLength = 1 << 30;

inline void require(bool holds, const char* message) {
  if (!holds) throw py::value_error(message);
}

inline bool has_shape(const py::array& array, std::initializer_list<py::ssize_t> shape) {
  return std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + array.ndim());
}

inline Dtype dtype_of(const py::array& array) {
  if (array.dtype().equal(py::dtype::of<float>())) return Dtype::fp32;
  if (array.dtype().equal(py::dtype("float16"))) return Dtype::fp16;
  // numpy has no bfloat16, so its bits travel as int16.
  require(array.dtype().equal(py::dtype::of<int16_t>()),
          "the values must be float32, float16, or bfloat16 viewed as int16");
  return Dtype::bf16;
}

inline py::ssize_t last_axis(const py::array& array) {
  require(array.ndim() > 0 && array.shape(array.ndim() - 1) > 0, "the last axis must not be empty");
  return array.shape(array.ndim() - 1);
}

}  // namespace dlmfast
