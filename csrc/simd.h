// The instruction sets that the inner loops are compiled for. One is chosen at run time, by name.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace dlmfast {

enum class Dtype { fp32, fp16, bf16 };

constexpr int bytes_of(Dtype dtype) { return dtype == Dtype::fp32 ? 4 : 2; }

// An array of floats that a kernel reads.
struct Input {
  const void* data;
  Dtype dtype;
};

constexpr int64_t round_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

// A row is handled in chunks that stay in the L1 cache, so memory is read once however often we loop.
constexpr int kChunk = 2048;
// The loops run over whole groups of this many values; `widen` pads a chunk with -inf.
constexpr int kGroup = 64;

struct Target {
  const char* name;
  enum Vectors { baseline, avx2, avx512 } vectors;
  bool dot_product = false;  // has an instruction that adds four int8 products to a lane: VNNI, or Arm's SDOT
};

// The names of the targets that this processor has, fastest first.
std::vector<std::string> simd_targets();

// Throws std::invalid_argument for a name that simd_targets() does not list.
const Target& find_target(const std::string& name);

}  // namespace dlmfast
