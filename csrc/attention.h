// Attention over a slot table, with grouped heads. dlmfast/ops/attention.py is its reference.
// It computes in fp32 whatever the dtype. On one target, a query's result depends only on it and on the keys and values
// that it sees, in their order: not on the other queries, the slots or the number of threads. As with a mask, though, a
// value that is not finite can spoil those queries of its span that do not see it.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "simd.h"

namespace dlmfast {

// The consecutive queries of one sequence, and where its part of the slot table starts.
struct Span {
  int64_t first_query, queries, first_entry;
};

// [KV heads, slots, head_dim], with each head of a slot contiguous.
struct CachedHeads {
  const void* data;
  int64_t head_stride, slot_stride;  // in bytes
};

struct AttentionJob {
  int64_t tokens, heads, kv_heads, head_dim;
  Dtype dtype;              // of all the values
  std::vector<Span> spans;  // no two share a query
  const int32_t* slot_table;
  const int64_t* key_counts;  // [tokens]: how many entries of its span's table each query sees
  const void* queries;        // [tokens, heads, head_dim]
  CachedHeads keys, values;
  void* out;  // like `queries`; zero for a query that is in no span, or sees no key
};

void attention(const AttentionJob& job, const std::string& target, int threads);

}  // namespace dlmfast
