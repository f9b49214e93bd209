// What every loop needs, written once over a vector type. simd_vectors.h includes this once per target.

// Independent accumulators, so that consecutive iterations do not wait for each other.
constexpr int kWays = 4;
constexpr int kStep = kWays * kLanes;
static_assert(kGroup % kStep == 0 && kChunk % kGroup == 0, "loops must end on a group");

// exp(-80) is still a normal float, and 2^31 such terms vanish beside a sum that is at least 1.
constexpr float kFloor = -80;

TARGET inline Floats splat(float value) { return value - Floats{}; }

template <class Vector>
TARGET inline Vector load(const void* from) {
  Vector v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

TARGET inline void store(float* to, Floats v) { std::memcpy(to, &v, sizeof v); }

// Lane i of the result is lane `lane_of(i)` of a and b laid end to end.
template <int (*lane_of)(int), class Vector, int... lane>
TARGET inline Vector shuffle(Vector a, Vector b, std::integer_sequence<int, lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, lane_of(lane)...);
#else
  return __builtin_shuffle(a, b, Ints{lane_of(lane)...});
#endif
}

template <int (*lane_of)(int), class Vector>
TARGET inline Vector shuffle(Vector a, Vector b) {
  return shuffle<lane_of>(a, b, std::make_integer_sequence<int, kLanes>{});
}

constexpr int zip_low(int lane) { return lane / 2 + lane % 2 * kLanes; }
constexpr int zip_high(int lane) { return zip_low(lane) + kLanes / 2; }

TARGET inline void transpose(Bits (&square)[kLanes]) {
#pragma GCC unroll 4
  for (int round = 1; round < kLanes; round *= 2) {
    Bits zipped[kLanes];
    for (int i = 0; i < kLanes / 2; i++) {
      zipped[2 * i] = shuffle<zip_low>(square[i], square[i + kLanes / 2]);
      zipped[2 * i + 1] = shuffle<zip_high>(square[i], square[i + kLanes / 2]);
    }
    for (int i = 0; i < kLanes; i++) square[i] = zipped[i];
  }
}

// Keeps the compiler from fusing a product with the addition after it, which would round once where torch rounds twice.
TARGET inline Floats unfused(Floats product) {
  asm("" : "+m"(product));
  return product;
}

template <int distance>
constexpr int partner(int lane) {
  return lane ^ distance;
}

// Reductions over the lanes, by pairs, so that few steps wait for each other.
template <int distance = kLanes / 2>
TARGET inline float total(Floats v) {
  if constexpr (distance > 0) return total<distance / 2>(v + shuffle<partner<distance>>(v, v));
  return v[0];
}

template <int distance = kLanes / 2>
TARGET inline float highest(Floats v) {
  if constexpr (distance > 0) return highest<distance / 2>(larger(v, shuffle<partner<distance>>(v, v)));
  return v[0];
}

// Only a chunk is summed in fp32. Callers add the chunks in double.
TARGET inline double total(const Floats (&ways)[kWays]) { return total((ways[0] + ways[1]) + (ways[2] + ways[3])); }

TARGET inline float highest(const Floats (&ways)[kWays]) {
  return highest(larger(larger(ways[0], ways[1]), larger(ways[2], ways[3])));
}

#ifndef HAS_OWN_EXPONENTIAL
// exp(d) for |d| <= -kFloor, as 2^n * 2^f with n whole and |f| <= 1/2. The polynomial is a minimax fit
// of 2^f (relative error 1e-7) with a constant term of exactly 1, so that equal logits weigh exactly 1.
TARGET inline Floats exponential(Floats d) {
  constexpr float kRound = 0x1.8p23f;
  Floats rounded = d * kLog2e + kRound;  // leaves n in the low mantissa bits
  Floats f = d * kLog2e - (rounded - kRound);
  Floats p = 1.32647273e-3f * f + 9.67151299e-3f;
  p = p * f + 5.55073358e-2f;
  p = p * f + 2.40222424e-1f;
  p = p * f + 6.93147004e-1f;
  p = p * f + 1.0f;
  return (Floats)((Bits)p + ((Bits)rounded << 23));
}
#endif

template <Dtype dtype>
TARGET inline Floats read(const char* values, int index) {
  if constexpr (dtype == Dtype::fp32) return load<Floats>(values + 4 * index);
  if constexpr (dtype == Dtype::fp16) return from_fp16(load<Halves>(values + 2 * index));
  return from_bf16(load<Halves>(values + 2 * index));
}

