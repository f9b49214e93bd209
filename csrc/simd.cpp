// Each target defines its vector width and three primitives; simd_body.h builds the loops from them.
#include "simd.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#endif

#define VECTOR_TYPES(lanes)                                      \
  constexpr int kLanes = lanes;                                  \
  typedef float Floats __attribute__((vector_size(4 * lanes)));  \
  typedef int32_t Ints __attribute__((vector_size(4 * lanes)));  \
  typedef uint32_t Bits __attribute__((vector_size(4 * lanes))); \
  typedef uint16_t Halves __attribute__((vector_size(2 * lanes)));

namespace dlmfast {
namespace {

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
#include "simd_body.h"
#undef TARGET
}  // namespace baseline

#if defined(__x86_64__)
namespace avx2 {
#define TARGET __attribute__((target("avx2,fma,f16c")))
VECTOR_TYPES(8)
TARGET inline Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
TARGET inline Floats from_bf16(Halves h) { return (Floats)((Bits)_mm256_cvtepu16_epi32((__m128i)h) << 16); }
TARGET inline Floats from_fp16(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
#include "simd_body.h"
#undef TARGET
}  // namespace avx2

namespace avx512 {
#define TARGET __attribute__((target("avx512f")))
VECTOR_TYPES(16)
// The zero-masking forms compile to the same instructions, without GCC 12's false "uninitialized" warning.
TARGET inline Floats larger(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
TARGET inline Floats from_bf16(Halves h) {
  return (Floats)((Bits)_mm512_maskz_cvtepu16_epi32(0xffff, (__m256i)h) << 16);
}
TARGET inline Floats from_fp16(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h); }
#include "simd_body.h"
#undef TARGET
}  // namespace avx512

// Clang's __builtin_cpu_supports does not know this one.
bool has_f16c() {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}
#endif

std::vector<Simd> detect() {
  std::vector<Simd> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f")) found.push_back(avx512::loops("avx512"));
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c())
    found.push_back(avx2::loops("avx2"));
#endif
#if defined(__ARM_NEON)
  found.push_back(baseline::loops("neon"));
#else
  found.push_back(baseline::loops("baseline"));
#endif
  return found;
}

}  // namespace

const std::vector<Simd>& available_simd() {
  static const std::vector<Simd> found = detect();
  return found;
}

const Simd& find_simd(const std::string& name) {
  for (const Simd& simd : available_simd())
    if (name == simd.name) return simd;
  throw std::invalid_argument("this processor has no SIMD target '" + name + "'");
}

}  // namespace dlmfast
