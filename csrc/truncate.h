// Top-p and top-k without a sort. `truncate` in dlmfast/ops/interface.py is the reference.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace dlmfast {

struct Filter {
  float scale;    // top-p weighs softmax(scale * logits)
  double top_p;   // above 1 for no limit
  int64_t top_k;  // the vocabulary's size for no limit
};

struct TruncateJob {
  float* logits;  // [rows, vocab]
  int64_t vocab, row_stride;
  std::vector<Filter> filters;  // one per row
};

// Sets what the two filters drop to -inf. NaN and +inf stay, for `score` to report.
void truncate(const TruncateJob& job, const std::string& target, int threads);

}  // namespace dlmfast
