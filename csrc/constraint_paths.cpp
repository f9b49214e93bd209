#include <algorithm>
#include <cmath>
#include <cstring>

#include "constraint.h"

namespace dlmfast {
namespace {

constexpr double kLog2 = 0.6931471805599453;

// 2^n for n <= 0, and 0 below the normal doubles.
double power_of_two(int64_t n) {
  const uint64_t bits = static_cast<uint64_t>(std::max<int64_t>(n + 1023, 0)) << 52;
  double value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

// mantissa * 2^exponent. The paths to two states can differ by more than a double's range, and the lighter may be the
// only one that can finish, so one scale for each position is not enough. Logarithms would cost an exp for each edge.
struct Weight {
  double mantissa = 0;
  int64_t exponent = -(int64_t{1} << 60);

  static Weight from_log(double log) {
    if (log == -INFINITY) return {};
    const int64_t whole = static_cast<int64_t>(log / kLog2);
    return {std::exp(log - whole * kLog2), whole};
  }

  bool zero() const { return mantissa == 0; }

  Weight operator*(const Weight& other) const { return {mantissa * other.mantissa, exponent + other.exponent}; }

  void operator+=(const Weight& other) {
    const int64_t top = std::max(exponent, other.exponent);
    mantissa = mantissa * power_of_two(exponent - top) + other.mantissa * power_of_two(other.exponent - top);
    exponent = top;
  }

  // The same value, with a mantissa that further products cannot carry out of range.
  Weight normalised() const {
    if (zero()) return {};
    if (mantissa > 0x1p-16 && mantissa < 0x1p16) return *this;
    int shift;
    const double fraction = std::frexp(mantissa, &shift);
    return {fraction, exponent + shift};
  }

  double log_ratio(const Weight& other) const {
    return std::log(mantissa / other.mantissa) + (exponent - other.exponent) * kLog2;
  }
};

// The forward pass: the total weight of the paths that reach each state after each number of positions.
class Forward {
 public:
  explicit Forward(const Paths& paths)
      : paths_(paths), classes_(paths.positions * paths.classes), states_((paths.positions + 1) * paths.graph.states) {
    std::transform(paths.weights, paths.weights + classes_.size(), classes_.begin(), Weight::from_log);
    const Graph& graph = paths.graph;
    states_[paths.start] = {1, 0};
    for (int64_t i = 0; i < paths.positions; i++) {
      Weight *here = &states_[i * graph.states], *next = here + graph.states;
      const Weight* weight = of_classes(i);
      for (int32_t state = 0; state < graph.states; state++) {
        if (here[state].zero()) continue;
        const Weight reached = here[state] = here[state].normalised();
        for (int32_t edge = graph.first_edge[state]; edge < graph.first_edge[state + 1]; edge++)
          next[graph.target[edge]] += reached * weight[graph.edge_class[edge]];
      }
    }
  }

  const Weight* of_classes(int64_t position) const { return &classes_[position * paths_.classes]; }
  const Weight* of_states(int64_t position) const { return &states_[position * paths_.graph.states]; }

 private:
  const Paths& paths_;
  std::vector<Weight> classes_, states_;
};

}  // namespace

int32_t walk(const Graph& graph, const int32_t* classes, int64_t count) {
  int32_t state = 0;
  for (int64_t i = 0; i < count; i++) {
    const int32_t* end = graph.edge_class + graph.first_edge[state + 1];
    const int32_t* found = std::lower_bound(graph.edge_class + graph.first_edge[state], end, classes[i]);
    if (found == end || *found != classes[i]) return -1;
    state = graph.target[found - graph.edge_class];
  }
  return state;
}

bool best_path(const Paths& paths, int32_t* path) {
  const Graph& graph = paths.graph;
  std::vector<double> here(graph.states, -INFINITY), next(graph.states);
  std::vector<int32_t> entered_by(paths.positions * graph.states);
  here[paths.start] = 0;
  for (int64_t i = 0; i < paths.positions; i++) {
    const double* weight = paths.weights + i * paths.classes;
    int32_t* entering = &entered_by[i * graph.states];
    std::fill(next.begin(), next.end(), -INFINITY);
    for (int32_t state = 0; state < graph.states; state++) {
      const double reached = here[state];
      if (reached == -INFINITY) continue;
      for (int32_t edge = graph.first_edge[state], end = graph.first_edge[state + 1]; edge < end; edge++) {
        const double sum = reached + weight[graph.edge_class[edge]];
        const int32_t target = graph.target[edge];
        if (sum > next[target]) next[target] = sum, entering[target] = edge;
      }
    }
    here.swap(next);
  }

  const int32_t* last = &entered_by[(paths.positions - 1) * graph.states];
  int32_t state = -1;
  for (int32_t s = 0; s < graph.states; s++) {
    if (!paths.finishing[s] || here[s] == -INFINITY) continue;
    if (state < 0 || here[s] > here[state] || (here[s] == here[state] && last[s] < last[state])) state = s;
  }
  if (state < 0) return false;
  for (int64_t i = paths.positions - 1; i >= 0; i--) {
    const int32_t edge = entered_by[i * graph.states + state];
    path[i] = graph.edge_class[edge];
    state = std::upper_bound(graph.first_edge, graph.first_edge + graph.states, edge) - graph.first_edge - 1;
  }
  return true;
}

bool draw_path(const Paths& paths, const double* uniform, int32_t* path, double* left) {
  struct Candidate {
    int32_t source, edge;
    Weight weight;
  };
  const Graph& graph = paths.graph;
  const Forward forward(paths);
  std::vector<Candidate> candidates;
  int32_t after = -1;
  for (int64_t i = paths.positions - 1; i >= 0; i--) {
    const Weight *reached = forward.of_states(i), *weight = forward.of_classes(i);
    Weight total;
    candidates.clear();
    for (int32_t state = 0; state < graph.states; state++) {
      if (reached[state].zero()) continue;
      for (int32_t edge = graph.first_edge[state]; edge < graph.first_edge[state + 1]; edge++) {
        if (after < 0 ? !paths.finishing[graph.target[edge]] : graph.target[edge] != after) continue;
        candidates.push_back({state, edge, reached[state] * weight[graph.edge_class[edge]]});
        total += candidates.back().weight;
      }
    }
    if (total.zero()) return false;

    // If rounding leaves the point past the end, the last edge with a share takes it.
    double point = uniform[i] * total.mantissa;
    for (const Candidate& candidate : candidates) {
      const double share = candidate.weight.mantissa * power_of_two(candidate.weight.exponent - total.exponent);
      if (share == 0) continue;
      path[i] = graph.edge_class[candidate.edge];
      left[i] = std::min(point / share, 1 - 0x1p-53);
      after = candidate.source;
      if (point < share) break;
      point -= share;
    }
  }
  return true;
}

void class_odds(const Paths& paths, const int32_t* path, double* odds) {
  const Graph& graph = paths.graph;
  const Forward forward(paths);
  // The total weight of the ways to finish from each state, after this position and before it.
  std::vector<Weight> after(graph.states), before(graph.states);
  for (int32_t state = 0; state < graph.states; state++)
    if (paths.finishing[state]) after[state] = {1, 0};
  for (int64_t i = paths.positions - 1; i >= 0; i--) {
    const Weight *reached = forward.of_states(i), *weight = forward.of_classes(i);
    Weight all_own, all_others;
    for (int32_t state = 0; state < graph.states; state++) {
      before[state] = {};
      if (reached[state].zero()) continue;
      Weight own, others;
      for (int32_t edge = graph.first_edge[state]; edge < graph.first_edge[state + 1]; edge++) {
        const Weight onward = weight[graph.edge_class[edge]] * after[graph.target[edge]];
        if (graph.edge_class[edge] == path[i])
          own = onward;
        else
          others += onward;
      }
      all_own += reached[state] * own;
      all_others += reached[state] * others;
      others += own;
      before[state] = others.normalised();
    }
    odds[i] = all_own.log_ratio(all_others);
    after.swap(before);
  }
}

}  // namespace dlmfast
