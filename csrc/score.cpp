#include "score.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <deque>

#include "threads.h"

namespace dlmfast {
namespace {

// Over d = value - reference: the sums of exp(d) and of d * exp(d). A NaN value makes `moment` NaN.
struct ExpSums {
  double mass, moment;
  float excess;  // the largest d, or 0
};

// AMD's hardware prefetcher keeps up with this loop, so there our prefetches only cost time: over a tenth, on Zen 4.
bool prefetching_rows_pays() {
#if defined(__x86_64__)
  return !__builtin_cpu_is("amd");
#else
  return true;
#endif
}

struct Loops {
  // Copies n values into `chunk` as fp32, and returns their maximum.
  float (*widen)(const void* values, Dtype dtype, int n, float* chunk);
  float (*maximum)(const float* chunk, int n);
  int (*first_equal)(const float* chunk, int n, float value);
  // Reads whole groups. Meanwhile it may prefetch from `next` on, to hide memory behind arithmetic.
  ExpSums (*exp_sums)(const void* values, Dtype dtype, int n, float reference, const void* next);
  // Replaces each value by exp((value - reference) * scale), and returns their sum. -inf gives exactly 0.
  double (*to_weights)(float* chunk, int n, float reference, float scale);
};

}  // namespace
}  // namespace dlmfast

#define SIMD_BODY "score_body.h"
#include "simd_each.h"

namespace dlmfast {
namespace {

// The softmax terms outside the top token, relative to the largest of them. Relative to the top token they
// would round to nothing beside 1, then underflow, and all confident positions would tie.
struct Rest {
  double peak = -INFINITY, mass = 0, moment = 0;

  void raise_peak(double higher) {
    if (peak == -INFINITY) {
      mass = 0;
      moment *= 0;  // keeps a NaN
    } else {
      const double shift = peak - higher, scale = std::exp(shift);
      moment = (moment + shift * mass) * scale;
      mass *= scale;
    }
    peak = higher;
  }

  float reference() const { return std::max(static_cast<float>(peak), -FLT_MAX); }

  // Takes sums from reference().
  void add(const ExpSums& sums) {
    mass += sums.mass;
    moment += sums.moment;
  }

  void add(double logit) {
    if (logit == -INFINITY) return;
    if (logit > peak) raise_peak(logit);
    const double d = logit - peak, e = std::exp(d);
    mass += e;
    moment += d * e;
  }
};

// The index whose share of the running sum holds `fraction` of the total. `fraction` becomes its place inside that
// share.
template <class Weight>
int64_t locate(const Weight* weights, int64_t n, double& fraction) {
  double total = 0, before = 0;
  for (int64_t i = 0; i < n; i++) total += weights[i];
  const double target = fraction * total;
  int64_t last = 0;
  for (int64_t i = 0; i < n; i++) {
    if (!(weights[i] > 0)) continue;
    last = i;
    if (before + weights[i] > target) {
      fraction = (target - before) / weights[i];
      return i;
    }
    before += weights[i];
  }
  fraction = 1;
  return last;
}

// One thread's scratch space, and the work on one row.
class RowScorer {
 public:
  RowScorer(const ScoreJob& job, const Loops& simd)
      : job_(job),
        simd_(simd),
        bytes_(bytes_of(job.dtype)),
        chunk_mass_(job.uniform ? (job.vocab + kChunk - 1) / kChunk : 0) {}

  void run(int64_t index, const ScoreColumns& out) {
    row_ = static_cast<const char*>(job_.rows[index]);
    if (!row_) return write(out, index, kNotMasked, -INFINITY, -INFINITY, INFINITY, -INFINITY);

    mask_logit_ = -INFINITY;
    float best = -INFINITY;
    int64_t token = kBadLogits;
    Rest rest;
    for (int64_t start = 0; start < job_.vocab; start += kChunk) {
      const int n = length(start);
      if (rest.peak > -INFINITY && add_in_place(start, n, best, rest)) continue;
      float peak = fill(start);
      if (peak > best) {
        // The former best takes the new one's slot, and so joins the rest.
        const int at = simd_.first_equal(chunk_, n, peak);
        chunk_[at] = best;
        best = peak;
        token = start + at;
        peak = simd_.maximum(chunk_, n);
      }
      if (peak > rest.peak) rest.raise_peak(peak);
      rest.add(simd_.exp_sums(chunk_, Dtype::fp32, n, rest.reference(), row_ + (start + n) * bytes_));
    }
    const double margin = best - rest.peak;
    rest.add(mask_logit_);

    const int64_t top_token = token;
    const bool sound = std::isfinite(best) && !std::isnan(rest.moment);
    if (sound && job_.uniform && job_.scales[index] > 0) token = draw(job_.uniform[index], job_.scales[index], best);
    if (job_.given && job_.given[index] != kNotMasked) token = job_.given[index];
    if (!sound || token < 0 || token >= job_.vocab) return write(out, index, kBadLogits, NAN, NAN, NAN, NAN);

    // From here on all is relative to `top`, the largest logit; that may be the mask's.
    const double top = std::max<double>(best, rest.peak);
    const double own = std::exp(best - top), scale = std::exp(rest.peak - top), others = rest.mass * scale;
    const double sum = own + others, log_sum = best == top ? std::log1p(others) : std::log(sum);
    const double moment = (best - top) * own + (scale > 0 ? rest.moment * scale + (rest.peak - top) * others : 0);
    double weight = own, log_odds = best - rest.peak - std::log(rest.mass);
    if (token != top_token) {
      const double logit = fill(token, 1) - top;
      weight = std::exp(logit);
      log_odds = logit - std::log(sum - weight);
    }
    write(out, index, token, weight / sum, margin, log_sum - moment / sum, log_odds);
  }

