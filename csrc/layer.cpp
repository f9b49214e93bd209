#include "layer.h"

#include "threads.h"

#define SIMD_BODY "layer_body.h"
#include "simd_each.h"

namespace dlmfast {
namespace {

template <class Work>
void for_each_token(const Rows& out, int threads, Work work) {
  for_each(out.tokens, out.width, round_up(out.width, kRotation), threads, work);
}

}  // namespace

void quantize(Input x, const Rows& out, const std::string& target, int threads) {
  const Target& chosen = find_target(target);
  const auto run = FOR_TARGET(chosen, quantize_token);
  for_each_token(out, threads, [&](int64_t token, float* row) { run(x, out, token, row); });
}

void add_norm(void* residual, Input update, Input weight, float eps, const Rows& out, const std::string& target,
              int threads) {
  const Target& chosen = find_target(target);
  const auto run = FOR_TARGET(chosen, add_norm_token);
  for_each_token(out, threads, [&](int64_t token, float* row) { run(residual, update, weight, eps, out, token, row); });
}

void swiglu(Input packed, const Rows& out, const std::string& target, int threads) {
  const Target& chosen = find_target(target);
  const auto run = FOR_TARGET(chosen, swiglu_token);
  for_each_token(out, threads, [&](int64_t token, float* row) { run(packed, out, token, row); });
}

void rope(const RopeJob& job, const std::string& target, int threads) {
  const Target& chosen = find_target(target);
  const auto run = FOR_TARGET(chosen, rope_token);
  const int64_t width = (job.query_heads + 2 * job.kv_heads) * job.head_dim;
  for_each(job.tokens, width, 4 * round_up(job.head_dim, kRotation), threads,
           [&](int64_t token, float* scratch) { run(job, token, scratch); });
}

}  // namespace dlmfast
