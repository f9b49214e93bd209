#include "kl.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "threads.h"

namespace dlmfast {
namespace {

// A chunk's distances are counted in this unit, so that neither the one from the lowest float to the highest, nor a sum
// of such, overflows. A power of two changes no rounding.
constexpr float kUnit = 0x1p24f;

// Sums over part of the vocabulary, with x = p's logit - p_max and y = q's logit - q_max.
struct KlSums {
  double p_max = -FLT_MAX, q_max = -FLT_MAX;
  double p_mass = 0, q_mass = 0;  // of exp(x), and of exp(y)
  double log_ratio = 0;           // of exp(x) * (x - y)
  double special = 0;             // 0, or the +inf or NaN that the result must be

  void measure_from(double new_p_max, double new_q_max) {
    const double p_shift = p_max - new_p_max, q_shift = q_max - new_q_max, p_scale = std::exp(p_shift);
    log_ratio = p_scale * (log_ratio + (p_shift - q_shift) * p_mass);
    p_mass *= p_scale;
    q_mass *= std::exp(q_shift);
    p_max = new_p_max, q_max = new_q_max;
  }

  void add(KlSums other) {
    measure_from(std::max(p_max, other.p_max), std::max(q_max, other.q_max));
    other.measure_from(p_max, q_max);
    p_mass += other.p_mass;
    q_mass += other.q_mass;
    log_ratio += other.log_ratio;
    special += other.special;
  }

  float divergence() const {
    if (p_mass == 0 || q_mass == 0) return NAN;
    if (special != 0) return static_cast<float>(special);
    const double nats = log_ratio / p_mass + std::log(q_mass / p_mass);
    // Rounding can leave a divergence of nearly 0 just below it, and one of nearly FLT_MAX just above.
    return nats > FLT_MAX * (1 + 1e-5) ? INFINITY : static_cast<float>(std::clamp<double>(nats, 0, FLT_MAX));
  }
};

}  // namespace
}  // namespace dlmfast

#define SIMD_BODY "kl_body.h"
#include "simd_each.h"

namespace dlmfast {

void kl(const void* p, const void* q, Dtype dtype, int64_t rows, int64_t vocab, float* out, const std::string& target,
        int threads) {
  const Target& chosen = find_target(target);
  const auto sums_of = FOR_TARGET(chosen, chunk_sums);
  for_each(rows, 2 * vocab, threads, [&](int64_t row) {
    KlSums sums;
    for (int64_t first = 0; first < vocab; first += kChunk) {
      const int64_t offset = (row * vocab + first) * bytes_of(dtype);
      const int n = static_cast<int>(std::min<int64_t>(kChunk, vocab - first));
      sums.add(sums_of(static_cast<const char*>(p) + offset, static_cast<const char*>(q) + offset, dtype, n));
    }
    out[row] = sums.divergence();
  });
}

}  // namespace dlmfast
