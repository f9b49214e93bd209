// The kernels of a step: scores, selection, the layers' element-wise parts, and matrix products.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <set>

#include "dico.h"
#include "kl.h"
#include "layer.h"
#include "matmul.h"
#include "score.h"
#include "select.h"
#include "support.h"
#include "truncate.h"

using namespace dlmfast;

namespace {

struct Columns {
  explicit Columns(int n) : token(n), confidence(n), margin(n), entropy(n), log_odds(n) {}
  ScoreColumns out() { return {token.data(), confidence.data(), margin.data(), entropy.data(), log_odds.data()}; }
  Block block() const {
    return {static_cast<int>(token.size()),
            token.data(),
            confidence.data(),
            margin.data(),
            entropy.data(),
            log_odds.data()};
  }
  std::vector<int64_t> token;
  std::vector<float> confidence, margin, entropy, log_odds;
};

void test_score(const std::string& target, Dtype dtype, int vocab) {
  std::vector<float> logits(vocab);
  for (float& logit : logits) logit = (static_cast<int>(rng() % 241) - 120) / 8.0f;
  if (vocab > 3) logits[1] = -INFINITY;
  ScoreJob job;
  job.dtype = dtype, job.vocab = vocab, job.mask_id = vocab > 1 ? vocab - 1 : -1;
  job.banned = {-5, vocab, INT64_MAX};
  const std::vector<char> row = encode(logits, dtype);
  std::vector<float> spoiled = logits;
  spoiled[rng() % vocab] = rng() % 2 ? NAN : INFINITY;
  const std::vector<char> bad_row = encode(spoiled, dtype);
  job.rows = {row.data(), nullptr, bad_row.data(), row.data()};
  Columns got(4);
  score(job, got.out(), target, 2);

  const auto best = std::max_element(logits.begin(), logits.end() - (vocab > 1));
  double sum = 0, moment = 0;
  for (float logit : logits)
    if (logit > -INFINITY) sum += std::exp(1.0 * logit), moment += logit * std::exp(1.0 * logit);
  CHECK(got.token == (std::vector<int64_t>{best - logits.begin(), kNotMasked, kBadLogits, best - logits.begin()}));
  CHECK(std::abs(got.confidence[0] * sum / std::exp(1.0 * *best) - 1) < 1e-5);
  CHECK(std::abs(got.entropy[3] - (std::log(sum) - moment / sum)) < 1e-5);

  const std::vector<double> draws = {0, 0.5, 0.5, 1 - 0x1p-53};
  job.uniform = draws.data(), job.scales.assign(4, 0.25f);
  score(job, got.out(), target, 2);
  CHECK(got.token[0] == 0 && got.token[2] == kBadLogits && got.token[3] == std::max(0, vocab - 2));
}

std::vector<float> noise(size_t size, float scale) {
  std::vector<float> values(size);
  for (float& value : values) value = scale * (2 * uniform() - 1);
  return values;
}

bool close(double actual, double expected) { return std::abs(actual - expected) <= 1e-5 * (1 + std::abs(expected)); }

Input input(const std::vector<float>& values) { return {values.data(), Dtype::fp32}; }

// The last token of each output is checked, since a wrong stride shows most there.
void test_layer(const std::string& target, int tokens, int half) {
  const int width = 2 * half, last = (tokens - 1) * width;
  const std::vector<float> packed = noise(3 * tokens * width, 100), weight = noise(width, 1);
  std::vector<float> out(tokens * width), residual = noise(out.size(), 1);
  const Rows rows{tokens, width, out.data(), Dtype::fp32, nullptr};
  swiglu(input(packed), rows, target, 2);
  for (int i : {0, width - 1}) {
    const double gate = packed[2 * last + i];
    CHECK(close(out[last + i], gate / (1 + std::exp(-gate)) * packed[2 * last + width + i]));
  }

  const float before = residual.back();
  add_norm(residual.data(), input(packed), input(weight), 0, rows, target, 2);
  double squares = 0;
  for (int i = 0; i < width; i++) squares += std::pow(residual[last + i], 2);
  CHECK(residual.back() == before + packed[out.size() - 1]);
  CHECK(close(out.back(), residual.back() / std::sqrt(squares / width) * weight.back()));

  // A quarter turn, into the slots in reverse.
  const std::vector<float> cos(tokens * half, 0), sin(tokens * half, 1);
  std::vector<float> cache(2 * out.size());
  std::vector<int64_t> slots(tokens);
  for (int token = 0; token < tokens; token++) slots[token] = tokens - 1 - token;
  RopeJob job{};
  job.tokens = tokens, job.query_heads = job.kv_heads = 1, job.head_dim = width, job.half = half;
  job.packed = input(packed), job.cos = input(cos), job.sin = input(sin), job.slot_mapping = slots.data();
  job.queries = out.data(), job.cache = cache.data();
  job.cache_strides[0] = 4 * tokens * width, job.cache_strides[2] = 4 * width;
  rope(job, target, 2);
  CHECK(out[last] == -packed[3 * last + half] && cache[half] == packed[3 * last + width] &&
        cache[out.size() + width - 1] == packed.back());
}

// Equal logits but for a higher last one, of which top-p keeps the first few and top-k all.
void test_truncate(const std::string& target, int vocab) {
  std::vector<float> logits(vocab, 0), by_rank;
  logits.back() = 0.125f;
  by_rank = logits;
  truncate({logits.data(), vocab, vocab, {{1, 2.6 / (vocab + 0.133), vocab}}}, target, 2);
  CHECK(std::count(logits.begin(), logits.end(), -INFINITY) == vocab - 3 && logits[1] == 0 && logits.back() > 0);
  truncate({by_rank.data(), vocab, vocab, {{1, 2, 2}}}, target, 2);
  CHECK(std::count(by_rank.begin(), by_rank.end(), -INFINITY) == 0);
}

// Eighths, whose sums are exact in any order.
std::vector<float> eighths(size_t size) {
  std::vector<float> values(size);
  for (float& value : values) value = (static_cast<int>(rng() % 17) - 8) / 8.0f;
  return values;
}

void test_quantize(const std::string& target, Dtype dtype, int width) {
  const int padded = round_up(width, kRotation);
  std::vector<float> x = eighths(2 * width), rotated(padded), scales(2);
  x[0] = 9, x.back() = NAN;
  float peak = 0;
  for (int i = 0; i < padded; i++) {
    for (int j = i / 64 * 64; j < std::min(width, i / 64 * 64 + 64); j++)
      rotated[i] += (__builtin_parity(i & j & 63) ? -x[j] : x[j]) / 8;
    peak = std::max(peak, std::abs(rotated[i]));
  }
  std::vector<int8_t> values(2 * padded), expected(2 * padded);
  for (int i = 0; i < padded; i++) expected[i] = static_cast<int8_t>(std::nearbyint(rotated[i] * (127 / peak)));
  quantize({encode(x, dtype).data(), dtype}, {2, width, values.data(), dtype, scales.data()}, target, 2);
  CHECK(values == expected && scales[0] == peak / 127 && std::isnan(scales[1]));
}

void test_int8_product(const std::string& target, int tokens, int outputs, int depth) {
  std::vector<int8_t> x(tokens * depth), weight(outputs * depth);
  for (std::vector<int8_t>* values : {&x, &weight}) {
    for (int8_t& value : *values) value = static_cast<int8_t>(rng() % 255 - 127);
    std::fill_n(values->end() - depth, depth, -127);
    std::fill_n(values->begin(), depth, 127);
  }
  const std::vector<float> x_scales = noise(tokens, 1), weight_scales = noise(outputs, 1);
  std::vector<float> out(tokens * outputs), expected;
  for (int token = 0; token < tokens; token++)
    for (int output = 0; output < outputs; output++) {
      int sum = 0;
      for (int i = 0; i < depth; i++) sum += x[token * depth + i] * weight[output * depth + i];
      expected.push_back(static_cast<float>(sum) * x_scales[token] * weight_scales[output]);
    }
  matmul({tokens,
          outputs,
          depth,
          x.data(),
          weight.data(),
          x_scales.data(),
          weight_scales.data(),
          {},
          out.data(),
          Dtype::fp32},
         target, 2);
  CHECK(out == expected);
}

// Each output copies one input and adds its bias, which 16 bits hold exactly.
void test_16_bit_product(const std::string& target, Dtype dtype, int tokens, int outputs, int depth) {
  const std::vector<float> x = eighths(tokens * depth), bias = eighths(outputs);
  std::vector<float> weight(outputs * depth), expected;
  const auto source = [&](int output) { return depth - 1 - output * 37 % depth; };
  for (int output = 0; output < outputs; output++) weight[output * depth + source(output)] = 1;
  for (int token = 0; token < tokens; token++)
    for (int output = 0; output < outputs; output++)
      expected.push_back(x[token * depth + source(output)] + bias[output]);
  std::vector<char> out(2 * tokens * outputs);
  matmul({tokens, outputs, depth, encode(x, dtype).data(), encode(weight, dtype).data(), nullptr, nullptr, input(bias),
          out.data(), dtype},
         target, 2);
  CHECK(out == encode(expected, dtype));
}

// Scores as `score` gives them, or with `wild`, any bits at all.
void fill(Columns& scores, const std::vector<char>& masked, bool wild) {
  const float specials[] = {NAN, INFINITY, -INFINITY, 0, -3, 1, 7};
  for (size_t p = 0; p < masked.size(); p++) {
    const float odds = 12 * uniform() - 4;
    scores.token[p] = masked[p] ? 3 : kNotMasked;
    scores.log_odds[p] = wild ? specials[1 + rng() % 6] : odds;
    scores.confidence[p] = wild ? specials[rng() % 7] : 1 / (1 + std::exp(-odds));
    scores.margin[p] = scores.entropy[p] = wild ? specials[rng() % 7] : std::abs(odds);
  }
}

// Each call must commit masked positions, each once, so a block ends within its length.
template <class Step>
void test_fills_the_block(int length, bool wild, Step step) {
  std::vector<char> masked(length, 1);
  Columns scores(length);
  bool sound = true;
  for (int left = length; left > 0 && sound;) {
    fill(scores, masked, wild);
    const Positions picks = step(scores.block(), length - left);
    sound = !picks.empty() && std::set<int>(picks.begin(), picks.end()).size() == picks.size();
    for (int p : picks) sound = sound && masked.at(p), masked.at(p) = 0, left--;
  }
  CHECK(sound);
}

// p is uniform. q gives the last token, where a vector load could overrun, twice the weight of each other one.
void test_kl(const std::string& target) {
  for (int vocab : {1, 63, 64, 65, 2049, 5000}) {
    std::vector<float> p(2 * vocab), q(2 * vocab), out(2);
    q.back() = std::log(2.0f);
    kl(p.data(), q.data(), Dtype::fp32, 2, vocab, out.data(), target, 2);
    CHECK(out[0] == 0);
    CHECK(std::abs(out[1] - (std::log1p(1.0 / vocab) - std::log(2.0) / vocab)) < 1e-6);
  }
}

}  // namespace

