// The attention kernel, against its definition in double.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>

#include "attention.h"
#include "support.h"

using namespace dlmfast;

namespace {

// An array of any dtype, as the kernel sees it and as numbers.
struct Values {
  Dtype dtype;
  std::vector<char> bytes;

  // Random signs and mantissas, with sizes from 1/2 to 2.
  Values(Dtype dtype, size_t size) : dtype(dtype), bytes(size * bytes_of(dtype)) {
    for (size_t i = 0; i < size; i++) {
      const uint32_t bits = (rng() & 0x80ffffff) | 0x3f000000;
      const uint16_t half = dtype == Dtype::bf16 ? bits >> 16 : (rng() & 0x87ff) | 0x3800;
      std::memcpy(&bytes[i * bytes_of(dtype)], dtype == Dtype::fp32 ? static_cast<const void*>(&bits) : &half,
                  bytes_of(dtype));
    }
  }

  std::vector<double> numbers() const {
    std::vector<double> all(bytes.size() / bytes_of(dtype));
    for (size_t i = 0; i < all.size(); i++) all[i] = number(&bytes[i * bytes_of(dtype)]);
    return all;
  }

  double number(const char* from) const {
    uint16_t half;
    std::memcpy(&half, from, 2);
    if (dtype == Dtype::fp16) {
      const int exponent = half >> 10 & 31, mantissa = (half & 1023) + (exponent ? 1024 : 0);
      return std::ldexp(half >> 15 ? -mantissa : mantissa, std::max(exponent, 1) - 25);
    }
    uint32_t bits = uint32_t{half} << 16;
    if (dtype == Dtype::fp32) std::memcpy(&bits, from, 4);
    float value;
    std::memcpy(&value, &bits, 4);
    return value;
  }
};

struct Shape {
  int queries, keys, heads, kv_heads, head_dim;
};

// A padding row, an empty span, and two spans that share the slots. The second has one query, which sees them all.
// On each target the result must be right, and the same for any number of threads.
void test_attention(Dtype dtype, Shape shape) {
  const auto [length, slots, heads, kv_heads, size] = shape;
  const int tokens = length + 2;
  const Values queries(dtype, tokens * heads * size);
  const Values keys(dtype, kv_heads * slots * size), values(dtype, kv_heads * slots * size);
  std::vector<int32_t> table(2 * slots);
  for (int i = 0; i < 2 * slots; i++) table[i] = i % slots;
  std::shuffle(table.begin(), table.begin() + slots, rng);
  std::vector<int64_t> counts(tokens, slots);
  for (int token = 0; token <= length; token++) counts[token] = token ? rng() % (slots + 1) : 0;

  const std::vector<double> q = queries.numbers(), k = keys.numbers(), v = values.numbers();
  std::vector<double> expected(q.size());
  for (int row = 0; row < tokens * heads; row++) {
    const int token = row / heads, kv_head = row % heads / (heads / kv_heads);
    double mass = 0, *sums = &expected[row * size];
    for (int key = 0; key < counts[token]; key++) {
      const int at = (kv_head * slots + table[key + (token > length) * slots]) * size;
      const double score = std::inner_product(&k[at], &k[at] + size, &q[row * size], 0.0);
      const double weight = std::exp(score / std::sqrt(size));
      mass += weight;
      for (int i = 0; i < size; i++) sums[i] += (v[at + i] - sums[i]) * weight / mass;
    }
  }

  AttentionJob job{};
  job.tokens = tokens, job.heads = heads, job.kv_heads = kv_heads, job.head_dim = size, job.dtype = dtype;
  job.spans = {{1, length, 0}, {tokens, 0, 2 * slots}, {length + 1, 1, slots}};
  job.slot_table = table.data(), job.key_counts = counts.data(), job.queries = queries.bytes.data();
  const int64_t stride = size * bytes_of(dtype);
  job.keys = {keys.bytes.data(), slots * stride, stride}, job.values = {values.bytes.data(), slots * stride, stride};
  for (const std::string& target : simd_targets()) {
    Values alone(dtype, q.size()), shared(dtype, q.size());
    job.out = alone.bytes.data(), attention(job, target, 1);
    job.out = shared.bytes.data(), attention(job, target, 3);
    const auto close = [&](double a, double b) { return std::abs(a - b) < (dtype == Dtype::fp32 ? 1e-5 : 5e-3); };
    const bool right = std::equal(expected.begin(), expected.end(), alone.numbers().begin(), close);
    CHECK(right && alone.bytes == shared.bytes);
    if (right && alone.bytes == shared.bytes) continue;
    std::printf("%s, dtype %d: %d queries, %d keys, head_dim %d\n", target.c_str(), static_cast<int>(dtype), length,
                slots, size);
  }
}

}  // namespace

int main() {
  const Shape shapes[] = {{1, 1, 1, 1, 1},    {3, 65, 4, 2, 3},    {16, 64, 1, 1, 8},  {4, 130, 8, 2, 128},
                          {63, 70, 1, 1, 24}, {33, 129, 2, 2, 17}, {90, 67, 7, 1, 16}, {288, 9, 1, 1, 5}};
  for (Dtype dtype : {Dtype::fp32, Dtype::fp16, Dtype::bf16})
    for (const Shape& shape : shapes) test_attention(dtype, shape);
  return report("attention");
}
