// What the test programs share. They run without Python, for ASan and UBSan, and give every buffer its exact size, so
// that a stray access is caught.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>
#include <vector>

#include "simd.h"

namespace dlmfast {

inline int passed = 0, failed = 0;
inline std::mt19937 rng(0);

#define CHECK(condition) ((condition) ? passed++ : (std::printf("line %d: %s\n", __LINE__, #condition), failed++))

// Prints the counts, and returns the program's exit status.
inline int report(const char* name) {
  std::printf("%s: %d passed, %d failed\n", name, passed, failed);
  return failed > 0;
}

inline double uniform() { return rng() / 4294967296.0; }

// Eighths below 16 are exact in all three types.
inline std::vector<char> encode(const std::vector<float>& values, Dtype dtype) {
  const size_t size = dtype == Dtype::fp32 ? 4 : 2;
  std::vector<char> bytes(values.size() * size);
  for (size_t i = 0; i < values.size(); i++) {
    uint32_t bits;
    std::memcpy(&bits, &values[i], 4);
    const uint32_t magnitude = !std::isfinite(values[i]) ? 0x7c00 | (bits >> 13 & 0x3ff)
                               : values[i] == 0          ? 0
                                                         : ((bits & 0x7fffffff) >> 13) - (112 << 10);
    const uint16_t half = dtype == Dtype::bf16 ? bits >> 16 : (bits >> 16 & 0x8000) | magnitude;
    std::memcpy(&bytes[i * size], size == 4 ? static_cast<const void*>(&bits) : &half, size);
  }
  return bytes;
}

}  // namespace dlmfast
