// The inner loops, compiled once per instruction set and chosen at run time.
#pragma once

#include <cstdint>
#include <vector>

#include "score.h"

namespace dlmfast {

// A row is handled in chunks that stay in the L1 cache, so memory is read once however often we loop.
constexpr int kChunk = 2048;
// The loops run over whole groups of this many values; `widen` pads a chunk with -inf.
constexpr int kGroup = 64;

// Over d = value - reference: the sums of exp(d) and of d * exp(d). A NaN value makes `moment` NaN.
struct ExpSums {
  double mass, moment;
};

struct Simd {
  const char* name;
  // Copies n values into `chunk` as fp32, and returns their maximum.
  float (*widen)(const void* values, Dtype dtype, int n, float* chunk);
  float (*maximum)(const float* chunk, int n);
  int (*first_equal)(const float* chunk, int n, float value);
  // Meanwhile prefetches values of `value_bytes` each from `next` on, to hide memory behind arithmetic.
  ExpSums (*exp_sums)(const float* chunk, int n, float reference, const void* next, int value_bytes);
  // Replaces each value by exp((value - reference) * scale), and returns their sum. -inf gives exactly 0.
  double (*to_weights)(float* chunk, int n, float reference, float scale);
  // silu(gate) * up, for any n.
  void (*swiglu)(const float* gate, const float* up, int64_t n, float* out);
};

// Fastest first.
const std::vector<Simd>& available_simd();

// Throws std::invalid_argument for a target that this processor lacks.
const Simd& find_simd(const std::string& name);

}  // namespace dlmfast
