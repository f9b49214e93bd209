// The loops of score_classes and draw_in_classes. constraint_classes.cpp includes this once per target.

// The sum of exp(scale * (logit - reference)) over a padded chunk. A logit of -inf weighs exp(kFloor).
// Meanwhile it prefetches from the address `ahead` on, unless that is 0.
TARGET inline double weigh(const float* chunk, int n, float reference, float scale, uintptr_t ahead, int bytes) {
  Floats mass[kWays] = {};
  for (int i = 0; i < n; i += kStep) {
    for (int line = 0; ahead && line < kStep * bytes; line += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + i * bytes + line), 0, 2);
    for (int w = 0; w < kWays; w++)
      mass[w] += exponential(larger((load<Floats>(chunk + i + w * kLanes) - reference) * scale, splat(kFloor)));
  }
  return total(mass);
}

// Adds a padded chunk whose maximum is `peak`. Returns the index of the class's new best logit, or -1.
TARGET inline int add_chunk(const ClassJob& job, ClassSum& sum, float* chunk, int n, float peak, uintptr_t ahead) {
  int at = -1;
  if (peak > sum.best) {
    // The former best takes the new one's slot, and so joins the others.
    at = first_equal(chunk, n, peak);
    chunk[at] = sum.best;
    sum.best = peak;
    peak = maximum(chunk, n);
  }
  if (peak > sum.peak) {
    if (sum.mass > 0) sum.mass *= std::exp((static_cast<double>(sum.peak) - peak) * job.scale);
    if (sum.plain_mass > 0) sum.plain_mass *= std::exp(static_cast<double>(sum.peak) - peak);
    sum.peak = peak;
  }
  if (peak == -INFINITY) return at;
  // The sums are at least 1, so what -inf weighs vanishes beside them.
  sum.mass += weigh(chunk, n, sum.peak, job.scale, ahead, bytes_of(job.dtype));
  if (job.plain_rest) sum.plain_mass += weigh(chunk, n, sum.peak, 1, 0, 0);
  return at;
}

// Widens the n logits from `start` on, with -inf for those outside the dominant class, and returns their maximum.
// `skipped` moves past them.
TARGET inline float read_in_place(const ClassJob& job, const char* row, int64_t start, int n, const int32_t*& skipped,
                                  float* chunk) {
  const float peak = widen(row + start * bytes_of(job.dtype), job.dtype, n, chunk);
  const int32_t *first = skipped, *stop = std::lower_bound(first, job.skipped + job.skipped_count, start + n);
#pragma GCC unroll 8
  for (const int32_t* id = first; id != stop; id++) chunk[*id - start] = -INFINITY;
  skipped = stop;
  return stop == first ? peak : maximum(chunk, n);
}

// `Stored` is an unsigned integer as wide as a logit.
template <class Stored>
TARGET inline float gather_as(const ClassJob& job, const char* row, const int32_t* ids, int n, float* chunk) {
  alignas(64) Stored gathered[kChunk];
  const Stored minus_infinity = static_cast<Stored>(job.dtype == Dtype::fp32   ? 0xff800000
                                                    : job.dtype == Dtype::fp16 ? 0xfc00
                                                                               : 0xff80);
  // Whole groups spare `widen` its slower handling of a tail.
  const int padded = (n + kGroup - 1) / kGroup * kGroup;
  std::fill_n(gathered + padded - kGroup, kGroup, minus_infinity);
#pragma GCC unroll 8
  for (int i = 0; i < n; i++) gathered[i] = load<Stored>(row + sizeof(Stored) * ids[i]);
  return widen(gathered, job.dtype, padded, chunk);
}

// Widens the logits of n tokens, and returns their maximum.
TARGET inline float gather(const ClassJob& job, const char* row, const int32_t* ids, int n, float* chunk) {
  return job.dtype == Dtype::fp32 ? gather_as<uint32_t>(job, row, ids, n, chunk)
                                  : gather_as<uint16_t>(job, row, ids, n, chunk);
}

TARGET inline uintptr_t two_chunks_on(const ClassJob& job, const char* row, int64_t start) {
  return reinterpret_cast<uintptr_t>(row) + (start + 2 * kChunk) * bytes_of(job.dtype);
}

TARGET inline ClassSum sum_in_place(const ClassJob& job, const char* row, float* chunk) {
  ClassSum sum;
  const int32_t* skipped = job.skipped;
  for (int64_t start = 0; start < job.extent; start += kChunk) {
    const int n = static_cast<int>(std::min<int64_t>(kChunk, job.extent - start));
    const float peak = read_in_place(job, row, start, n, skipped, chunk);
    const int at = add_chunk(job, sum, chunk, n, peak, two_chunks_on(job, row, start));
    if (at >= 0) sum.token = static_cast<int32_t>(start + at);
  }
  return sum;
}

TARGET inline ClassSum sum_gathered(const ClassJob& job, const char* row, int32_t which, float* chunk) {
  ClassSum sum;
  for (int64_t start = job.first_member[which]; start < job.first_member[which + 1]; start += kChunk) {
    const int n = static_cast<int>(std::min<int64_t>(kChunk, job.first_member[which + 1] - start));
    const int at = add_chunk(job, sum, chunk, n, gather(job, row, job.members + start, n, chunk), 0);
    if (at >= 0) sum.token = job.members[start + at];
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
  return logit > -INFINITY ? ClassSum{logit, -INFINITY, id} : ClassSum{};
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
    const ClassSum sum = which == job.dominant ? dominant
                         : size == 1           ? sum_of_one(job, row, job.members[first])
                                               : sum_gathered(job, row, which, chunk);
    const int64_t at = index * job.classes + which;
    job.best[at] = sum.best;
    job.rest[at] = sum.rest(sum.mass, job.scale);
    if (job.plain_rest) job.plain_rest[at] = sum.rest(sum.plain_mass, 1);
    job.token[at] = sum.token;
  }
}

TARGET int32_t draw_in_row(const ClassJob& job, const ClassDraw& draw, int64_t index) {
  alignas(64) float chunk[kChunk];
  const char* row = static_cast<const char*>(job.rows[index]);
  const bool in_place = draw.which == job.dominant;
  const int32_t *ids = job.members + job.first_member[draw.which], *skipped = job.skipped;
  const int64_t size = in_place ? job.extent : job.first_member[draw.which + 1] - job.first_member[draw.which];
  double left = draw.point;
  for (int64_t start = 0; start < size; start += kChunk) {
    const int n = static_cast<int>(std::min<int64_t>(kChunk, size - start));
    if (in_place)
      read_in_place(job, row, start, n, skipped, chunk);
    else
      gather(job, row, ids + start, n, chunk);
    const uintptr_t ahead = in_place ? two_chunks_on(job, row, start) : 0;
    const double mass = weigh(chunk, n, draw.best, job.scale, ahead, bytes_of(job.dtype));
    if (mass <= left) {
      left -= mass;
      continue;
    }
    for (int first = 0; first < n; first += kGroup) {
      const int last = std::min(first + kGroup, n);
      const double part = weigh(chunk + first, last - first, draw.best, job.scale, 0, 0);
      if (part <= left) {
        left -= part;
        continue;
      }
      for (int i = first; i < last; i++)
        if (chunk[i] > -INFINITY && (left -= std::exp((chunk[i] - draw.best) * job.scale)) < 0)
          return in_place ? static_cast<int32_t>(start + i) : ids[start + i];
    }
  }
  return -1;
}