int main() {
  for (const std::string& target : simd_targets()) test_kl(target);
  for (const std::string& target : simd_targets())
    for (Dtype dtype : {Dtype::fp32, Dtype::fp16, Dtype::bf16})
      for (int vocab : {1, 2, 3, 15, 63, 64, 65, 2047, 2048, 2049, 4100, 126464}) test_score(target, dtype, vocab);

  for (const std::string& target : simd_targets()) {
    std::printf("target %s\n", target.c_str());
    for (int half : {1, 7, 8, 33, 384}) test_layer(target, half % 2 ? 3 : 100, half);
    for (Dtype dtype : {Dtype::fp32, Dtype::fp16, Dtype::bf16})
      for (int width : {1, 63, 64, 216}) test_quantize(target, dtype, width);
    for (int vocab : {3, 64, 65, 2049}) test_truncate(target, vocab);
    const int shapes[][3] = {{1, 1, 64}, {3, 200, 576}, {47, 5, 64}, {33, 97, 1088}, {17, 13, 12288}, {263, 25, 2112}};
    for (const auto& [tokens, outputs, depth] : shapes) {
      test_int8_product(target, tokens, outputs, depth);
      for (Dtype dtype : {Dtype::fp16, Dtype::bf16}) test_16_bit_product(target, dtype, tokens, outputs, depth - 3);
    }
  }

  for (int trial = 0; trial < 2000; trial++) {
    const bool wild = trial % 2;
    const Rule rule{static_cast<Rule::Kind>(rng() % 5), static_cast<float>(3 * uniform()), 0.98f};
    test_fills_the_block(1 + rng() % 70, wild,
                         [&](const Block& block, int) { return select(rule, block, block.masked()); });

    DicoParams params;
    params.seeds = trial % 7 ? 1 + rng() % 9 : INT32_MAX, params.tolerance = trial % 5 ? rng() % 4 : INT32_MAX;
    params.divide_steps = rng() % 12, params.regular_seeding = rng() % 2;
    params.guidance = static_cast<DicoParams::Guidance>(rng() % 3);
    params.gate = wild ? 9 * uniform() - 4 : rng() % 11 / 10.0, params.beta = wild ? NAN : uniform();
    params.low = uniform(), params.seed_threshold = uniform();
    Dico dico(params);
    int64_t steps = 0;
    for (int length : {1 + static_cast<int>(rng() % 70), 3})
      test_fills_the_block(length, wild, [&](const Block& block, int filled) {
        const Dico::Outcome outcome = dico.advance(block, {80, filled, steps});
        steps += outcome.steps;
        return outcome.picks;
      });
  }
  return report("kernels");
}
