// The loops of matmul.cpp, compiled once per target, for each kind of product in matmul_products.h.
//
// Each lane of a vector is one token, and each word of a weight is broadcast to all lanes. So only the activations,
// which are small, have to be transposed. A few last tokens would leave most lanes idle, so each is a group of its own,
// whose lanes hold consecutive words.

// 16-bit floats, widened: a word is one fp32 value.
template <Dtype dtype>
struct FloatProduct {
  static constexpr int kValues = 1;
  static constexpr uint32_t kOffset = 0;
  TARGET static Bits words(const char* from) { return (Bits)read<dtype>(from, 0); }
  TARGET static Bits add(Bits sums, Bits weights, Bits x) { return (Bits)((Floats)sums + (Floats)weights * (Floats)x); }
};

// The bytes of the operands in memory that become one word.
template <class Product>
constexpr int kWordBytes = Product::kValues == 1 ? 2 : Product::kValues;

// A tile's sums stay in registers: those of kRows outputs, for as many groups of tokens as then fit.
constexpr int kTileSums = kRegisters * 3 / 4;

// The words of kRows outputs that one pass over the tokens uses, ready to multiply and in the L1 cache.
template <int kRows>
struct Panel {
  static_assert(kOutputUnit % kRows == 0 && kOutputUnit % kLanes == 0, "a block must hold whole panels and vectors");
  alignas(64) uint32_t words[kRows][kPanelWords];
  int length;
};

// The vector of words that starts at `word`, in a row of `bytes`. Past the row's end they are 0.
template <class Product>
TARGET inline Bits words_at(const char* row, int64_t word, int64_t bytes) {
  const int64_t at = word * kWordBytes<Product>;
  if (at + kLanes * kWordBytes<Product> <= bytes) return Product::words(row + at);
  char tail[sizeof(Bits)] = {};
  if (at < bytes) std::memcpy(tail, row + at, bytes - at);
  return Product::words(tail);
}

// Writes one group of tokens to the plan's `packed`. After its words comes the start of its sums.
template <class Product>
TARGET void pack_group(const MatmulJob& job, const Plan& plan, int64_t group) {
  Bits *const packed = reinterpret_cast<Bits*>(plan.packed) + group * (plan.words + 1), *to = packed, offsets = {};
  const int64_t first = plan.first_token(group, kLanes);
  const int count = group < plan.full_groups ? kLanes : 1;
  for (int64_t word = 0; word < plan.words; word += kLanes, to += count) {
    Bits square[kLanes];
    for (int lane = 0; lane < count; lane++) {
      const int64_t token = std::min(first + lane, job.tokens - 1);
      square[lane] = words_at<Product>(static_cast<const char*>(job.x) + token * plan.row_bytes, word, plan.row_bytes);
    }
    if (count > 1) transpose(square);
    for (int i = 0; i < count; i++) {
      to[i] = square[i];
      if (Product::kOffset) offsets = Product::add(offsets, Bits{} + Product::kOffset, square[i]);
    }
  }
  packed[plan.words] = -offsets;
}

template <class Product, int kRows>
TARGET inline void fill_panel(const MatmulJob& job, const Plan& plan, int64_t output, int64_t word,
                              Panel<kRows>& panel) {
  const int length = panel.length = static_cast<int>(std::min<int64_t>(kPanelWords, plan.words - word));
  const int64_t bytes = plan.row_bytes;
  const bool whole = (word + kPanelWords) * kWordBytes<Product> <= bytes;
  for (int row = 0; row < kRows; row++) {
    const char* from = static_cast<const char*>(job.weight) + std::min(output + row, job.outputs - 1) * bytes;
    Bits* to = reinterpret_cast<Bits*>(panel.words[row]);
    if (whole) {
#pragma GCC unroll 16
      for (int i = 0; i < kPanelWords; i += kLanes)
        to[i / kLanes] = Product::words(from + (word + i) * kWordBytes<Product>) ^ Product::kOffset;
    } else {
      for (int i = 0; i < length; i += kLanes)
        to[i / kLanes] = words_at<Product>(from, word + i, bytes) ^ Product::kOffset;
    }
  }
}

TARGET inline void prefetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

