// Top-p and top-k without a sort. `truncate` in dlmfast/backends/reference.py is the reference.
#pragma once

#include <cstdint>
#include <string>

namespace dlmfast {

struct TruncateJob {
  float* logits;  // [rows, vocab]
  int64_t rows, vocab, row_stride;
  float scale;    // top-p weighs softmax(scale * logits)
  double top_p;   // above 1 for no limit
  int64_t top_k;  // `vocab` for no limit
};

// Sets what the two filters drop to -inf. NaN and +inf stay, for `score` to report.
void truncate(const TruncateJob& job, const std::string& target, int threads);

}  // namespace dlmfast
