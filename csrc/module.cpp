// The Python binding. It takes arrays, never addresses, and checks every shape and index before the arithmetic.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>

#include "dico.h"
#include "layer.h"
#include "score.h"
#include "select.h"

namespace py = pybind11;
using namespace dlmfast;
using namespace pybind11::literals;

namespace {

template <class T>
using Dense = py::array_t<T, py::array::c_style>;

// Far above any real length, and far enough below INT_MAX for the index arithmetic.
constexpr int64_t kMaxLength = 1 << 30;

void require(bool holds, const char* message) {
  if (!holds) throw py::value_error(message);
}

bool has_shape(const py::array& array, std::initializer_list<py::ssize_t> shape) {
  return std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + array.ndim());
}

Dtype dtype_of(const py::array& logits) {
  if (logits.dtype().equal(py::dtype::of<float>())) return Dtype::fp32;
  if (logits.dtype().equal(py::dtype("float16"))) return Dtype::fp16;
  // numpy has no bfloat16, so its bits travel as int16.
  require(logits.dtype().equal(py::dtype::of<int16_t>()),
          "logits must be float32, float16, or bfloat16 viewed as int16");
  return Dtype::bf16;
}

void score_arrays(const py::array& logits, const Dense<int64_t>& source, int64_t mask_id, std::vector<int64_t> banned,
                  const std::optional<Dense<double>>& uniform, float inverse_temperature,
                  const std::optional<Dense<int64_t>>& given, Dense<int64_t> token, Dense<float> values,
                  const std::string& target, int threads) {
  require(logits.ndim() == 3 && logits.shape(2) > 0, "logits must be [rows, positions, vocabulary]");
  require(logits.size() == 0 || logits.shape(2) == 1 || logits.strides(2) == logits.itemsize(),
          "the vocabulary must be contiguous");
  require(source.ndim() == 2 && source.shape(0) == logits.shape(0), "source must be [rows, block]");
  const py::ssize_t rows = source.shape(0), block = source.shape(1), count = rows * block;
  require(has_shape(token, {rows, block}) && has_shape(values, {4, rows, block}), "the outputs must match source");
  require(!uniform || has_shape(*uniform, {rows, block}), "uniform must match source");
  require(!given || has_shape(*given, {rows, block}), "given must match source");

  ScoreJob job;
  job.dtype = dtype_of(logits);
  job.vocab = logits.shape(2);
  job.mask_id = mask_id;
  job.banned = std::move(banned);
  std::sort(job.banned.begin(), job.banned.end());
  job.uniform = uniform ? uniform->data() : nullptr;
  job.inverse_temperature = inverse_temperature;
  job.given = given ? given->data() : nullptr;
  job.rows.resize(count);
  for (py::ssize_t i = 0; i < count; i++) {
    const int64_t position = source.data()[i];
    require(position < logits.shape(1), "source points past the logits");
    if (position >= 0)
      job.rows[i] =
          static_cast<const char*>(logits.data()) + i / block * logits.strides(0) + position * logits.strides(1);
  }
  float* planes = values.mutable_data();
  const ScoreColumns out{token.mutable_data(), planes, planes + count, planes + 2 * count, planes + 3 * count};
  py::gil_scoped_release unlocked;
  score(job, out, target, threads);
}

// A private copy: another thread may write to the arrays while we sort by them without the GIL.
struct ScoreCopy {
  ScoreCopy(const Dense<int64_t>& token_array, const Dense<float>& value_array) {
    require(token_array.ndim() == 2 && token_array.shape(1) <= kMaxLength, "token must be [rows, block]");
    rows = token_array.shape(0), length = token_array.shape(1);
    require(has_shape(value_array, {4, rows, length}), "values must be [4, rows, block]");
    token.assign(token_array.data(), token_array.data() + rows * length);
    values.assign(value_array.data(), value_array.data() + 4 * rows * length);
  }

  Block block(py::ssize_t row) const {
    const auto plane = [&](int index) { return values.data() + (index * rows + row) * length; };
    return {static_cast<int>(length), token.data() + row * length, plane(0), plane(1), plane(2), plane(3)};
  }

  py::ssize_t rows, length;
  std::vector<int64_t> token;
  std::vector<float> values;
};

