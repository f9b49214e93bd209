// Constrained decoding: one read of the logits by class of token, and sums over the paths through an automaton.
// dlmfast/ops/token_classes.py and paths.py define the results.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "simd.h"

namespace dlmfast {

struct ClassJob {
  std::vector<const void*> rows;
  Dtype dtype;
  int32_t classes;
  const int32_t* members;       // ascending within each class
  const int32_t* first_member;  // classes + 1 entries
  int32_t dominant;             // the class that is read in place, or -1
  int32_t extent;               // it holds all ids below this one, but for those in `skipped`
  const int32_t* skipped;       // ascending
  int32_t skipped_count;
  float scale;
  // The results, each [rows, classes].
  float* best;
  float* rest;
  int32_t* token;
  float* plain_rest;  // if not null, `rest` at a scale of 1
};

void score_classes(const ClassJob& job, const std::string& target, int threads);

// The token of a class at which the running sum of exp(scale * (logit - best)) passes `point`.
struct ClassDraw {
  int32_t which;
  float best;
  double point;
};

// Writes a token for each row to `job.token`, or -1 if rounding leaves the point past the sum.
void draw_in_classes(const ClassJob& job, const ClassDraw* draws, const std::string& target, int threads);

// The edges of state s are those from first_edge[s] up to first_edge[s + 1], by ascending class.
struct Graph {
  int32_t states;
  const int32_t* first_edge;
  const int32_t* edge_class;
  const int32_t* target;
};

// The edge of this class that leaves the state, or -1.
int32_t find_edge(const Graph& graph, int32_t state, int32_t edge_class);

// The paths that leave `start`, take one edge for each position, and end in a finishing state.
struct Paths {
  Graph graph;
  int32_t start;
  const bool* finishing;
  int64_t positions, classes;
  const double* weights;  // [positions, classes]: -inf, or a logarithm within kMaxLogWeight of 0
};

constexpr double kMaxLogWeight = 2e12;

// The state that these classes lead to from state 0, or -1.
int32_t walk(const Graph& graph, const int32_t* classes, int64_t count);

// These two write a class for each position to `path`, or return false if every path weighs 0.
bool best_path(const Paths& paths, int32_t* path);
bool draw_path(const Paths& paths, const double* uniform, int32_t* path, double* left);

// At each position, the log-odds of all paths with `path`'s class there against the others.
void class_odds(const Paths& paths, const int32_t* path, double* odds);

// For each edge: the highest count that may take it. After it, the count is added + kept * count.
struct Counter {
  const int32_t *most, *added, *kept;
};

// No count, and nothing that an edge adds, may be above this.
constexpr int32_t kMaxCount = 1 << 30;

struct Counted {
  int32_t state;  // or -1
  int64_t count;
};

Counted walk_counting(const Graph& graph, const Counter& counter, const int32_t* classes, int64_t length);

// As best_path, from `count`, but a path ends with at most its last state's allowance, and `finishing` is not read.
// Each state keeps up to `width` counts, which is 2 or more.
bool best_counting_path(const Paths& paths, const Counter& counter, int32_t count, const int32_t* allowance,
                        int64_t width, int32_t* path);

}  // namespace dlmfast
