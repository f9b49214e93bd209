// The loops of layer.cpp, compiled once per target. Each does one token, whose values stay in `row`: fp32 scratch
// space in the cache, with zeros from `width` up to a multiple of kRotation.

TARGET inline void read_row(Input from, int64_t start, int64_t width, float* row) {
  const char* values = static_cast<const char*>(from.data) + start * bytes_of(from.dtype);
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) store(row + i, read({values, from.dtype}, i, i + kLanes));
  for (; i < round_up(width, kRotation); i += kLanes) store(row + i, read({values, from.dtype}, i, width));
}

TARGET inline void write_row(const float* row, int64_t width, void* to, Dtype dtype, int64_t start) {
  char* values = static_cast<char*>(to) + start * bytes_of(dtype);
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) write(values, dtype, i, i + kLanes, load<Floats>(row + i));
  if (i < width) write(values, dtype, i, width, load<Floats>(row + i));
}

template <int distance>
constexpr int sum_or_difference(int lane) {
  return lane & distance ? kLanes + lane : lane;
}

// The stages of the Hadamard transform that lie within one vector.
template <int distance = 1>
TARGET inline Floats butterflies(Floats v) {
  if constexpr (distance < kLanes) {
    // A product with +-1 is exact, so this is the reference's low + high, and low - high.
    const Floats sign = shuffle<sum_or_difference<distance>>(splat(1), splat(-1));
    return butterflies<2 * distance>(v * sign + shuffle<partner<distance>>(v, v));
  }
  return v;
}

// Rotates the row in place, and returns its largest magnitude, or NaN if it holds one. Meanwhile it fetches the
// `next` row to be read, unless that is null, and `values`: a weight is in no cache, and waiting would double the time.
TARGET inline float rotate_row(float* row, int64_t padded, Input next, const int8_t* values) {
  constexpr int kVectors = kRotation / kLanes, kCacheLine = 64;
  const int size = bytes_of(next.dtype);
  Ints peaks = {};  // As integers, magnitudes keep their order, and NaN lies above them all.
  for (float* group = row; group < row + padded; group += kRotation) {
    if (next.data) {
      const char* ahead = static_cast<const char*>(next.data) + (group - row) * size;
      for (int byte = 0; byte < kRotation * size; byte += kCacheLine) __builtin_prefetch(ahead + byte);
      __builtin_prefetch(values + (group - row), 1);
    }
    Floats v[kVectors];
    for (int i = 0; i < kVectors; i++) v[i] = butterflies(load<Floats>(group + i * kLanes));
#pragma GCC unroll 4
    for (int distance = 1; distance < kVectors; distance *= 2)
      for (int i = 0; i < kVectors; i++)
        if (!(i & distance)) {
          const Floats low = v[i], high = v[i | distance];
          v[i] = low + high, v[i | distance] = low - high;
        }
    for (int i = 0; i < kVectors; i++) {
      const Floats rotated = v[i] * 0.125f;
      const Ints size = (Ints)rotated & 0x7fffffff;
      store(group + i * kLanes, rotated);
      peaks = size > peaks ? size : peaks;
    }
  }
  int32_t peak = 0;
  for (int lane = 0; lane < kLanes; lane++) peak = std::max<int32_t>(peak, peaks[lane]);
  return load<float>(&peak);
}

TARGET inline void finish_row(float* row, const Rows& out, int64_t token, Input next = {}) {
  if (!out.scales) return write_row(row, out.width, out.data, out.dtype, token * out.width);
  const int64_t padded = round_up(out.width, kRotation);
  int8_t* __restrict values = static_cast<int8_t*>(out.data) + token * padded;
  const float peak = rotate_row(row, padded, next, values), factor = 127 / std::max(peak, 1e-30f);
  if (!std::isfinite(peak)) {
    out.scales[token] = NAN;
    std::fill_n(values, padded, 0);
    return;
  }
  out.scales[token] = peak / 127;
  for (int64_t i = 0; i < padded; i += kLanes) store(row + i, load<Floats>(row + i) * factor);
  // Adding 1.5 * 2^23 rounds to even, and leaves the integer in the low bits. The compiler vectorises this loop.
  for (int64_t i = 0; i < padded; i++) {
    const float rounded = row[i] + 0x1.8p23f;
    values[i] = static_cast<int8_t>(load<int32_t>(&rounded));
  }
}

// RMSNorm in place, with the weights from `start` on. The official models round before they apply the weight.
TARGET inline void normalize_row(float* row, int64_t width, Input weight, int64_t start, float eps, Dtype dtype) {
  Floats squares[kWays] = {};
  for (int64_t i = 0; i < width; i += kStep)
    for (int w = 0; w < kWays; w++) {
      const Floats v = load<Floats>(row + i + w * kLanes);
      squares[w] += v * v;
    }
  const float scale = static_cast<float>(1 / std::sqrt(total(squares) / width + eps));
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats normed = round_to(dtype, load<Floats>(row + i) * scale);
    store(row + i, round_to(dtype, normed * read(weight, start + i, start + width)));
  }
}

