#include "truncate.h"

#include "threads.h"

#define SIMD_BODY "truncate_body.h"
#include "simd_each.h"

namespace dlmfast {

void truncate(const TruncateJob& job, const std::string& target, int threads) {
  const Target& chosen = find_target(target);
  const auto run = FOR_TARGET(chosen, truncate_row);
  for_each(static_cast<int64_t>(job.filters.size()), job.vocab, 2 * round_up(job.vocab, kGroup), threads,
           [&](int64_t row, float* scratch) { run(job.filters[row], job.logits + row * job.row_stride, job.vocab, scratch); });
}

}  // namespace dlmfast
