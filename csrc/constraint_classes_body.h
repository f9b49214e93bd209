// The loops of score_classes. constraint_classes.cpp includes this once per target.

// Adds a padded chunk whose maximum is `peak`. Returns the index of the class's new best logit, or -1.
// Meanwhile it prefetches from the address `ahead` on, unless that is 0.
TARGET inline int add_chunk(ClassSum& sum, float* chunk, int n, float peak, float scale, uintptr_t ahead, int bytes) {
  int at = -1;
  if (peak > sum.best) {
    // The former best takes the new one's slot, and so joins the others.
    at = first_equal(chunk, n, peak);
    chunk[at] = sum.best;
    sum.best = peak;
    peak = maximum(chunk, n);
  }
  if (peak > sum.peak) {
    if (sum.mass > 0) sum.mass *= std::exp((static_cast<double>(sum.peak) - peak) * scale);
    sum.peak = peak;
  }
  if (peak == -INFINITY) return at;
  // A logit of -inf weighs exp(kFloor), which vanishes beside a sum that is at least 1.
  const float reference = sum.peak;
  Floats mass[kWays] = {};
  for (int i = 0; i < n; i += kStep) {
    for (int line = 0; ahead && line < kStep * bytes; line += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + i * bytes + line), 0, 2);
    for (int w = 0; w < kWays; w++)
      mass[w] += exponential(larger((load<Floats>(chunk + i + w * kLanes) - reference) * scale, splat(kFloor)));
  }
  sum.mass += total(mass);
  return at;
}

TARGET inline ClassSum sum_in_place(const ClassJob& job, const char* row, float* chunk) {
  ClassSum sum;
  const int bytes = bytes_of(job.dtype);
  const int32_t *skipped = job.skipped, *end = job.skipped + job.skipped_count;
  for (int64_t start = 0; start < job.extent; start += kChunk) {
    const int n = static_cast<int>(std::min<int64_t>(kChunk, job.extent - start));
    float peak = widen(row + start * bytes, job.dtype, n, chunk);
    bool lost_peak = false;
    for (; skipped != end && *skipped < start + n; skipped++) {
      lost_peak |= chunk[*skipped - start] == peak;
      chunk[*skipped - start] = -INFINITY;
    }
    if (lost_peak) peak = maximum(chunk, n);
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(row) + (start + 2 * kChunk) * bytes;
    const int at = add_chunk(sum, chunk, n, peak, job.scale, ahead, bytes);
    if (at >= 0) sum.token = static_cast<int32_t>(start + at);
  }
  return sum;
}

// `Stored` is an unsigned integer as wide as a logit.
template <class Stored>
TARGET inline ClassSum sum_gathered(const ClassJob& job, const char* row, int32_t which, float* chunk) {
  ClassSum sum;
  alignas(64) Stored gathered[kChunk];
  const Stored minus_infinity = static_cast<Stored>(job.dtype == Dtype::fp32   ? 0xff800000
                                                    : job.dtype == Dtype::fp16 ? 0xfc00
                                                                               : 0xff80);
  for (int64_t start = job.first_member[which]; start < job.first_member[which + 1]; start += kChunk) {
    const int n = static_cast<int>(std::min<int64_t>(kChunk, job.first_member[which + 1] - start));
    const int32_t* ids = job.members + start;
    // Whole groups spare `widen` its slower handling of a tail.
    const int padded = (n + kGroup - 1) / kGroup * kGroup;
    std::fill_n(gathered + padded - kGroup, kGroup, minus_infinity);
#pragma GCC unroll 8
    for (int i = 0; i < n; i++) gathered[i] = load<Stored>(row + sizeof(Stored) * ids[i]);
    const int at = add_chunk(sum, chunk, n, widen(gathered, job.dtype, padded, chunk), job.scale, 0, 0);
    if (at >= 0) sum.token = ids[at];
  }
  return sum;
}

// Most classes hold one token, which needs no sum.
TARGET inline ClassSum sum_of_one(const ClassJob& job, const char* row, int32_t id) {
  float logit;
  if (job.dtype == Dtype::fp32) {
    logit = load<float>(row + sizeof(float) * id);
  } else {
    const Halves stored = Halves{} + load<uint16_t>(row + sizeof(uint16_t) * id);
    logit = (job.dtype == Dtype::fp16 ? from_fp16(stored) : from_bf16(stored))[0];
  }
  return logit > -INFINITY ? ClassSum{logit, -INFINITY, id, 0} : ClassSum{};
}

TARGET void score_row_classes(const ClassJob& job, int64_t index) {
  alignas(64) float chunk[kChunk];
  const char* row = static_cast<const char*>(job.rows[index]);
  // The dominant class goes first, since it brings the row into the cache for the others. Without one, a row that
  // will mostly be read is fetched in order, which is quicker than class by class.
  const ClassSum dominant = job.dominant >= 0 ? sum_in_place(job, row, chunk) : ClassSum{};
  if (job.dominant < 0 && job.first_member[job.classes] > job.extent / 2)
    for (int64_t at = 0; at < int64_t{job.extent} * bytes_of(job.dtype); at += 64) __builtin_prefetch(row + at, 0, 2);
  for (int32_t which = 0; which < job.classes; which++) {
    const int32_t first = job.first_member[which], size = job.first_member[which + 1] - first;
    const ClassSum sum = which == job.dominant      ? dominant
                         : size == 1                ? sum_of_one(job, row, job.members[first])
                         : job.dtype == Dtype::fp32 ? sum_gathered<uint32_t>(job, row, which, chunk)
                                                    : sum_gathered<uint16_t>(job, row, which, chunk);
    const int64_t at = index * job.classes + which;
    job.best[at] = sum.best;
    job.rest[at] =
        sum.mass > 0 ? (sum.peak - sum.best) * job.scale + std::log(static_cast<float>(sum.mass)) : -INFINITY;
    job.token[at] = sum.token;
  }
}
