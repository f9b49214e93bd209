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
};

void score_classes(const ClassJob& job, const std::string& target, int threads);

// The edges of state s are those from first_edge[s] up to first_edge[s + 1], by ascending class.
struct Graph {
  int32_t states;
  const int32_t* first_edge;
  const int32_t* edge_class;
  const int32_t* target;
};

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

}  // namespace dlmfast
