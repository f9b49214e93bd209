#include "attention.h"

#include <cfloat>
#include <cstring>

#include "threads.h"

namespace dlmfast {
namespace {

// The online softmax takes this many keys at a time. Tiles count from key 0, so no rounding depends on the batch.
constexpr int kTileKeys = 64;
// The products run over whole multiples of this many keys and channels.
constexpr int kUnit = 8;
// A strip's vectors of rows are multiplied together, and a task's strips share one read of each tile.
constexpr int kStripVectors = 3, kTaskRows = 288;

// A thread's piece of work: some rows of one span, for one KV head. The query heads that share a KV head are just more
// rows. They count first, so that neighbouring rows see about the same keys.
struct Task {
  const Span* span;
  int64_t first_row;
  int rows;
  int keys;  // the most that a row sees
  int64_t kv_head;
};

// Where the keys and values of one tile lie. Up to a whole kUnit, the last one is repeated.
struct Tile {
  int length;
  const char* rows[kTileKeys][2];  // a key, and its value

  void locate(const AttentionJob& job, const Task& task, int first_key) {
    length = std::min(kTileKeys, task.keys - first_key);
    const char* keys = static_cast<const char*>(job.keys.data) + task.kv_head * job.keys.head_stride;
    const char* values = static_cast<const char*>(job.values.data) + task.kv_head * job.values.head_stride;
    const int32_t* slots = job.slot_table + task.span->first_entry + first_key;
    for (int i = 0; i < round_up(length, kUnit); i++) {
      const int64_t slot = slots[std::min(i, length - 1)];
      rows[i][0] = keys + slot * job.keys.slot_stride, rows[i][1] = values + slot * job.values.slot_stride;
    }
  }
};

// Prefetches a tile in small steps, so that reading the cache overlaps with the arithmetic on the tile before.
struct Prefetcher {
  const char* const (*row)[2], * const (*end)[2];  // an even number of a Tile's rows
  int64_t row_bytes, stride, offset = 0;

  void step() {
    if (row == end) return;
    for (int i = 0; i < 2; i++)
      for (const char* from : row[i]) __builtin_prefetch(from + offset, 0, 2);
    if ((offset += stride) >= row_bytes) offset = 0, row += 2;
  }
};

// The tasks of KV head 0, with at most `limit` rows each.
std::vector<Task> split(const AttentionJob& job, int lanes, int limit) {
  const int64_t group = job.heads / job.kv_heads;
  std::vector<Task> tasks;
  for (const Span& span : job.spans) {
    const int64_t rows = span.queries * group, *counts = job.key_counts + span.first_query;
    for (int64_t first = 0, end; first < rows; first = end) {
      const int64_t parts = round_up(rows - first, limit) / limit;
      end = std::min(rows, first + round_up(round_up(rows - first, parts) / parts, kStripVectors * lanes));
      const int64_t keys = *std::max_element(counts + first / group, counts + (end - 1) / group + 1);
      tasks.push_back({&span, first, static_cast<int>(end - first), static_cast<int>(keys), 0});
    }
  }
  return tasks;
}

}  // namespace
}  // namespace dlmfast

#define SIMD_BODY "attention_body.h"
#include "simd_each.h"

namespace dlmfast {

void attention(const AttentionJob& job, const std::string& target, int threads) {
  const Target& chosen = find_target(target);
  const auto run = FOR_TARGET(chosen, attend);
  const int lanes = FOR_TARGET(chosen, kLanes), strip_rows = kStripVectors * lanes;
  int64_t queries = 0;
  for (const Span& span : job.spans) queries += span.queries;
  if (queries < job.tokens) std::memset(job.out, 0, job.tokens * job.heads * job.head_dim * bytes_of(job.dtype));
  if (!queries) return;

  // Large tasks read the keys less often, but each thread needs several, or the last would hold up the rest.
  const int64_t fair = round_up(queries * job.heads / (threads > 1 ? int64_t{4} * threads : 1), strip_rows);
  const std::vector<Task> tasks = split(job, lanes, std::clamp<int64_t>(fair, strip_rows, kTaskRows));
  const int64_t per_head = tasks.size(), count = per_head * job.kv_heads;
  int64_t pairs = 0, most_rows = 0;
  for (const Task& task : tasks) {
    pairs += round_up(task.rows, lanes) * task.keys;
    most_rows = std::max<int64_t>(most_rows, task.rows);
  }
  const auto task_at = [&](int64_t i) {
    Task task = tasks[i % per_head];
    task.kv_head = i / per_head;
    return task;
  };
  const int64_t floats = FOR_TARGET(chosen, scratch_floats)(most_rows, job.head_dim);
  for_each(count, pairs / per_head * job.head_dim / lanes, floats, threads,
           [&](int64_t i, float* scratch) { run(job, task_at(i), task_at(std::min(i + 1, count - 1)), scratch); });
}

}  // namespace dlmfast
