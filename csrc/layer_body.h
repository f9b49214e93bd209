// The loops of layer.cpp, compiled once per target.

TARGET void swiglu_row(const float* gate, const float* up, int64_t n, float* out) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) {
    // The sigmoid from exp(-|g|), which cannot overflow.
    const Floats g = load<Floats>(gate + i), e = exponential(larger(splat(kFloor), -larger(g, -g)));
    store(out + i, g * (g < Floats{} ? e : splat(1)) / (e + 1.0f) * load<Floats>(up + i));
  }
  for (; i < n; i++) out[i] = gate[i] / (1 + std::exp(-gate[i])) * up[i];
}