// Adds the panel's products with kGroups groups of tokens to `sums` [groups, block_outputs]. Meanwhile it may prefetch
// the panel at `ahead`, so that reading the weights overlaps with the arithmetic.
template <class Product, int kGroups, bool kPrefetch, int kRows>
TARGET __attribute__((noinline)) void multiply_tile(const Plan& plan, const Panel<kRows>& panel, const Bits* x,
                                                    Bits* sums, uintptr_t ahead) {
  const int64_t x_stride = plan.words + 1, sums_stride = plan.block_outputs, row_bytes = plan.row_bytes;
  Bits tile[kGroups][kRows];
#pragma GCC unroll 3
  for (int g = 0; g < kGroups; g++)
#pragma GCC unroll 12
    for (int row = 0; row < kRows; row++) tile[g][row] = sums[g * sums_stride + row];
  // The words of one cache line of each row last long enough to prefetch a line of each row, one for each word.
  const int length = panel.length, run = kPrefetch ? 64 / kWordBytes<Product> : length;
  for (int first = 0; first < length; first += run, ahead += 64) {
    uintptr_t next = ahead;
#pragma GCC unroll 1
    for (int i = first; i < first + run; i++, next += row_bytes) {
      if (kPrefetch && i - first < kRows) prefetch(next);
      Bits tokens[kGroups];
      for (int g = 0; g < kGroups; g++) tokens[g] = x[g * x_stride + i];
#pragma GCC unroll 12
      for (int row = 0; row < kRows; row++)
        for (int g = 0; g < kGroups; g++)
          tile[g][row] = Product::add(tile[g][row], Bits{} + panel.words[row][i], tokens[g]);
    }
  }
#pragma GCC unroll 3
  for (int g = 0; g < kGroups; g++)
#pragma GCC unroll 12
    for (int row = 0; row < kRows; row++) sums[g * sums_stride + row] = tile[g][row];
}

template <class Product, bool kPrefetch, int kRows>
constexpr auto tile_of(int64_t groups) {
  return groups == 1   ? multiply_tile<Product, 1, kPrefetch, kRows>
         : groups == 2 ? multiply_tile<Product, 2, kPrefetch, kRows>
                       : multiply_tile<Product, kTileSums / kRows, kPrefetch, kRows>;
}

// multiply_tile for a group of one token. It prefetches unless `ahead` is 0.
template <class Product, int kRows>
TARGET inline void multiply_token(const Plan& plan, const Panel<kRows>& panel, const Bits* x, Bits* sums,
                                  uintptr_t ahead) {
  Bits tile[kRows];
#pragma GCC unroll 12
  for (int row = 0; row < kRows; row++) tile[row] = sums[row];
  for (int i = 0; i < panel.length; i += kLanes, x++) {
    uintptr_t next = ahead + i * kWordBytes<Product>;
#pragma GCC unroll 12
    for (int row = 0; row < kRows; row++, next += plan.row_bytes) {
      if (ahead && i * kWordBytes<Product> % 64 == 0) prefetch(next);
      tile[row] = Product::add(tile[row], load<Bits>(&panel.words[row][i]), *x);
    }
  }
#pragma GCC unroll 12
  for (int row = 0; row < kRows; row++) sums[row] = tile[row];
}

// Runs one panel, which starts at `word`, over all groups. The first tile prefetches.
template <class Product, int kRows>
TARGET inline void multiply_panel(const Plan& plan, const Panel<kRows>& panel, const Bits* x, int64_t word,
                                  int64_t full_groups, int64_t groups, Bits* sums, uintptr_t ahead) {
  constexpr int kTileGroups = kTileSums / kRows;
  for (int64_t g = 0, taken; g < groups; g += taken, ahead = 0) {
    const Bits* tokens = x + g * (plan.words + 1);
    Bits* own = sums + g * plan.block_outputs;
    // A tile of one group is slow, so four are taken as two and two.
    const int64_t left = full_groups - g;
    taken = left == 4 ? 2 : std::clamp<int64_t>(left, 1, kTileGroups);
    if (left <= 0) {
      multiply_token<Product>(plan, panel, tokens + word / kLanes, own, ahead);
    } else if (ahead) {
      tile_of<Product, true, kRows>(taken)(plan, panel, tokens + word, own, ahead);
    } else {
      tile_of<Product, false, kRows>(taken)(plan, panel, tokens + word, own, ahead);
    }
  }
}

