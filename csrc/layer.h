// The three fusable operations of a transformer layer, in fp32. dlmfast/models/layer_ops.py is their reference.
#pragma once

#include <cstdint>
#include <string>

namespace dlmfast {

// residual += update, unless that is null; out = RMSNorm(residual) * weight. All but `weight` are [tokens, width].
void add_norm(float* residual, const float* update, const float* weight, float eps, int64_t tokens, int64_t width,
              float* out, int threads);

struct RopeJob {
  int64_t rows, window, query_heads, kv_heads, half, capacity;
  const float* packed;     // [rows, window, query heads + 2 * KV heads, 2 * half]
  const float *cos, *sin;  // [rows, window, half]
  const int64_t* columns;  // [rows, window], each below `capacity`; unused without KV heads
  float* queries;          // [rows, query heads, window, 2 * half]
  float *keys, *values;    // [rows, KV heads, capacity, 2 * half]
};

void rope(const RopeJob& job, int threads);

// out [tokens, width] = silu(gate) * up, for packed [tokens, 2, width].
void swiglu(const float* packed, int64_t tokens, int64_t width, float* out, const std::string& target, int threads);

}  // namespace dlmfast