 private:
  int length(int64_t start) const { return static_cast<int>(std::min<int64_t>(kChunk, job_.vocab - start)); }

  // Most chunks hold no new best, and no id that needs an edit, so one pass over the row's own memory does for them.
  // Whether this is such a chunk shows only afterwards. If not, nothing is added.
  bool add_in_place(int64_t start, int n, float best, Rest& rest) {
    const auto inside = [&](int64_t id) { return id >= start && id < start + n; };
    const auto banned = std::lower_bound(job_.banned.begin(), job_.banned.end(), start);
    if (n % kGroup || inside(job_.mask_id) || (banned != job_.banned.end() && inside(*banned))) return false;
    const char* values = row_ + start * bytes_;
    const ExpSums sums = simd_.exp_sums(values, job_.dtype, n, rest.reference(), values + n * bytes_);
    // The heaviest terms must lie near the reference, since a difference from it is rounded.
    if (sums.excess > 2) return false;
    const float peak = sums.excess > 0 ? fill(start) : -INFINITY;
    if (peak > best) return false;
    rest.add(sums);
    if (peak > rest.peak) rest.raise_peak(peak);
    return true;
  }

  float fill(int64_t start) { return fill(start, length(start)); }

  // Loads n logits with the banned ids and the mask id at -inf, and returns their maximum.
  float fill(int64_t start, int n) {
    const float peak = simd_.widen(row_ + start * bytes_, job_.dtype, n, chunk_);
    bool edited = false;
    const auto take = [&](int64_t id, float& logit) {
      if (id < start || id >= start + n) return;
      logit = chunk_[id - start];
      chunk_[id - start] = -INFINITY;
      edited = true;
    };
    float dropped;
    auto id = std::lower_bound(job_.banned.begin(), job_.banned.end(), start);
    for (; id != job_.banned.end() && *id < start + n; ++id) take(*id, dropped);
    take(job_.mask_id, mask_logit_);
    return edited ? simd_.maximum(chunk_, n) : peak;
  }

  // Inverts the running sum of the tempered weights: first among the chunks, then inside one. The row is
  // still in the cache. Both sums are in double, so a rare token keeps its share.
  int64_t draw(double fraction, float scale, float best) {
    const auto weigh = [&](int64_t start) {
      fill(start);
      return simd_.to_weights(chunk_, length(start), best, scale);
    };
    const int64_t chunks = static_cast<int64_t>(chunk_mass_.size());
    for (int64_t c = 0; c < chunks; c++) chunk_mass_[c] = weigh(c * kChunk);
    const int64_t start = locate(chunk_mass_.data(), chunks, fraction) * kChunk;
    if (chunks > 1) weigh(start);
    return start + locate(chunk_, length(start), fraction);
  }

  static void write(const ScoreColumns& out, int64_t index, int64_t token, double confidence, double margin,
                    double entropy, double log_odds) {
    out.token[index] = token;
    out.confidence[index] = static_cast<float>(confidence);
    out.margin[index] = static_cast<float>(margin);
    out.entropy[index] = static_cast<float>(entropy);
    out.log_odds[index] = static_cast<float>(log_odds);
  }

  alignas(64) float chunk_[kChunk];
  const ScoreJob& job_;
  const Loops& simd_;
  const int bytes_;
  std::vector<double> chunk_mass_;
  const char* row_ = nullptr;
  float mask_logit_ = -INFINITY;
};

}  // namespace

void score(const ScoreJob& job, const ScoreColumns& out, const std::string& target, int threads) {
  const Target& chosen = find_target(target);
  const Loops& simd = FOR_TARGET(chosen, kLoops);
  const int64_t count = static_cast<int64_t>(job.rows.size());
  const int team = team_size(threads, count - std::count(job.rows.begin(), job.rows.end(), nullptr), job.vocab);
  // Allocated out here, since an exception must not leave a thread.
  std::deque<RowScorer> scorers;
  for (int member = 0; member < team; member++) scorers.emplace_back(job, simd);
  share(count, team, [&](int64_t i, int member) { scorers[member].run(i, out); });
}

}  // namespace dlmfast