TARGET void quantize_token(Input x, Rows out, int64_t token, float* row) {
  read_row(x, token * out.width, out.width, row);
  const char* next = static_cast<const char*>(x.data) + (token + 1) * out.width * bytes_of(x.dtype);
  finish_row(row, out, token, {token + 1 < out.tokens ? next : nullptr, x.dtype});
}

TARGET void add_norm_token(void* residual, Input update, Input weight, float eps, Rows out, int64_t token, float* row) {
  const int64_t start = token * out.width;
  read_row({residual, out.dtype}, start, out.width, row);
  if (update.data) {
    for (int64_t i = 0; i < out.width; i += kLanes)
      store(row + i, round_to(out.dtype, load<Floats>(row + i) + read(update, start + i, start + out.width)));
    write_row(row, out.width, residual, out.dtype, start);
  }
  normalize_row(row, out.width, weight, 0, eps, out.dtype);
  finish_row(row, out, token);
}

template <Dtype dtype>
TARGET inline Floats gated(Floats gate, Floats up) {
  // The sigmoid from exp(-|gate|), which cannot overflow.
  const Floats d = -larger(gate, -gate), e = d > splat(kFloor) ? exponential(d) : Floats{};
  return round_to(dtype, round_to(dtype, gate * (gate < Floats{} ? e : splat(1)) / (e + 1.0f)) * up);
}

template <Dtype dtype>
TARGET void swiglu_row(const char* gates, int64_t width, float* row) {
  const char* ups = gates + width * bytes_of(dtype);
  int64_t i = 0;
  for (; i + kLanes <= width; i += kLanes) store(row + i, gated<dtype>(read<dtype>(gates, i), read<dtype>(ups, i)));
  for (; i < round_up(width, kRotation); i += kLanes)
    store(row + i, gated<dtype>(read({gates, dtype}, i, width), read({ups, dtype}, i, width)));
}

TARGET void swiglu_token(Input packed, Rows out, int64_t token, float* row) {
  const auto run = packed.dtype == Dtype::fp32   ? swiglu_row<Dtype::fp32>
                   : packed.dtype == Dtype::fp16 ? swiglu_row<Dtype::fp16>
                                                 : swiglu_row<Dtype::bf16>;
  run(static_cast<const char*>(packed.data) + 2 * token * out.width * bytes_of(packed.dtype), out.width, row);
  finish_row(row, out, token);
}

// `scratch` holds four rows of a head. The rotation is row * cos + swapped * sin, where the tables have 1 and 0 for
// the channels that do not turn.
TARGET void rope_token(const RopeJob& job, int64_t token, float* scratch) {
  const int64_t size = job.head_dim, half = job.half, padded = round_up(size, kRotation);
  const int64_t turning = job.query_heads + job.kv_heads, heads = turning + job.kv_heads;
  const Dtype dtype = job.packed.dtype, arithmetic = job.cos.dtype;
  float *row = scratch, *swapped = row + padded, *cos = swapped + padded, *sin = cos + padded;
  std::fill(swapped, sin + padded, 0.0f);
  read_row(job.cos, token * half, half, cos);
  read_row(job.sin, token * half, half, sin);
  for (int64_t i = 0; i < half; i++) cos[half + i] = cos[i], sin[half + i] = sin[i], sin[i] = -sin[i];
  std::fill(cos + 2 * half, cos + size, 1.0f);

  for (int64_t head = 0; head < heads; head++) {
    const bool is_query = head < job.query_heads, is_value = head >= turning;
    read_row(job.packed, (token * heads + head) * size, size, row);
    if (!is_value) {
      if (job.norms.data) normalize_row(row, size, job.norms, is_query ? 0 : size, job.eps, dtype);
      std::copy_n(row + half, half, swapped);
      std::copy_n(row, half, swapped + half);
      for (int64_t i = 0; i < size; i += kLanes) {
        const Floats own = round_to(arithmetic, load<Floats>(row + i) * load<Floats>(cos + i));
        const Floats other = round_to(arithmetic, load<Floats>(swapped + i) * load<Floats>(sin + i));
        store(row + i, round_to(arithmetic, own + other));
      }
    }
    if (is_query) {
      write_row(row, size, job.queries, dtype, (token * job.query_heads + head) * size);
    } else {
      const int64_t kv_head = head - (is_value ? turning : job.query_heads), *strides = job.cache_strides;
      const int64_t offset = is_value * strides[0] + kv_head * strides[1] + job.slot_mapping[token] * strides[2];
      write_row(row, size, static_cast<char*>(job.cache) + offset, dtype, 0);
    }
  }
}
