// Each target defines its vector width and a few primitives; simd_body.h builds the rest from them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "simd.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define TARGET_AVX2 __attribute__((target("avx2,fma,f16c")))
#define TARGET_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")))
// The version of `name`, a function or constant in a SIMD_BODY, that was compiled for this Target.
#define FOR_TARGET(target, name) \
  ((target).vectors == Target::avx512 ? avx512::name : (target).vectors == Target::avx2 ? avx2::name : baseline::name)
#else
#define FOR_TARGET(target, name) (static_cast<void>(target), baseline::name)
#endif

#define VECTOR_TYPES(lanes)                                      \
  constexpr int kLanes = lanes;                                  \
  typedef float Floats __attribute__((vector_size(4 * lanes)));  \
  typedef int32_t Ints __attribute__((vector_size(4 * lanes)));  \
  typedef uint32_t Bits __attribute__((vector_size(4 * lanes))); \
  typedef uint16_t Halves __attribute__((vector_size(2 * lanes)));

namespace dlmfast {

constexpr float kLog2e = 1.44269504f;

// 128-bit vectors: SSE2 on x86-64, NEON on AArch64, and scalar code where the compiler knows neither.
namespace baseline {
#define TARGET
VECTOR_TYPES(4)
#if defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
// In every target `larger` returns b when either is NaN.
#if defined(__x86_64__)
inline Floats larger(Floats a, Floats b) { return _mm_max_ps(a, b); }
#else
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
#endif
inline Floats from_bf16(Halves h) { return (Floats)(__builtin_convertvector(h, Bits) << 16); }
inline Floats from_fp16(Halves h) {
  Bits bits = __builtin_convertvector(h, Bits), size = bits & 0x7fff;
  Bits normal = (size << 13) + (112u << 23);
  Bits subnormal = (Bits)(__builtin_convertvector((Ints)size, Floats) * 0x1p-24f);
  Bits magnitude = size < 0x400 ? subnormal : size >= 0x7c00 ? normal | 0x7f800000 : normal;
  return (Floats)(magnitude | (bits & 0x8000) << 16);
}
inline Halves to_fp16(Floats v) {
  const Bits bits = (Bits)v, size = bits & 0x7fffffff;
  const Bits normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Adding a half rounds to a multiple of 2^-24, which is the spacing of fp16's subnormal numbers.
  const Bits subnormal = (Bits)((Floats)size + 0.5f) - 0x3f000000;
  const Bits huge = size > 0x7f800000 ? Bits{} + 0x7e00 : Bits{} + 0x7c00;
  const Bits magnitude = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : huge;
  return __builtin_convertvector(magnitude | (bits >> 16 & 0x8000), Halves);
}
#include "simd_body.h"
#undef TARGET
}  // namespace baseline

#if defined(__x86_64__)
namespace avx2 {
#define TARGET TARGET_AVX2
VECTOR_TYPES(8)
constexpr int kRegisters = 16;
TARGET inline Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
TARGET inline Floats from_bf16(Halves h) { return (Floats)((Bits)_mm256_cvtepu16_epi32((__m128i)h) << 16); }
TARGET inline Floats from_fp16(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
TARGET inline Halves to_fp16(Floats v) { return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
#include "simd_body.h"
#undef TARGET
}  // namespace avx2

namespace avx512 {
#define TARGET TARGET_AVX512
VECTOR_TYPES(16)
constexpr int kRegisters = 32;
// The zero-masking forms compile to the same instructions, without GCC 12's false "uninitialized" warning.
TARGET inline Floats larger(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
TARGET inline Floats from_bf16(Halves h) {
  return (Floats)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)h) << 16);
}
TARGET inline Floats from_fp16(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h); }
TARGET inline Halves to_fp16(Floats v) { return (Halves)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT); }

// 2^f = kLeading * ((f + kLinear) * f + kConstant) for 0 <= f <= 1/32: a minimax fit, with a relative error of 7e-8.
// At 0 it rounds to exactly 1, so that equal logits weigh exactly 1.
constexpr double kLeading = 0.24265268076488022;
constexpr float kLinear = 2.8564436f, kConstant = 4.1211166f;

struct Powers {
  float values[32] = {};  // kLeading * 2^(i / 32)
  constexpr Powers() {
    double power = kLeading;
    for (float& value : values) value = static_cast<float>(power), power *= 1.0218971486541166;
  }
};
inline constexpr Powers kPowers;

// exp(d) as 2^floor(t) * 2^(i / 32) * 2^f, for t = d * log2(e). A table in two registers halves the multiplications.
#define HAS_OWN_EXPONENTIAL
TARGET inline Floats exponential(Floats d) {
  constexpr int kDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
  const Floats t = d * kLog2e, f = _mm512_maskz_reduce_ps(0xffff, t, 5 << 4 | kDown);
  const __m512i i = (__m512i)_mm512_maskz_add_round_ps(0xffff, t, _mm512_set1_ps(0x1.8p18f), kDown);  // in the low bits
  const Floats power = _mm512_permutex2var_ps(_mm512_loadu_ps(kPowers.values), i, _mm512_loadu_ps(kPowers.values + 16));
  return _mm512_maskz_scalef_ps(0xffff, power * ((f + kLinear) * f + kConstant), t);
}
#include "simd_body.h"
#undef HAS_OWN_EXPONENTIAL
#undef TARGET
}  // namespace avx512
#endif

}  // namespace dlmfast
