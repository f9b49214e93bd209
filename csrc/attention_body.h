// The loops of attention.cpp, compiled once per target.
//
// Each lane of a vector is one row, and each channel of a key or value is broadcast to all lanes. So keys are read
// wherever their slots lie, the softmax needs no sum across lanes, and no row's rounding depends on its neighbours.

// A product's sums stay in registers: those of kBand keys or channels, for each vector of a strip.
constexpr int kBand = kRegisters / 4;
static_assert(kUnit % kBand == 0 && kTileKeys % kUnit == 0 && kTaskRows % (kStripVectors * kLanes) == 0, "whole bands");

// Smaller weights count as 0. Their products with the values could be subnormal, which is slow.
constexpr float kFaintest = -60;

// One channel or key, for each row of a strip.
typedef Floats Across[kStripVectors];

struct Strip {
  int first_row, vectors;
  int fewest_keys, most_keys;
  Across *queries, *sums;  // [channels]; the queries are scaled, and the sums are of weight * value
  Ints key_counts[kStripVectors];
  Across top, mass;  // the highest score so far, and the sum of the weights exp(score - top)
};

// Hides where a pointer came from, so that loads add a constant to it. With an index they take twice the decoding.
inline const char* opaque(const char* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

// Adds to sums[r] the product of `row` with the float at at(r).
template <int kVectors, class At>
TARGET __attribute__((always_inline)) inline void add_band(Floats (&sums)[kBand][kVectors], const Across& row, At at) {
#pragma GCC unroll 8
  for (int r = 0; r < kBand; r++) {
    const Floats factor = splat(load<float>(at(r)));
#pragma GCC unroll 3
    for (int v = 0; v < kVectors; v++) sums[r][v] += factor * row[v];
  }
}

// scores[key] = the key's product with each row's query, for the tile's first `length` keys.
template <int kVectors>
TARGET void score_tile(const Tile& tile, int length, const Strip& strip, int64_t channels, Across* scores,
                       Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  for (const auto* band = tile.rows; band < tile.rows + length; band += kBand, scores += kBand) {
    Floats sums[kBand][kVectors] = {};
    const char* keys[kBand];
#pragma GCC unroll 8
    for (int r = 0; r < kBand; r++) keys[r] = band[r][0];
    for (const Across *queries = strip.queries, *end = queries + channels; queries < end; queries += kUnit) {
      ahead.step();
#pragma GCC unroll 2
      for (int i = 0; i < kUnit; i++) add_band(sums, queries[i], [&](int r) { return keys[r] + 4 * i; });
#pragma GCC unroll 8
      for (const char*& key : keys) key = opaque(key + 4 * kUnit);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kBand; r++)
      for (int v = 0; v < kVectors; v++) scores[r][v] = sums[r][v];
  }
  prefetcher = ahead;
}

// Shrinks the strip's sums by `decay`, and adds the tile's first `length` values, weighted.
template <int kVectors>
TARGET void add_values(const Tile& tile, int length, const Strip& strip, int64_t channels, const Across* weights,
                       const Across& decay, Prefetcher& prefetcher) {
  Prefetcher ahead = prefetcher;
  Across* totals = strip.sums;
  for (int64_t channel = 0; channel < channels; channel += kBand, totals += kBand) {
    Floats sums[kBand][kVectors] = {};
    for (int64_t first = 0; first < length; first += kUnit) {
      ahead.step();
#pragma GCC unroll 2
      for (int i = 0; i < kUnit; i++) {
        const char* value = opaque(tile.rows[first + i][1] + 4 * channel);
        add_band(sums, weights[first + i], [&](int r) { return value + 4 * r; });
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kBand; r++)
      for (int v = 0; v < kVectors; v++) totals[r][v] = totals[r][v] * decay[v] + sums[r][v];
  }
  prefetcher = ahead;
}

constexpr int first_of_pair(int lane) { return lane % 2 ? kLanes + lane - 1 : lane; }
constexpr int second_of_pair(int lane) { return lane % 2 ? lane : kLanes + lane + 1; }

// add_values<1> with the same roundings and half the loads, which are what bounds it. Two channels are broadcast at
// once, and meet the weights as they are, and then with neighbouring rows swapped.
TARGET void add_value_pairs(const Tile& tile, int length, const Strip& strip, int64_t channels, const Across* weights,
                            const Across& decay, Prefetcher& prefetcher) {
  typedef uint64_t Pairs __attribute__((vector_size(sizeof(Floats))));
  Prefetcher ahead = prefetcher;
  Across* totals = strip.sums;
  for (int64_t channel = 0; channel < channels; channel += 2 * kBand, totals += 2 * kBand) {
    Floats straight[kBand] = {}, crossed[kBand] = {};
    for (int64_t first = 0; first < length; first += 4) {
      ahead.step();
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++) {
        const char* value = opaque(tile.rows[first + i][1] + 4 * channel);
        const Floats weight = weights[first + i][0], swapped = shuffle<partner<1>>(weight, weight);
#pragma GCC unroll 8
        for (int r = 0; r < kBand; r++) {
          const Floats pair = (Floats)(Pairs{} + load<uint64_t>(value + 8 * r));
          straight[r] += pair * weight, crossed[r] += pair * swapped;
        }
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < kBand; r++) {
      totals[2 * r][0] = totals[2 * r][0] * decay[0] + shuffle<first_of_pair>(straight[r], crossed[r]);
      totals[2 * r + 1][0] = totals[2 * r + 1][0] * decay[0] + shuffle<second_of_pair>(straight[r], crossed[r]);
    }
  }
  prefetcher = ahead;
}

// exp(distance) for a distance that is not positive. A NaN passes through.
TARGET inline Floats weight_at(Floats distance) {
  return distance >= kFaintest ? exponential(distance) : larger(Floats{}, distance);
}

// Turns a tile's scores into weights, and gives the factor by which the earlier tiles' weights shrink. For a row that
// sees none of the tile, these are exactly 0 and 1, so it does not matter whether its strip skips the tile.
TARGET void weigh(Strip& strip, int first_key, int length, Across* scores, Across& decay) {
  for (int v = 0; v < strip.vectors; v++) {
    const Ints seen = strip.key_counts[v] - first_key;
    for (int key = std::max(0, strip.fewest_keys - first_key); key < length; key++)
      scores[key][v] = Ints{} + key < seen ? scores[key][v] : splat(-INFINITY);

    Floats tops[kWays], masses[kWays] = {};
    for (Floats& way : tops) way = strip.top[v];
    for (int key = 0; key < length; key += kWays)
      for (int w = 0; w < kWays; w++) tops[w] = larger(scores[key + w][v], tops[w]);
    const Floats top = larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
    for (int key = 0; key < length; key += kWays)
      for (int w = 0; w < kWays; w++) {
        const Floats weight = weight_at(scores[key + w][v] - top);
        scores[key + w][v] = weight, masses[w] += weight;
      }

    decay[v] = weight_at(strip.top[v] - top);
    strip.top[v] = top;
    strip.mass[v] = strip.mass[v] * decay[v] + ((masses[0] + masses[1]) + (masses[2] + masses[3]));
  }
}

// Copies a tile's keys (side 0) or values (1) to `copies` as fp32, with zeros up to a whole kUnit, and points it there.
template <Dtype dtype>
TARGET void widen_tile(Tile& tile, int side, int64_t head_dim, float* copies, int64_t stride) {
  for (int key = 0; key < round_up(tile.length, kUnit); key++, copies += stride) {
    const char* from = tile.rows[key][side];
    int64_t i = 0;
#pragma GCC unroll 4
    for (; i + kLanes <= head_dim; i += kLanes) store(copies + i, read<dtype>(from, i));
    for (; i < round_up(head_dim, kUnit); i += kLanes) store(copies + i, read({from, dtype}, i, head_dim));
    tile.rows[key][side] = reinterpret_cast<const char*>(copies);
  }
}

// Reads a strip's queries, which start at `starts`.
TARGET void read_queries(const AttentionJob& job, const int64_t* starts, Strip& strip) {
  const int64_t size = job.head_dim;
  const float scale = static_cast<float>(1 / std::sqrt(static_cast<double>(size)));
  for (int v = 0; v < strip.vectors; v++, starts += kLanes)
    for (int64_t channel = 0; channel < round_up(size, kUnit); channel += kLanes) {
      Bits square[kLanes];
      for (int lane = 0; lane < kLanes; lane++)
        square[lane] = (Bits)read({job.queries, job.dtype}, starts[lane] + channel, starts[lane] + size);
      transpose(square);
      for (int i = 0; i < kLanes; i++)
        strip.queries[channel + i][v] = (Floats)square[i] * scale, strip.sums[channel + i][v] = Floats{};
    }
}

// Writes the results of a strip's first `rows` rows.
TARGET void write_results(const AttentionJob& job, const int64_t* starts, int rows, const Strip& strip) {
  const int64_t size = job.head_dim;
  for (int v = 0; v < strip.vectors; v++, starts += kLanes, rows -= kLanes) {
    const Floats share = strip.key_counts[v] > 0 ? 1 / strip.mass[v] : Floats{};
    for (int64_t channel = 0; channel < size; channel += kLanes) {
      Bits square[kLanes];
      for (int i = 0; i < kLanes; i++) square[i] = (Bits)(strip.sums[channel + i][v] * share);
      transpose(square);
      for (int lane = 0; lane < std::min(rows, kLanes); lane++)
        write(job.out, job.dtype, starts[lane] + channel, starts[lane] + size, (Floats)square[lane]);
    }
  }
}

// Shares the task's rows out among strips, and returns how many there are. `starts` gets each row's offset in the
// queries. Spare lanes repeat the last row.
TARGET int lay_out(const AttentionJob& job, const Task& task, Strip* strips, int64_t* starts) {
  const int64_t group = job.heads / job.kv_heads;
  int64_t token = task.span->first_query + task.first_row / group, head = task.first_row % group;
  int count = 0;
  for (int row = 0; row < task.rows; count++) {
    Strip& strip = strips[count];
    // A strip of one vector is slow, so four are taken as two and two.
    const int left = (task.rows - row + kLanes - 1) / kLanes;
    strip.first_row = row, strip.vectors = left == 4 ? 2 : std::min(left, kStripVectors);
    int32_t counts[kStripVectors * kLanes];
    const int lanes = strip.vectors * kLanes;
    for (int lane = 0; lane < lanes; lane++, row++) {
      starts[row] = (token * job.heads + task.kv_head * group + head) * job.head_dim;
      counts[lane] = static_cast<int32_t>(job.key_counts[token]);
      if (row + 1 < task.rows && ++head == group) head = 0, token++;
    }
    strip.fewest_keys = *std::min_element(counts, counts + lanes);
    strip.most_keys = *std::max_element(counts, counts + lanes);
    for (int v = 0; v < strip.vectors; v++) {
      strip.key_counts[v] = load<Ints>(counts + v * kLanes);
      // The top stays finite, so that a tile of nothing but -inf gives no NaN.
      strip.top[v] = splat(-FLT_MAX), strip.mass[v] = Floats{};
    }
  }
  return count;
}

// The floats from one widened key or value to the next. Without the spare cache line, one channel of them all would
// crowd into a few sets of the cache.
constexpr int64_t copy_stride(int64_t head_dim) { return round_up(head_dim, 16) + 16; }

// Room for a widened tile, and for the queries and sums of a task with this many rows.
constexpr int64_t scratch_floats(int64_t rows, int64_t head_dim) {
  return 2 * (kTileKeys + round_up(rows, kStripVectors * kLanes)) * copy_stride(head_dim);
}

// Does one task, and prefetches the start of the one that this thread is likely to take next.
TARGET void attend(const AttentionJob& job, const Task& task, const Task& following, float* scratch) {
  const int64_t channels = round_up(job.head_dim, kUnit), padded = round_up(channels, kLanes);
  Strip strips[kTaskRows / (kStripVectors * kLanes)];
  int64_t starts[kTaskRows];
  const int count = lay_out(job, task, strips, starts);
  const int64_t stride = copy_stride(job.head_dim);
  float* const copies[2] = {scratch, scratch + kTileKeys * stride};
  Across* room = reinterpret_cast<Across*>(scratch + 2 * kTileKeys * stride);
  for (int s = 0; s < count; s++, room += 2 * padded) {
    strips[s].queries = room, strips[s].sums = room + padded;
    read_queries(job, starts + strips[s].first_row, strips[s]);
  }

  const bool in_place = job.dtype == Dtype::fp32 && channels == job.head_dim;
  const auto widen_side = job.dtype == Dtype::fp32   ? widen_tile<Dtype::fp32>
                          : job.dtype == Dtype::fp16 ? widen_tile<Dtype::fp16>
                                                     : widen_tile<Dtype::bf16>;
  // By a strip's number of vectors.
  constexpr decltype(&score_tile<1>) scorers[] = {score_tile<1>, score_tile<2>, score_tile<3>};
  const decltype(&add_values<1>) adders[] = {channels % (2 * kBand) ? add_values<1> : add_value_pairs, add_values<2>,
                                             add_values<3>};
  Tile tiles[2], *tile = tiles, *next = tiles + 1;
  tile->locate(job, task, 0);
  for (int first_key = 0; first_key < task.keys; first_key += kTileKeys, std::swap(tile, next)) {
    const bool last = first_key + kTileKeys >= task.keys;
    next->locate(job, last ? following : task, last ? 0 : first_key + kTileKeys);
    // At this stride the prefetches last as long as one strip's products.
    Prefetcher ahead{next->rows, next->rows + round_up(next->length, 2), job.head_dim * bytes_of(job.dtype),
                     2 * kBand * bytes_of(job.dtype)};
    bool ready = in_place;
    for (Strip* strip = strips; strip < strips + count; strip++) {
      if (strip->most_keys <= first_key) continue;
      const int length = round_up(std::min(kTileKeys, strip->most_keys - first_key), kUnit);
      Across scores[kTileKeys], decay;
      if (!ready) widen_side(*tile, 0, job.head_dim, copies[0], stride);
      scorers[strip->vectors - 1](*tile, length, *strip, channels, scores, ahead);
      weigh(*strip, first_key, length, scores, decay);
      if (!ready) widen_side(*tile, 1, job.head_dim, copies[1], stride);
      adders[strip->vectors - 1](*tile, length, *strip, channels, scores, decay, ahead);
      ready = true;
    }
  }
  for (int s = 0; s < count; s++)
    write_results(job, starts + strips[s].first_row, task.rows - strips[s].first_row, strips[s]);
}