// The nearest bf16 values, ties to even, as fp32.
TARGET inline Floats round_to_bf16(Floats v) {
  const Bits bits = (Bits)v;
  return (Floats)((v == v ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & 0xffff0000);
}

TARGET inline Floats round_to(Dtype dtype, Floats v) {
  return dtype == Dtype::fp32 ? v : dtype == Dtype::fp16 ? from_fp16(to_fp16(v)) : round_to_bf16(v);
}

// Values `index` to `end` of an array, or the first kLanes of them. Lanes past `end` are 0, and touch no memory.
TARGET inline Floats read(Input values, int64_t index, int64_t end) {
  if (index >= end) return Floats{};
  const Dtype dtype = values.dtype;
  const char* from = static_cast<const char*>(values.data) + index * bytes_of(dtype);
  char tail[sizeof(Floats)];
  if (end - index < kLanes) {
    std::memset(tail, 0, sizeof tail);
    std::memcpy(tail, from, (end - index) * bytes_of(dtype));
    from = tail;
  }
  if (dtype == Dtype::fp32) return load<Floats>(from);
  return dtype == Dtype::fp16 ? from_fp16(load<Halves>(from)) : from_bf16(load<Halves>(from));
}

// The reverse of `read`, for `index` below `end`.
TARGET inline void write(void* values, Dtype dtype, int64_t index, int64_t end, Floats v) {
  char* to = static_cast<char*>(values) + index * bytes_of(dtype);
  const int64_t count = end - index;
  if (dtype == Dtype::fp32) {
    count < kLanes ? std::memcpy(to, &v, 4 * count) : std::memcpy(to, &v, sizeof v);
  } else {
    const Halves h = dtype == Dtype::fp16 ? to_fp16(v) : __builtin_convertvector((Bits)round_to_bf16(v) >> 16, Halves);
    count < kLanes ? std::memcpy(to, &h, 2 * count) : std::memcpy(to, &h, sizeof h);
  }
}

TARGET inline float maximum(const float* chunk, int n) {
  Floats best[kWays];
  for (Floats& way : best) way = splat(-INFINITY);
  for (int i = 0; i < n; i += kStep)
    for (int w = 0; w < kWays; w++) best[w] = larger(load<Floats>(chunk + i + w * kLanes), best[w]);
  return highest(best);
}

template <Dtype dtype>
TARGET inline float widen_as(const char* values, int n, float* chunk) {
  Floats best[kWays];
  for (Floats& way : best) way = splat(-INFINITY);
  const int whole = n / kGroup * kGroup;
  for (int i = 0; i < whole; i += kStep)
    for (int w = 0; w < kWays; w++) {
      Floats v = read<dtype>(values, i + w * kLanes);
      store(chunk + i + w * kLanes, v);
      best[w] = larger(v, best[w]);
    }
  if (whole == n) return highest(best);

  // The last values go through a copy, since a vector load would run past the row's end.
  constexpr int kBytes = dtype == Dtype::fp32 ? 4 : 2;
  char tail[kGroup * kBytes] = {};
  std::memcpy(tail, values + whole * kBytes, (n - whole) * kBytes);
  for (int i = 0; i < kGroup; i += kLanes) store(chunk + whole + i, read<dtype>(tail, i));
  std::fill(chunk + n, chunk + whole + kGroup, -INFINITY);
  return std::max(highest(best), maximum(chunk + whole, kGroup));
}

// Copies n <= kChunk values into `chunk` as fp32, pads them with -inf to a whole group, and returns their maximum.
TARGET inline float widen(const void* values, Dtype dtype, int n, float* chunk) {
  const char* bytes = static_cast<const char*>(values);
  if (dtype == Dtype::fp32) return widen_as<Dtype::fp32>(bytes, n, chunk);
  if (dtype == Dtype::fp16) return widen_as<Dtype::fp16>(bytes, n, chunk);
  return widen_as<Dtype::bf16>(bytes, n, chunk);
}

TARGET inline int first_equal(const float* chunk, int n, float value) {
  // Backwards, so that each lane ends with its lowest match.
  Ints found = Ints{} + kChunk;
  for (int i = (n - 1) / kLanes * kLanes; i >= 0; i -= kLanes)
    found = load<Floats>(chunk + i) == splat(value) ? Ints{} + i : found;
  int first = n - 1;
  for (int lane = 0; lane < kLanes; lane++) first = std::min(first, found[lane] + lane);
  return first;
}
