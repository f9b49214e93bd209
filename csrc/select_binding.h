// The Python binding of select.h and dico.h.
#pragma once

#include "binding.h"
#include "dico.h"
#include "select.h"

namespace dlmfast {
namespace {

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

// It keeps the GIL, which takes longer to give up and get back than a step does.
py::tuple advance_dico(Dico& dico, const py::array& token, const py::array& values, uint32_t gen_length,
                       uint32_t unmasked, uint32_t steps) {
  require(py::isinstance<py::array_t<int64_t>>(token) && token.ndim() == 1 && token.shape(0) <= kMaxLength,
          "token must be int64 [block]");
  const py::ssize_t length = token.shape(0);
  require(py::isinstance<py::array_t<float>>(values) && has_shape(values, {4, length}),
          "values must be float32 [4, block]");
  require(length < 2 || (token.strides(0) == token.itemsize() && values.strides(1) == values.itemsize()),
          "the block must be contiguous");
  require(gen_length > 0, "a Dico follows a row with a non-empty answer");
  const auto plane = [&](int index) {
    return reinterpret_cast<const float*>(static_cast<const char*>(values.data()) + index * values.strides(0));
  };
  const auto* tokens = static_cast<const int64_t*>(token.data());
  const Block block{static_cast<int>(length), tokens, plane(0), plane(1), plane(2), plane(3)};
  const Dico::Outcome outcome = dico.advance(block, {gen_length, unmasked, steps});
  py::array_t<int64_t> picks(static_cast<py::ssize_t>(outcome.picks.size()));
  std::copy(outcome.picks.begin(), outcome.picks.end(), picks.mutable_data());
  py::list zones;
  for (Dico::Zone zone : outcome.zones) zones.append(py::make_tuple(zone.first, zone.last));
  return py::make_tuple(picks, outcome.steps, outcome.phase, zones);
}

}  // namespace

inline void bind_select(py::module_& module) {
  module.def("select", &select_arrays, "name"_a, "limit"_a, "sure"_a, "token"_a, "values"_a, "picked"_a.noconvert());
  py::class_<Dico>(module, "Dico")
      .def(py::init(&make_dico), "seeds"_a, "rule"_a, "factor"_a, "threshold"_a, "guidance"_a, "alpha"_a, "beta"_a,
           "seeding"_a, "seed_threshold"_a, "low"_a, "sure"_a, "tolerance"_a, "divide_steps"_a, "gate"_a, "margin"_a)
      .def("__deepcopy__", [](const Dico& dico, const py::dict&) { return dico; })
      .def("advance", &advance_dico, "token"_a, "values"_a, "gen_length"_a, "unmasked"_a, "steps"_a);
}

}  // namespace dlmfast
