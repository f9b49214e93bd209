// Matrix products with int8 or 16-bit weights, which are read where they lie, in plain row-major order.
#pragma once

#include <cstdint>
#include <string>

#include "simd.h"

namespace dlmfast {

// The sum of this many int8 products always fits in 32 bits.
constexpr int64_t kMaxInt8Depth = 1 << 17;

// out = x * weight^T + bias. With scales, x and weight are int8, `depth` is a multiple of 64, and the arithmetic is
// that of dlmfast/ops/int8.py. Without, they are in `dtype`, fp16 or bf16, and the arithmetic is fp32.
struct MatmulJob {
  int64_t tokens, outputs, depth;
  const void* x;                          // [tokens, depth]
  const void* weight;                     // [outputs, depth]
  const float *x_scales, *weight_scales;  // [tokens] and [outputs], or null
  Input bias;                             // [outputs], or null
  void* out;                              // [tokens, outputs] in `dtype`
  Dtype dtype;
};

void matmul(const MatmulJob& job, const std::string& target, int threads);

}  // namespace dlmfast
