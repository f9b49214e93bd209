#include <algorithm>
#include <cmath>

#include "constraint.h"
#include "threads.h"

namespace dlmfast {
namespace {

// One class of one row, so far. The other tokens are summed relative to their own largest logit, `peak`, so that
// they do not vanish beside the best one.
struct ClassSum {
  float best = -INFINITY, peak = -INFINITY;
  int32_t token = -1;
  double mass = 0, plain_mass = 0;

  float rest(double sum, float scale) const {
    return sum > 0 ? (peak - best) * scale + std::log(static_cast<float>(sum)) : -INFINITY;
  }
};

}  // namespace
}  // namespace dlmfast

#define SIMD_BODY "constraint_classes_body.h"
#include "simd_each.h"

namespace dlmfast {

void score_classes(const ClassJob& job, const std::string& target, int threads) {
  const Target& chosen = find_target(target);
  const auto score_row = FOR_TARGET(chosen, score_row_classes);
  const int64_t rows = static_cast<int64_t>(job.rows.size());
  for_each(rows, job.first_member[job.classes], threads, [&](int64_t row) { score_row(job, row); });
}

void draw_in_classes(const ClassJob& job, const ClassDraw* draws, const std::string& target, int threads) {
  const Target& chosen = find_target(target);
  const auto draw = FOR_TARGET(chosen, draw_in_row);
  for_each(static_cast<int64_t>(job.rows.size()), job.first_member[job.classes], threads,
           [&](int64_t row) { job.token[row] = draw(job, draws[row], row); });
}

}  // namespace dlmfast
