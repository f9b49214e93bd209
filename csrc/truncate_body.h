// The loops of truncate.cpp, compiled once per target. Both filters keep every logit above some value, which is found
// by bisection. Each round moves a bound to a logit that really occurs, so few rounds are needed.

// The logits above a pivot: their weight, their number and the least of them. Then the greatest of the others.
struct Split {
  double mass = 0;
  int64_t count = 0;
  float least = INFINITY, greatest = -INFINITY;
};

TARGET Split split_at(const float* logits, const float* weights, int64_t padded, float pivot) {
  Split split;
  Floats negated_least = splat(-INFINITY), greatest = splat(-INFINITY);
  Ints counts = {};
  for (int64_t start = 0; start < padded; start += kChunk) {
    Floats mass[kWays] = {};
    for (int64_t i = start; i < std::min<int64_t>(start + kChunk, padded); i += kStep)
      for (int w = 0; w < kWays; w++) {
        const Floats v = load<Floats>(logits + i + w * kLanes);
        mass[w] += v > pivot ? load<Floats>(weights + i + w * kLanes) : Floats{};
        counts += v > pivot ? Ints{} + 1 : Ints{};
        negated_least = larger(v > pivot ? -v : splat(-INFINITY), negated_least);
        greatest = larger(v > pivot ? splat(-INFINITY) : v, greatest);
      }
    split.mass += total(mass);
  }
  for (int lane = 0; lane < kLanes; lane++) split.count += counts[lane];
  split.least = -highest(negated_least), split.greatest = highest(greatest);
  return split;
}

TARGET inline Floats tempered(Floats logits, float best, float scale) {
  const Floats d = (logits - best) * scale;
  return d > splat(kFloor) ? exponential(d) : Floats{};
}

TARGET void truncate_row(const Filter& filter, float* row, int64_t vocab, float* scratch) {
  const int64_t padded = round_up(vocab, kGroup);
  float *logits = scratch, *weights = scratch + padded, best = -INFINITY;
  for (int64_t start = 0; start < vocab; start += kChunk)
    best = std::max(best, widen(row + start, Dtype::fp32, std::min<int64_t>(kChunk, vocab - start), logits + start));
  if (!std::isfinite(best)) return;
  for (int64_t i = 0; i < padded; i += kLanes)
    store(weights + i, tempered(load<Floats>(logits + i), best, filter.scale));

  // A logit stays if those above it weigh no more than the budget, and number under top_k. `high` is known to stay,
  // and all under `low` to go.
  const Split all = split_at(logits, weights, padded, -INFINITY);
  const double budget = all.mass * filter.top_p;
  float low = all.least, high = best;
  Split above;
  while (low < high) {
    const float middle = 0.5f * low + 0.5f * high;
    const Split split = split_at(logits, weights, padded, middle >= low && middle < high ? middle : low);
    if (split.mass <= budget && split.count < filter.top_k) {
      high = split.greatest, above = split;
    } else {
      low = split.least;
    }
  }

  // Of the logits equal to `high`, the lowest ids fill the places that top-p has left. Top-k keeps them all.
  const double room = (budget - above.mass) / tempered(splat(high), best, filter.scale)[0];
  int64_t places = room < filter.top_k - above.count ? static_cast<int64_t>(room) + 1 : vocab;
  for (int64_t i = 0; i < vocab; i++) row[i] = logits[i] < high ? -INFINITY : logits[i];
  if (places == vocab) return;
  for (int64_t i = 0; i < vocab; i++)
    if (logits[i] == high && places-- <= 0) row[i] = -INFINITY;
}
