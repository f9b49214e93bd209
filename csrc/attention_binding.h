// The Python binding of attention.h.
#pragma once

#include "attention.h"
#include "binding.h"

namespace dlmfast {
namespace {

CachedHeads cached_heads(const py::array& array, const AttentionJob& job, py::ssize_t slots) {
  require(has_shape(array, {job.kv_heads, slots, job.head_dim}),
          "keys and values must both be [KV heads, slots, head_dim], with the queries' head_dim");
  require(dtype_of(array) == job.dtype, "the dtypes must match");
  require(job.head_dim == 1 || !slots || array.strides(2) == array.itemsize(), "each key and value must be contiguous");
  return {array.data(), array.strides(0), array.strides(1)};
}

std::vector<Span> checked_spans(const Dense<int64_t>& spans, const std::vector<int64_t>& key_counts, int64_t entries) {
  require(spans.ndim() == 2 && spans.shape(1) == 3, "spans must be [segments, 3]");
  const int64_t tokens = key_counts.size();
  std::vector<Span> checked;
  std::vector<char> taken(tokens);
  for (const int64_t* row = spans.data(); row < spans.data() + spans.size(); row += 3) {
    const Span span{row[0], row[1], row[2]};
    require(span.first_query >= 0 && span.queries >= 0 && span.queries <= tokens - span.first_query,
            "a span lies outside the queries");
    require(span.first_entry >= 0 && span.first_entry <= entries, "a span starts outside the slot table");
    for (int64_t token = span.first_query; token < span.first_query + span.queries; token++) {
      require(!taken[token]++, "two spans share a query");
      require(key_counts[token] >= 0 && key_counts[token] <= entries - span.first_entry,
              "a key count is negative, or runs past the slot table");
    }
    checked.push_back(span);
  }
  return checked;
}

void attention_arrays(const py::array& queries, const py::array& keys, const py::array& values,
                      const Dense<int64_t>& spans, const Dense<int32_t>& slot_table, const Dense<int64_t>& key_counts,
                      py::array out, const std::string& target, int threads) {
  require(queries.ndim() == 3 && keys.ndim() == 3, "queries, keys and values must have 3 axes");
  AttentionJob job{};
  job.tokens = queries.shape(0), job.heads = queries.shape(1), job.kv_heads = keys.shape(0);
  job.head_dim = last_axis(queries), job.dtype = dtype_of(queries);
  require(job.head_dim <= kMaxLength / 4, "head_dim is too large");
  require(job.heads && job.kv_heads && job.heads % job.kv_heads == 0, "the heads must be a multiple of the KV heads");
  require(has_shape(out, {job.tokens, job.heads * job.head_dim}), "out must be [tokens, heads * head_dim]");
  require(queries.flags() & out.flags() & py::array::c_style, "queries and out must be contiguous");
  require(dtype_of(out) == job.dtype, "the dtypes must match");
  job.keys = cached_heads(keys, job, keys.shape(1)), job.values = cached_heads(values, job, keys.shape(1));
  require(has_shape(key_counts, {job.tokens}), "key_counts must be [tokens]");
  require(slot_table.ndim() == 1 && slot_table.size() <= kMaxLength, "slot_table must be [entries], at most 2^30");

  // Copies, so that what was checked is what is used.
  const std::vector<int64_t> counts(key_counts.data(), key_counts.data() + job.tokens);
  job.spans = checked_spans(spans, counts, slot_table.size());
  // A fixed buffer holds anything after the entries that are read.
  int64_t entries = 0;
  for (const Span& span : job.spans)
    for (int64_t token = span.first_query; token < span.first_query + span.queries; token++)
      entries = std::max(entries, span.first_entry + counts[token]);
  const std::vector<int32_t> slots(slot_table.data(), slot_table.data() + entries);
  int32_t lowest = 0, highest = -1;
  for (int32_t slot : slots) lowest = std::min(lowest, slot), highest = std::max(highest, slot);
  require(lowest >= 0 && highest < keys.shape(1), "a slot lies outside the cache");
  job.slot_table = slots.data(), job.key_counts = counts.data();
  job.queries = queries.data(), job.out = out.mutable_data();
  py::gil_scoped_release unlocked;
  attention(job, target, threads);
}

}  // namespace

inline void bind_attention(py::module_& module) {
  module.def("attention", &attention_arrays, "queries"_a, "keys"_a, "values"_a, "spans"_a, "slot_table"_a,
             "key_counts"_a, "out"_a.noconvert(), "target"_a, "threads"_a);
}

}  // namespace dlmfast
