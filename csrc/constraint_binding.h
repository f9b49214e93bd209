// The Python binding of constraint.h.
#pragma once

#include <cmath>

#include "binding.h"
#include "constraint.h"

namespace dlmfast {
namespace {

using Indices = Dense<int32_t>;
using GraphArrays = std::tuple<Indices, Indices, Indices>;
using CounterArrays = GraphArrays;

bool all_below(const Indices& indices, int64_t limit) {
  // As unsigned numbers, negative ones are above any limit. The loop has no early exit, so it is vectorised.
  const int32_t* values = indices.data();
  const uint32_t bound = static_cast<uint32_t>(std::min<int64_t>(limit, INT32_MAX));
  uint32_t outside = 0;
  for (py::ssize_t i = 0, n = indices.size(); i < n; i++) outside |= static_cast<uint32_t>(values[i]) >= bound;
  return !outside;
}

bool ascends(const Indices& indices) { return std::is_sorted(indices.data(), indices.data() + indices.size()); }

// Whether `first` cuts a list of `count` entries into one or more consecutive ranges.
bool cuts(const Indices& first, py::ssize_t count) {
  return first.size() > 1 && first.data()[0] == 0 && first.data()[first.size() - 1] == count && ascends(first);
}

// members, first_member, dominant, extent and skipped
using ClassArrays = std::tuple<Indices, Indices, int32_t, int32_t, Indices>;

ClassJob read_class_job(const py::array& logits, const Dense<int64_t>& rows, const ClassArrays& classes, float scale) {
  const auto& [members, first_member, dominant, extent, skipped] = classes;
  require(logits.ndim() == 2 && (logits.shape(1) == 1 || logits.strides(1) == logits.itemsize()),
          "logits must be [rows, vocabulary], with a contiguous vocabulary");
  require(extent <= logits.shape(1) && extent >= 0 && all_below(members, extent), "a token lies past the logits");
  require(all_below(skipped, extent) && ascends(skipped), "skipped must hold ascending tokens");
  require(cuts(first_member, members.size()), "first_member must cut members into classes");
  ClassJob job{};
  job.dtype = dtype_of(logits), job.scale = scale, job.classes = static_cast<int32_t>(first_member.size() - 1);
  job.members = members.data(), job.first_member = first_member.data(), job.dominant = dominant, job.extent = extent;
  job.skipped = skipped.data(), job.skipped_count = static_cast<int32_t>(skipped.size());
  for (py::ssize_t i = 0; i < rows.size(); i++) {
    const int64_t row = rows.data()[i];
    require(row >= 0 && row < logits.shape(0), "rows points past the logits");
    job.rows.push_back(static_cast<const char*>(logits.data()) + row * logits.strides(0));
  }
  return job;
}

// With `both`, a fourth plane holds the second at a scale of 1.
Dense<float> score_class_arrays(const py::array& logits, const Dense<int64_t>& rows, const ClassArrays& classes,
                                float scale, bool both, const std::string& target, int threads) {
  ClassJob job = read_class_job(logits, rows, classes, scale);
  const py::ssize_t plane = rows.size() * job.classes;
  Dense<float> packed({py::ssize_t{both ? 4 : 3}, rows.size(), py::ssize_t{job.classes}});
  job.best = packed.mutable_data(), job.rest = job.best + plane;
  job.token = reinterpret_cast<int32_t*>(job.best + 2 * plane), job.plain_rest = both ? job.best + 3 * plane : nullptr;
  {
    py::gil_scoped_release unlocked;
    score_classes(job, target, threads);
  }
  return packed;
}

Indices draw_in_class_arrays(const py::array& logits, const Dense<int64_t>& rows, const ClassArrays& classes,
                             float scale, const Indices& chosen, const Dense<double>& best, const Dense<double>& point,
                             const std::string& target, int threads) {
  ClassJob job = read_class_job(logits, rows, classes, scale);
  require(chosen.size() == rows.size() && best.size() == rows.size() && point.size() == rows.size() &&
              all_below(chosen, job.classes),
          "each row must have a class, its best logit and a point");
  std::vector<ClassDraw> draws;
  for (py::ssize_t i = 0; i < rows.size(); i++)
    draws.push_back({chosen.data()[i], static_cast<float>(best.data()[i]), point.data()[i]});
  Indices token(rows.size());
  job.token = token.mutable_data();
  {
    py::gil_scoped_release unlocked;
    draw_in_classes(job, draws.data(), target, threads);
  }
  return token;
}

Graph read_graph(const GraphArrays& arrays) {
  const auto& [first_edge, edge_class, target] = arrays;
  require(edge_class.size() == target.size() && cuts(first_edge, target.size()), "first_edge must cut the edges");
  require(all_below(target, first_edge.size() - 1), "an edge leads to no state");
  return {static_cast<int32_t>(first_edge.size() - 1), first_edge.data(), edge_class.data(), target.data()};
}

Paths read_paths(const GraphArrays& arrays, int32_t start, const Dense<bool>& finishing, const Dense<double>& weights) {
  const Graph graph = read_graph(arrays);
  require(start >= 0 && start < graph.states && finishing.size() == graph.states, "start and finishing must be states");
  // This many positions keep the sums of exponents far inside 64 bits.
  require(weights.ndim() == 2 && weights.size() > 0 && weights.shape(0) <= 1 << 17,
          "weights must be [positions, classes]");
  require(all_below(std::get<1>(arrays), weights.shape(1)), "an edge's class has no weight");
  require(std::all_of(weights.data(), weights.data() + weights.size(),
                      [](double weight) { return weight == -INFINITY || std::abs(weight) <= kMaxLogWeight; }),
          "a weight is NaN or out of range");
  return {graph, start, finishing.data(), weights.shape(0), weights.shape(1), weights.data()};
}

template <class Work>
auto without_gil(Work work) {
  py::gil_scoped_release unlocked;
  return work();
}

int32_t walk_arrays(const GraphArrays& graph, const Indices& classes) {
  return walk(read_graph(graph), classes.data(), classes.size());
}

py::object best_path_arrays(const GraphArrays& graph, int32_t start, const Dense<bool>& finishing,
                            const Dense<double>& weights) {
  const Paths paths = read_paths(graph, start, finishing, weights);
  Indices path(paths.positions);
  int32_t* classes = path.mutable_data();
  if (!without_gil([&] { return best_path(paths, classes); })) return py::none();
  return std::move(path);
}

py::object draw_path_arrays(const GraphArrays& graph, int32_t start, const Dense<bool>& finishing,
                            const Dense<double>& weights, const Dense<double>& uniform) {
  const Paths paths = read_paths(graph, start, finishing, weights);
  require(uniform.size() == paths.positions, "uniform must have a number for each position");
  Indices path(paths.positions);
  Dense<double> left(paths.positions);
  int32_t* classes = path.mutable_data();
  double* fractions = left.mutable_data();
  if (!without_gil([&] { return draw_path(paths, uniform.data(), classes, fractions); })) return py::none();
  return py::make_tuple(path, left);
}

Dense<double> class_odds_arrays(const GraphArrays& graph, int32_t start, const Dense<bool>& finishing,
                                const Dense<double>& weights, const Indices& path) {
  const Paths paths = read_paths(graph, start, finishing, weights);
  require(path.size() == paths.positions, "path must have a class for each position");
  Dense<double> odds(paths.positions);
  double* out = odds.mutable_data();
  without_gil([&] { class_odds(paths, path.data(), out); });
  return odds;
}

Counter read_counter(const GraphArrays& graph, const CounterArrays& arrays) {
  const auto& [most, added, kept] = arrays;
  for (const Indices* each : {&most, &added, &kept})
    require(each->size() == std::get<2>(graph).size() && all_below(*each, kMaxCount + 1),
            "the counter must have three counts for each edge");
  return {most.data(), added.data(), kept.data()};
}

py::tuple walk_counting_arrays(const GraphArrays& graph, const CounterArrays& counter, const Indices& classes) {
  const Counted end = walk_counting(read_graph(graph), read_counter(graph, counter), classes.data(), classes.size());
  return py::make_tuple(end.state, end.count);
}

py::object best_counting_path_arrays(const GraphArrays& graph, const CounterArrays& arrays, int32_t start,
                                     int32_t count, const Indices& allowance, const Dense<double>& weights,
                                     int32_t width) {
  const Paths paths = read_paths(graph, start, Dense<bool>(allowance.size()), weights);
  const Counter counter = read_counter(graph, arrays);
  require(count >= 0 && count <= kMaxCount && width >= 2, "count or width is out of range");
  Indices path(paths.positions);
  int32_t* classes = path.mutable_data();
  const int32_t* allowed = allowance.data();
  if (!without_gil([&] { return best_counting_path(paths, counter, count, allowed, width, classes); }))
    return py::none();
  return std::move(path);
}

}  // namespace

inline void bind_constraint(py::module_& module) {
  module.def("score_classes", &score_class_arrays, "logits"_a, "rows"_a, "classes"_a, "scale"_a, "both"_a, "target"_a,
             "threads"_a);
  module.def("draw_in_classes", &draw_in_class_arrays, "logits"_a, "rows"_a, "classes"_a, "scale"_a, "chosen"_a,
             "best"_a, "point"_a, "target"_a, "threads"_a);
  module.def("walk", &walk_arrays, "graph"_a, "classes"_a);
  module.def("walk_counting", &walk_counting_arrays, "graph"_a, "counter"_a, "classes"_a);
  module.def("best_counting_path", &best_counting_path_arrays, "graph"_a, "counter"_a, "start"_a, "count"_a,
             "allowance"_a, "weights"_a, "width"_a);
  module.def("best_path", &best_path_arrays, "graph"_a, "start"_a, "finishing"_a, "weights"_a);
  module.def("draw_path", &draw_path_arrays, "graph"_a, "start"_a, "finishing"_a, "weights"_a, "uniform"_a);
  module.def("class_odds", &class_odds_arrays, "graph"_a, "start"_a, "finishing"_a, "weights"_a, "path"_a);
}

}  // namespace dlmfast
