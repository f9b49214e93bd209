#include <algorithm>
#include <cmath>
#include <cstring>
#include <string_view>
#include <unordered_map>
#include <utility>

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

// The edges from one state to one target form a bundle. Inside a string, hundreds of classes lead to a few targets,
// and the same sets of classes recur in every string. So each set is weighed once for a position, and a pass then
// follows bundles, not edges. Set c, below the number of classes, is class c alone.
class Bundles {
 public:
  struct Bundle {
    int32_t target, set;
  };

  explicit Bundles(const Paths& paths) : classes_(static_cast<int32_t>(paths.classes)), first_{0}, first_member_{0} {
    const Graph& graph = paths.graph;
    std::vector<int32_t> latest(graph.states, -1), ends, grouped(graph.first_edge[graph.states]);
    std::unordered_map<std::string_view, int32_t> numbers;
    for (int32_t state = 0; state < graph.states; state++) {
      const int32_t from = graph.first_edge[state], to = graph.first_edge[state + 1], first = first_.back();
      ends.clear();
      for (int32_t edge = from; edge < to; edge++) {
        int32_t& bundle = latest[graph.target[edge]];
        if (bundle < first) {
          bundle = static_cast<int32_t>(bundles_.size());
          bundles_.push_back({graph.target[edge], graph.edge_class[edge]});
          ends.push_back(0);
        }
        ends[bundle - first]++;
      }
      first_.push_back(static_cast<int32_t>(bundles_.size()));
      int32_t at = from;
      for (int32_t& end : ends) at += std::exchange(end, at);
      for (int32_t edge = from; edge < to; edge++)
        grouped[ends[latest[graph.target[edge]] - first]++] = graph.edge_class[edge];
      at = from;
      for (size_t i = 0; i < ends.size(); at = ends[i++]) {
        if (ends[i] - at == 1) continue;
        const std::string_view key(reinterpret_cast<const char*>(&grouped[at]), (ends[i] - at) * sizeof(int32_t));
        const auto [found, is_new] = numbers.try_emplace(key, sets());
        bundles_[first + i].set = found->second;
        if (!is_new) continue;
        members_.insert(members_.end(), grouped.begin() + at, grouped.begin() + ends[i]);
        first_member_.push_back(static_cast<int32_t>(members_.size()));
      }
    }
  }

  int32_t sets() const { return classes_ + static_cast<int32_t>(first_member_.size()) - 1; }
  const Bundle* begin(int32_t state) const { return bundles_.data() + first_[state]; }
  const Bundle* end(int32_t state) const { return bundles_.data() + first_[state + 1]; }

  // `values` holds one for each set. From those of the classes, this works out the others, with add(sum, value).
  template <class Value, class Add>
  void combine(std::vector<Value>& values, Add add) const {
    for (size_t set = 0; set + 1 < first_member_.size(); set++) {
      Value sum = values[members_[first_member_[set]]];
      for (int32_t at = first_member_[set] + 1; at < first_member_[set + 1]; at++) add(sum, values[members_[at]]);
      values[classes_ + set] = sum;
    }
  }

 private:
  int32_t classes_;
  std::vector<int32_t> first_, first_member_, members_;
  std::vector<Bundle> bundles_;
};

// The forward pass: the total weight of the paths that reach each state after each number of positions.
class Forward {
 public:
  Forward(const Paths& paths, const Bundles& bundles)
      : paths_(paths),
        bundles_(bundles),
        classes_(paths.positions * paths.classes),
        sets_(bundles.sets()),
        states_(paths.positions * paths.graph.states) {
    std::transform(paths.weights, paths.weights + classes_.size(), classes_.begin(), Weight::from_log);
    const int32_t states = paths.graph.states;
    states_[paths.start] = {1, 0};
    for (int64_t i = 0; i + 1 < paths.positions; i++) {
      Weight *here = &states_[i * states], *next = here + states;
      const Weight* weight = of_sets(i, -1);
      for (int32_t state = 0; state < states; state++) {
        if (here[state].zero()) continue;
        const Weight reached = here[state] = here[state].normalised();
        for (auto bundle = bundles.begin(state), end = bundles.end(state); bundle != end; bundle++)
          next[bundle->target] += reached * weight[bundle->set];
      }
    }
  }

  const Weight* of_classes(int64_t position) const { return &classes_[position * paths_.classes]; }
  const Weight* of_states(int64_t position) const { return &states_[position * paths_.graph.states]; }

  // Without the class `left_out`, if there is such a class. They hold until the next call.
  const Weight* of_sets(int64_t position, int32_t left_out) {
    std::copy_n(of_classes(position), paths_.classes, sets_.begin());
    if (left_out >= 0 && left_out < paths_.classes) sets_[left_out] = {};
    bundles_.combine(sets_, [](Weight& sum, const Weight& value) { sum += value; });
    return sets_.data();
  }

 private:
  const Paths& paths_;
  const Bundles& bundles_;
  std::vector<Weight> classes_, sets_, states_;
};