// Scales one group's sums for a block of outputs, adds the bias, and writes them by token.
TARGET void write_group(const MatmulJob& job, const Plan& plan, const Bits* sums, int64_t group, int64_t first,
                        int64_t end) {
  const bool full = group < plan.full_groups;
  const int64_t first_token = plan.first_token(group, kLanes),
                end_token = std::min(first_token + (full ? kLanes : 1), job.tokens);
  for (int64_t output = first; output < end; output += kLanes) {
    Bits square[kLanes];
    for (int i = 0; i < kLanes; i++) square[i] = sums[output - first + i];
    transpose(square);
    for (int i = 1; i < kLanes && !full; i++)
      square[0] = job.x_scales ? square[0] + square[i] : (Bits)((Floats)square[0] + (Floats)square[i]);
    const Floats scales = job.x_scales ? read({job.weight_scales, Dtype::fp32}, output, end) : Floats{};
    const Floats bias = job.bias.data ? read(job.bias, output, end) : Floats{};
    for (int64_t token = first_token; token < end_token; token++) {
      const Bits sum = square[token - first_token];
      Floats v = (Floats)sum;
      if (job.x_scales) v = unfused(__builtin_convertvector((Ints)sum, Floats) * job.x_scales[token] * scales);
      write(job.out, job.dtype, token * job.outputs + output, token * job.outputs + end, v + bias);
    }
  }
}

// The address of the panel that multiply_block takes after this one, or that the next block starts with. It is an
// integer, because it may lie past the weight, which a prefetch tolerates and a pointer does not.
template <class Product, int kRows>
TARGET inline uintptr_t next_panel(const MatmulJob& job, const Plan& plan, int64_t first, int64_t start, int64_t output,
                                   int64_t word) {
  const int64_t stop = std::min(start + plan.span, plan.words);
  if (word + kPanelWords < stop) {
    word += kPanelWords;
  } else if (output + kRows < first + plan.block_outputs) {
    word = start, output += kRows;
  } else if (stop < plan.words) {
    word = stop, output = first;
  } else {
    word = 0, output += kRows;
  }
  return reinterpret_cast<uintptr_t>(job.weight) + output * plan.row_bytes + word * kWordBytes<Product>;
}

// The whole product for some groups of tokens, and the block of outputs that starts at `first`.
template <class Product, int kRows>
TARGET void multiply_block(const MatmulJob& job, const Plan& plan, int64_t first_group, int64_t groups, int64_t first,
                           float* scratch) {
  const int64_t end = std::min(first + plan.block_outputs, job.outputs), x_stride = plan.words + 1;
  const Bits* x = reinterpret_cast<const Bits*>(plan.packed) + first_group * x_stride;
  Bits* sums = reinterpret_cast<Bits*>(scratch);
  for (int64_t g = 0; g < groups; g++)
    for (int i = 0; i < plan.block_outputs; i++) sums[g * plan.block_outputs + i] = x[g * x_stride + plan.words];

  Panel<kRows> panel;
  const int64_t full = std::min(groups, plan.full_groups - first_group);
  for (int64_t start = 0; start < plan.words; start += plan.span) {
    const int64_t stop = std::min(start + plan.span, plan.words);
    for (int64_t output = first; output < end; output += kRows)
      for (int64_t word = start; word < stop; word += kPanelWords) {
        fill_panel<Product>(job, plan, output, word, panel);
        multiply_panel<Product>(plan, panel, x, word, full, groups, sums + (output - first),
                                next_panel<Product, kRows>(job, plan, first, start, output, word));
      }
  }
  for (int64_t g = 0; g < groups; g++)
    write_group(job, plan, sums + g * plan.block_outputs, first_group + g, first, end);
}

// Tiles of three groups need the fewest loads, where the registers allow them. Two groups take more rows instead.
template <class Product>
constexpr Loops kLoops = {kLanes, kWordBytes<Product>, pack_group<Product>, multiply_block<Product, kTileSums / 2>,
                          multiply_block<Product, kRegisters == 32 ? kTileSums / 3 : kTileSums / 2>};

const Loops& loops_for(const MatmulJob& job, bool dot_product) {
  if (job.x_scales) return dot_product ? kLoops<DotProduct> : kLoops<Widening>;
  return job.dtype == Dtype::fp16 ? kLoops<FloatProduct<Dtype::fp16>> : kLoops<FloatProduct<Dtype::bf16>>;
}
