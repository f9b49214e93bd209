// The Kullback-Leibler divergence between the softmaxes of two rows of logits, from one read of each.
#pragma once

#include <cstdint>
#include <string>

#include "simd.h"

namespace dlmfast {

// out[r] = KL(softmax(p[r]) || softmax(q[r])) in nats, for dense [rows, vocab] logits. It is +inf where q rules out a
// token that p allows, and NaN where a row holds NaN or +inf, or only -inf.
void kl(const void* p, const void* q, Dtype dtype, int64_t rows, int64_t vocab, float* out, const std::string& target,
        int threads);

}  // namespace dlmfast
