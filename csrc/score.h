// Token, confidence, margin and entropy of a row of logits, from one read of its memory.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "simd.h"

namespace dlmfast {

// What stands in place of a token. Mirrored in dlmfast/ops/buffers.py.
constexpr int64_t kNotMasked = -1;
constexpr int64_t kBadLogits = -2;

struct ScoreJob {
  std::vector<const void*> rows;  // null where the position is not masked
  Dtype dtype = Dtype::fp32;
  int64_t vocab = 0;
  int64_t mask_id = -1;             // stays in the softmax, but is never the token
  std::vector<int64_t> banned;      // ascending; read as -inf
  const double* uniform = nullptr;  // one per row: draw the token, from the logits times the row's scale
  std::vector<float> scales;        // one per row, with `uniform`; a row at 0 takes its best token
  const int64_t* given = nullptr;   // one per row: report on this token, unless it is kNotMasked
};

// One entry per row in each.
struct ScoreColumns {
  int64_t* token;
  float* confidence;
  float* margin;
  float* entropy;
  float* log_odds;
};

// Throws std::invalid_argument for a target that simd_targets() does not list.
void score(const ScoreJob& job, const ScoreColumns& out, const std::string& target, int threads);

}  // namespace dlmfast
