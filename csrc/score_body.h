// The loops of score.cpp, compiled once per target.

TARGET int first_equal(const float* chunk, int n, float value) {
  // Backwards, so that each lane ends with its lowest match.
  Ints found = Ints{} + kChunk;
  for (int i = (n - 1) / kLanes * kLanes; i >= 0; i -= kLanes)
    found = load<Floats>(chunk + i) == splat(value) ? Ints{} + i : found;
  int first = n - 1;
  for (int lane = 0; lane < kLanes; lane++) first = std::min(first, found[lane] + lane);
  return first;
}

TARGET ExpSums exp_sums(const float* chunk, int n, float reference, const void* next, int value_bytes) {
  Floats mass[kWays] = {}, moment[kWays] = {};
  for (int i = 0; i < n; i += kStep) {
    // Stream s fetches part s of the chunk that is s further on. Streams in different pages keep more reads in flight
    // than one does. The address is an integer: it may lie past the row, which a prefetch tolerates and a pointer does
    // not.
    constexpr int kStreams = kStep / 16;
    for (int s = 0; s < kStreams; s++) {
      const int ahead = s * kChunk + (s * kChunk + i) / kStreams;
      __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(next) + ahead * value_bytes), 0, 2);
    }
    for (int w = 0; w < kWays; w++) {
      Floats d = larger(splat(kFloor), load<Floats>(chunk + i + w * kLanes) - reference);
      Floats e = exponential(d);
      mass[w] += e;
      moment[w] += d * e;
    }
  }
  return {total(mass), total(moment)};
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