void select_arrays(const std::string& name, float limit, float sure, const Dense<int64_t>& token,
                   const Dense<float>& values, Dense<bool> picked) {
  const Rule rule{Rule::kind_named(name), limit, sure};
  const ScoreCopy scores(token, values);
  require(has_shape(picked, {scores.rows, scores.length}), "picked must match token");
  bool* out = picked.mutable_data();
  py::gil_scoped_release unlocked;
  std::fill(out, out + scores.rows * scores.length, false);
  for (py::ssize_t row = 0; row < scores.rows; row++) {
    const Block block = scores.block(row);
    for (int p : select(rule, block, block.masked())) out[row * scores.length + p] = true;
  }
}

Dico make_dico(int seeds, const std::string& rule, float factor, float threshold, const std::string& guidance,
               double alpha, double beta, const std::string& seeding, float seed_threshold, float low, float sure,
               int tolerance, int divide_steps, double gate, float margin) {
  const Rule::Kind kind = Rule::kind_named(rule);
  require(guidance == "exponential" || guidance == "linear" || guidance == "none", "unknown guidance");
  require(seeding == "soft_nms" || seeding == "regular", "unknown seeding");
  const DicoParams::Guidance curve = guidance == "exponential" ? DicoParams::exponential
                                     : guidance == "linear"    ? DicoParams::linear
                                                               : DicoParams::none;
  return Dico({seeds,
               {kind, kind == Rule::factor ? factor : threshold, sure},
               curve,
               alpha,
               beta,
               seeding == "regular",
               seed_threshold,
               low,
               sure,
               tolerance,
               divide_steps,
               gate,
               margin});
}

py::tuple advance_dico(Dico& dico, const Dense<int64_t>& token, const Dense<float>& values, uint32_t gen_length,
                       uint32_t unmasked, uint32_t steps) {
  const ScoreCopy scores(token, values);
  require(scores.rows == 1 && gen_length > 0, "a Dico follows one row with a non-empty answer");
  // Without the GIL we work on a copy, so two threads that share one Dico cannot corrupt its vectors.
  Dico next = dico;
  Dico::Outcome outcome;
  {
    py::gil_scoped_release unlocked;
    outcome = next.advance(scores.block(0), {gen_length, unmasked, steps});
  }
  dico = std::move(next);
  py::list zones;
  for (Dico::Zone zone : outcome.zones) zones.append(py::make_tuple(zone.first, zone.last));
  return py::make_tuple(outcome.picks, outcome.steps, outcome.phase, zones);
}

py::ssize_t last_axis(const py::array& array) {
  require(array.ndim() > 0 && array.shape(array.ndim() - 1) > 0, "the last axis must not be empty");
  return array.shape(array.ndim() - 1);
}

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

PYBIND11_MODULE(_native, module) {
  module.def("simd_targets", &simd_targets);
  // An output must not be converted: the results would land in a temporary.
  module.def("score", &score_arrays, "logits"_a, "source"_a, "mask_id"_a, "banned"_a, "uniform"_a,
             "inverse_temperature"_a, "given"_a, "token"_a.noconvert(), "values"_a.noconvert(), "target"_a,
             "threads"_a);
  module.def("select", &select_arrays, "name"_a, "limit"_a, "sure"_a, "token"_a, "values"_a, "picked"_a.noconvert());
  module.def("add_norm", &add_norm_arrays, "residual"_a.noconvert(), "update"_a, "weight"_a, "eps"_a,
             "out"_a.noconvert(), "threads"_a);
  module.def("rope", &rope_arrays, "packed"_a, "cos"_a, "sin"_a, "columns"_a, "queries"_a.noconvert(),
             "keys"_a.noconvert(), "values"_a.noconvert(), "threads"_a);
  module.def("swiglu", &swiglu_arrays, "packed"_a, "out"_a.noconvert(), "target"_a, "threads"_a);
  py::class_<Dico>(module, "Dico")
      .def(py::init(&make_dico), "seeds"_a, "rule"_a, "factor"_a, "threshold"_a, "guidance"_a, "alpha"_a, "beta"_a,
           "seeding"_a, "seed_threshold"_a, "low"_a, "sure"_a, "tolerance"_a, "divide_steps"_a, "gate"_a, "margin"_a)
      .def("advance", &advance_dico, "token"_a, "values"_a, "gen_length"_a, "unmasked"_a, "steps"_a);
}
