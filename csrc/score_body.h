// The loops of score.cpp, compiled once per target.

template <Dtype dtype, bool kPrefetch>
TARGET ExpSums exp_sums_as(const char* values, int n, float reference, uintptr_t next) {
  Floats mass = {}, moment = {};
  Ints excess = {};  // Positive floats have the order of their bits, and an integer maximum is the quicker.
  // Stream s fetches part s of the chunk that is s further on. Streams in different pages keep more reads in flight
  // than one does. `next` is an integer: it may lie past the row, which a prefetch tolerates and a pointer does not.
  constexpr int kBytes = bytes_of(dtype), kStreams = std::max(1, kStep * kBytes / 64);
  for (const char* end = values + n * kBytes; values < end; values += kStep * kBytes) {
    for (int s = 0; kPrefetch && s < kStreams; s++)
      __builtin_prefetch(reinterpret_cast<const void*>(next + s * (kChunk + kChunk / kStreams) * kBytes), 0, 2);
    next += kStep * kBytes / kStreams;
    // A step is summed apart, which keeps the long sums accurate with few registers. Adding to -0 costs nothing.
    Floats step_mass = -Floats{}, step_moment = -Floats{};
    for (int w = 0; w < kWays; w++) {
      const Floats d = larger(splat(kFloor), read<dtype>(values, w * kLanes) - reference), e = exponential(d);
      excess = (Ints)d > excess ? (Ints)d : excess;
      step_mass += e;
      step_moment += d * e;
    }
    mass += step_mass, moment += step_moment;
  }
  return {total(mass), total(moment), highest((Floats)excess)};
}

template <bool kPrefetch>
constexpr auto exp_sums_of(Dtype dtype) {
  return dtype == Dtype::fp32   ? exp_sums_as<Dtype::fp32, kPrefetch>
         : dtype == Dtype::fp16 ? exp_sums_as<Dtype::fp16, kPrefetch>
                                : exp_sums_as<Dtype::bf16, kPrefetch>;
}

TARGET ExpSums exp_sums(const void* values, Dtype dtype, int n, float reference, const void* next) {
  const auto run = prefetching_rows_pays() ? exp_sums_of<true>(dtype) : exp_sums_of<false>(dtype);
  return run(static_cast<const char*>(values), n, reference, reinterpret_cast<uintptr_t>(next));
}

TARGET double to_weights(float* chunk, int n, float reference, float scale) {
  Floats mass[kWays] = {};
  for (int i = 0; i < n; i += kStep)
    for (int w = 0; w < kWays; w++) {
      Floats d = (load<Floats>(chunk + i + w * kLanes) - reference) * scale;
      Floats e = d > splat(kFloor) ? exponential(d) : Floats{};
      store(chunk + i + w * kLanes, e);
      mass[w] += e;
    }
  return total(mass);
}

constexpr Loops kLoops = {widen, maximum, first_equal, exp_sums, to_weights};