// The first of the heaviest edges between two states.
int32_t heaviest_edge(const Graph& graph, int32_t source, int32_t target, const double* weight) {
  int32_t best = -1;
  for (int32_t edge = graph.first_edge[source]; edge < graph.first_edge[source + 1]; edge++)
    if (graph.target[edge] == target && (best < 0 || weight[graph.edge_class[edge]] > weight[graph.edge_class[best]]))
      best = edge;
  return best;
}

}  // namespace

int32_t find_edge(const Graph& graph, int32_t state, int32_t edge_class) {
  const int32_t* end = graph.edge_class + graph.first_edge[state + 1];
  const int32_t* found = std::lower_bound(graph.edge_class + graph.first_edge[state], end, edge_class);
  return found == end || *found != edge_class ? -1 : static_cast<int32_t>(found - graph.edge_class);
}

int32_t walk(const Graph& graph, const int32_t* classes, int64_t count) {
  int32_t state = 0;
  for (int64_t i = 0; i < count; i++) {
    const int32_t edge = find_edge(graph, state, classes[i]);
    if (edge < 0) return -1;
    state = graph.target[edge];
  }
  return state;
}

bool best_path(const Paths& paths, int32_t* path) {
  const Graph& graph = paths.graph;
  const Bundles bundles(paths);
  std::vector<double> here(graph.states, -INFINITY), next(graph.states), weight(bundles.sets());
  std::vector<int32_t> entered_from(paths.positions * graph.states);
  here[paths.start] = 0;
  for (int64_t i = 0; i < paths.positions; i++) {
    std::copy_n(paths.weights + i * paths.classes, paths.classes, weight.begin());
    bundles.combine(weight, [](double& best, double value) { best = std::max(best, value); });
    int32_t* from = &entered_from[i * graph.states];
    std::fill(next.begin(), next.end(), -INFINITY);
    for (int32_t state = 0; state < graph.states; state++) {
      const double reached = here[state];
      if (reached == -INFINITY) continue;
      for (auto bundle = bundles.begin(state), end = bundles.end(state); bundle != end; bundle++) {
        const double sum = reached + weight[bundle->set];
        if (sum > next[bundle->target]) next[bundle->target] = sum, from[bundle->target] = state;
      }
    }
    here.swap(next);
  }

  const auto edge_into = [&](int32_t state, int64_t i) {
    return heaviest_edge(graph, entered_from[i * graph.states + state], state, paths.weights + i * paths.classes);
  };
  const int64_t last = paths.positions - 1;
  int32_t state = -1;
  for (int32_t s = 0; s < graph.states; s++) {
    if (!paths.finishing[s] || here[s] == -INFINITY) continue;
    if (state < 0 || here[s] > here[state] || (here[s] == here[state] && edge_into(s, last) < edge_into(state, last)))
      state = s;
  }
  if (state < 0) return false;
  for (int64_t i = last; i >= 0; i--) {
    path[i] = graph.edge_class[edge_into(state, i)];
    state = entered_from[i * graph.states + state];
  }
  return true;
}

bool draw_path(const Paths& paths, const double* uniform, int32_t* path, double* left) {
  struct Candidate {
    int32_t source, edge;
    Weight weight;
  };
  const Graph& graph = paths.graph;
  const Bundles bundles(paths);
  const Forward forward(paths, bundles);
  std::vector<Candidate> candidates;
  int32_t after = -1;
  for (int64_t i = paths.positions - 1; i >= 0; i--) {
    const Weight *reached = forward.of_states(i), *weight = forward.of_classes(i);
    Weight total;
    candidates.clear();
    for (int32_t state = 0; state < graph.states; state++) {
      if (reached[state].zero()) continue;
      const auto leads_there = [after](const Bundles::Bundle& bundle) { return bundle.target == after; };
      if (after >= 0 && std::none_of(bundles.begin(state), bundles.end(state), leads_there)) continue;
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
  const Bundles bundles(paths);
  Forward forward(paths, bundles);
  // The total weight of the ways to finish from each state, after this position and before it.
  std::vector<Weight> after(graph.states), before(graph.states);
  for (int32_t state = 0; state < graph.states; state++)
    if (paths.finishing[state]) after[state] = {1, 0};
  for (int64_t i = paths.positions - 1; i >= 0; i--) {
    const Weight *reached = forward.of_states(i), *weight = forward.of_sets(i, path[i]);
    Weight all_own, all_others;
    for (int32_t state = 0; state < graph.states; state++) {
      before[state] = {};
      if (reached[state].zero()) continue;
      Weight own, others;
      for (auto bundle = bundles.begin(state), end = bundles.end(state); bundle != end; bundle++)
        others += weight[bundle->set] * after[bundle->target];
      if (const int32_t edge = find_edge(graph, state, path[i]); edge >= 0)
        own = forward.of_classes(i)[path[i]] * after[graph.target[edge]];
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
