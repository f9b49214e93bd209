#include "layer.h"

#include <algorithm>
#include <cmath>

#include "threads.h"

#define SIMD_BODY "layer_body.h"
#include "simd_each.h"

namespace dlmfast {
namespace {

void rotate(const float* from, const float* cos, const float* sin, int64_t half, float* to) {
  for (int64_t i = 0; i < half; i++) to[i] = from[i] * cos[i] - from[half + i] * sin[i];
  for (int64_t i = 0; i < half; i++) to[half + i] = from[half + i] * cos[i] + from[i] * sin[i];
}

}  // namespace

void add_norm(float* residual, const float* update, const float* weight, float eps, int64_t tokens, int64_t width,
              float* out, int threads) {
  for_each(tokens, width, threads, [=](int64_t token) {
    float* x = residual + token * width;
    if (update)
      for (int64_t i = 0; i < width; i++) x[i] += update[token * width + i];
    // Separate sums, because the compiler may not reorder a single one into vectors.
    constexpr int kSums = 16;
    float sums[kSums] = {};
    int64_t at = 0;
    for (; at + kSums <= width; at += kSums)
      for (int lane = 0; lane < kSums; lane++) sums[lane] += x[at + lane] * x[at + lane];
    double squares = 0;
    for (; at < width; at++) squares += x[at] * x[at];
    for (float sum : sums) squares += sum;
    const float scale = static_cast<float>(1 / std::sqrt(squares / width + eps));
    for (int64_t i = 0; i < width; i++) out[token * width + i] = x[i] * scale * weight[i];
  });
}

void rope(const RopeJob& job, int threads) {
  const int64_t size = 2 * job.half, heads = job.query_heads + 2 * job.kv_heads;
  for_each(job.rows * job.window, heads * size, threads, [&](int64_t token) {
    const int64_t row = token / job.window;
    const float *from = job.packed + token * heads * size, *cos = job.cos + token * job.half,
                *sin = job.sin + token * job.half;
    for (int64_t head = 0; head < job.query_heads; head++, from += size)
      rotate(from, cos, sin, job.half,
             job.queries + ((row * job.query_heads + head) * job.window + token % job.window) * size);
    for (int64_t head = 0; head < job.kv_heads; head++, from += size) {
      const int64_t at = ((row * job.kv_heads + head) * job.capacity + job.columns[token]) * size;
      rotate(from, cos, sin, job.half, job.keys + at);
      std::copy_n(from + job.kv_heads * size, size, job.values + at);
    }
  });
}

void swiglu(const float* packed, int64_t tokens, int64_t width, float* out, const std::string& target, int threads) {
  const Target& chosen = find_target(target);
  const auto row = FOR_TARGET(chosen, swiglu_row);
  for_each(tokens, width, threads, [&](int64_t token) {
    row(packed + 2 * token * width, packed + (2 * token + 1) * width, width, out + token * width);
  });
}

}  // namespace dlmfast
