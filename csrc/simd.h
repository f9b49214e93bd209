// The instruction sets that the inner loops are compiled for. One is chosen at run time, by name.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace dlmfast {

enum class Dtype { fp32, fp16, bf16 };

constexpr int bytes_of(Dtype dtype) { return dtype == Dtype::fp32 ? 4 : 2; }

// A row is handled in chunks that stay in the L1 cache, so memory is read once however often we loop.
constexpr int kChunk = 2048;
// The loops run over whole groups of this many values; `widen` pads a chunk with -inf.
constexpr int kGroup = 64;

struct Target {
  const char* name;
  enum Vectors { baseline, avx2, avx512 } vectors;
};

// The names of the targets that this processor has, fastest first.
std::vector<std::string> simd_targets();

// Throws std::invalid_argument for a name that simd_targets() does not list.
const Target& find_target(const std::string& name);

}  // namespace dlmfast
