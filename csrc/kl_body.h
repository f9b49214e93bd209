// The inner loop of kl.cpp, compiled once per SIMD target.

// The square root of the weight at a distance in kUnits. The weight itself may be too small for fp32, and yet count
// beside a gap of 1e38. It is exactly 0 below kFloor, so that a token that is ruled out weighs nothing.
TARGET inline Floats root_at(Floats distance) {
  const Floats half = distance * (kUnit / 2);
  return half >= kFloor ? exponential(larger(half, splat(kFloor))) : splat(0);
}

// The sums over n <= kChunk logits of each row.
TARGET KlSums chunk_sums(const void* p, const void* q, Dtype dtype, int n) {
  alignas(64) float p_chunk[kChunk], q_chunk[kChunk];
  // The maxima stay finite, so that a chunk of nothing but -inf gives no NaN.
  const float p_max = std::max(widen(p, dtype, n, p_chunk), -FLT_MAX);
  const float q_max = std::max(widen(q, dtype, n, q_chunk), -FLT_MAX);
  Floats p_mass[kWays] = {}, q_mass[kWays] = {}, log_ratio[kWays] = {}, special[kWays] = {};
  for (int i = 0; i < n; i += kStep)
    for (int w = 0; w < kWays; w++) {
      const Floats x = load<Floats>(p_chunk + i + w * kLanes) / kUnit - p_max / kUnit;
      const Floats y = load<Floats>(q_chunk + i + w * kLanes) / kUnit - q_max / kUnit;
      const Floats p_root = root_at(x), q_root = root_at(y), gap = x - y;
      p_mass[w] += p_root * p_root;
      q_mass[w] += q_root * q_root;
      // The gap is +inf where q alone rules the token out, and -inf or NaN where p does.
      const Floats finite_gap = gap < INFINITY ? larger(gap, splat(-FLT_MAX)) : splat(0);
      log_ratio[w] += p_root * (p_root * finite_gap);
      const Floats sum = x + y;  // NaN only for a NaN or +inf logit, since no distance is positive
      special[w] += sum != sum ? sum : gap == INFINITY ? gap : splat(0);
    }
  return {p_max, q_max, total(p_mass), total(q_mass), total(log_ratio) * kUnit, total(special)};
}
