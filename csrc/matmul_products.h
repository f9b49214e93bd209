// How each target multiplies int8 values exactly. A word is the 32 bits of one lane, and holds kValues of them.
// `words` reads a vector of words, and `add` adds to each lane of `sums` the dot product of that lane's two words.
// DotProduct is for a Target with `dot_product`, and Widening for one without. The first is written in assembly, so
// that the loops around it need not be compiled for further targets.
#pragma once

#include "simd_vectors.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace dlmfast {

// VNNI takes one operand unsigned. So each weight is raised by 128, and each sum starts at -128 times its token's sum.
constexpr uint32_t kVnniOffset = 0x80808080;

namespace baseline {
#if defined(__aarch64__)
struct Widening {
  static constexpr int kValues = 4;
  static constexpr uint32_t kOffset = 0;
  static Bits words(const char* from) { return load<Bits>(from); }
  // Activations lie within +-127, so two products fit in 16 bits.
  static Bits add(Bits sums, Bits weights, Bits x) {
    const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)weights), vget_low_s8((int8x16_t)x));
    return (Bits)vpadalq_s16((int32x4_t)sums, vpaddq_s16(low, vmull_high_s8((int8x16_t)weights, (int8x16_t)x)));
  }
};

#if defined(__ARM_FEATURE_DOTPROD)
struct DotProduct : Widening {
  static Bits add(Bits sums, Bits weights, Bits x) {
    return (Bits)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)x);
  }
};
#elif !defined(__clang__)
struct DotProduct : Widening {
  static Bits add(Bits sums, Bits weights, Bits x) {
    asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(weights), "w"(x));
    return sums;
  }
};
#else
using DotProduct = Widening;
#endif
#else
struct Widening {
  static constexpr int kValues = 2;
  static constexpr uint32_t kOffset = 0;
  static Bits words(const char* from) {
    typedef int8_t Bytes __attribute__((vector_size(8)));
    typedef int16_t Shorts __attribute__((vector_size(16)));
    return (Bits) __builtin_convertvector(load<Bytes>(from), Shorts);
  }
  static Bits add(Bits sums, Bits weights, Bits x) {
#if defined(__x86_64__)
    return sums + (Bits)_mm_madd_epi16((__m128i)weights, (__m128i)x);
#else
    const Ints low = ((Ints)(weights << 16) >> 16) * ((Ints)(x << 16) >> 16);
    return sums + (Bits)(low + ((Ints)weights >> 16) * ((Ints)x >> 16));
#endif
  }
};

using DotProduct = Widening;
#endif
}  // namespace baseline

#if defined(__x86_64__)
// Without VNNI the values are widened to 16 bits, because the instruction that multiplies bytes saturates.
namespace avx2 {
struct Widening {
  static constexpr int kValues = 2;
  static constexpr uint32_t kOffset = 0;
  TARGET_AVX2 static Bits words(const char* from) { return (Bits)_mm256_cvtepi8_epi16(load<__m128i>(from)); }
  TARGET_AVX2 static Bits add(Bits sums, Bits weights, Bits x) {
    sums += (Bits)_mm256_madd_epi16((__m256i)weights, (__m256i)x);
    asm("" : "+x"(sums));  // or the compiler reorders the additions, and runs out of registers
    return sums;
  }
};

#if __has_include(<avxvnniintrin.h>)
struct DotProduct {
  static constexpr int kValues = 4;
  static constexpr uint32_t kOffset = kVnniOffset;
  TARGET_AVX2 static Bits words(const char* from) { return load<Bits>(from); }
  TARGET_AVX2 static Bits add(Bits sums, Bits weights, Bits x) {
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(x));
    return sums;
  }
};
#else
using DotProduct = Widening;
#endif
}  // namespace avx2

namespace avx512 {
struct Widening {
  static constexpr int kValues = 2;
  static constexpr uint32_t kOffset = 0;
  TARGET_AVX512 static Bits words(const char* from) { return (Bits)_mm512_cvtepi8_epi16(load<__m256i>(from)); }
  TARGET_AVX512 static Bits add(Bits sums, Bits weights, Bits x) {
    sums += (Bits)_mm512_madd_epi16((__m512i)weights, (__m512i)x);
    asm("" : "+v"(sums));
    return sums;
  }
};

struct DotProduct {
  static constexpr int kValues = 4;
  static constexpr uint32_t kOffset = kVnniOffset;
  TARGET_AVX512 static Bits words(const char* from) { return load<Bits>(from); }
  TARGET_AVX512 static Bits add(Bits sums, Bits weights, Bits x) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
};
}  // namespace avx512
#endif

}  // namespace dlmfast
