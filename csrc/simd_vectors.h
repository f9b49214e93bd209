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

// 128-bit vectors: SSE2 on x86-64, NEON on AArch64, and scalar code where the compiler knows neither.
namespace baseline {
#define TARGET
VECTOR_TYPES(4)
// In every target `larger` returns b when either is NaN.
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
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
// The zero-masking forms compile to the same instructions, without GCC 12's false "uninitialized" warning.
TARGET inline Floats larger(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
TARGET inline Floats from_bf16(Halves h) {
  return (Floats)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)h) << 16);
}
TARGET inline Floats from_fp16(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h); }
TARGET inline Halves to_fp16(Floats v) { return (Halves)_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT); }
#include "simd_body.h"
#undef TARGET
}  // namespace avx512
#endif

}  // namespace dlmfast
