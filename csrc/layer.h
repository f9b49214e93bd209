// The operations between a transformer layer's products. dlmfast/ops/interface.py is their reference.
// They compute in fp32, and round to the dtype wherever the reference does.
#pragma once

#include <cstdint>
#include <string>

#include "simd.h"

namespace dlmfast {

// int8 rows are rotated in groups of this many channels, and padded to whole groups.
constexpr int kRotation = 64;

// Where a result [tokens, width] goes. With `scales` [tokens] it is rounded to `dtype` and then quantised, as in
// dlmfast/ops/int8.py, and `data` is int8 [tokens, width rounded up to kRotation].
struct Rows {
  int64_t tokens, width;
  void* data;
  Dtype dtype;
  float* scales;
};

// out = x. It is of use with `out.scales`.
void quantize(Input x, const Rows& out, const std::string& target, int threads);

// residual += update, unless that is null; out = RMSNorm(residual) * weight. `residual` is in out's dtype.
void add_norm(void* residual, Input update, Input weight, float eps, const Rows& out, const std::string& target,
              int threads);

// out = silu(gate) * up, for packed [tokens, 2, width].
void swiglu(Input packed, const Rows& out, const std::string& target, int threads);

struct RopeJob {
  int64_t tokens, query_heads, kv_heads, head_dim;
  int64_t half;    // only the first 2 * half channels of a head turn
  Input packed;    // [tokens, query heads + 2 * KV heads, head_dim]; the outputs have its dtype
  Input cos, sin;  // [tokens, half]; their dtype is the rotation's
  Input norms;     // [2, head_dim]: the weights of an RMSNorm of each query head and each key head; or null
  float eps;
  const int64_t* slot_mapping;  // [tokens]; unused without KV heads
  void* queries;                // [tokens, query heads, head_dim]
  void* cache;                  // [2, KV heads, slots, head_dim]
  int64_t cache_strides[3];     // in bytes
};

void rope(const RopeJob& job, const std::string& target, int threads);

}  // namespace dlmfast
