#include "matmul.h"

#include "matmul_products.h"
#include "threads.h"

namespace dlmfast {
namespace {

// A thread takes one block of the result at a time, and its sums stay in the L2 cache.
constexpr int kBlockOutputs = 96, kBlockTokens = 256;
constexpr int kPanelWords = 128;
// So many bytes of activations stay in the L2 cache while a block's weights pass by.
constexpr int64_t kSpanBytes = 256 << 10;

struct Plan {
  int64_t row_bytes;    // of x and of the weight
  int64_t words;        // in a row, with zeros up to a whole cache line
  int64_t span;         // the words of each token that fit kSpanBytes
  float* packed;        // [groups, words + 1, lanes]
  int64_t full_groups;  // those of `lanes` tokens, which come before those of one

  int64_t first_token(int64_t group, int lanes) const {
    return group < full_groups ? group * lanes : full_groups * lanes + (group - full_groups);
  }
};

struct Loops {
  int lanes, word_bytes;
  void (*pack_group)(const MatmulJob& job, const Plan& plan, int64_t group);
  void (*multiply_block)(const MatmulJob& job, const Plan& plan, int64_t first_group, int64_t groups, int64_t first,
                         float* scratch);
};

}  // namespace
}  // namespace dlmfast

#define SIMD_BODY "matmul_body.h"
#include "simd_each.h"

namespace dlmfast {

void matmul(const MatmulJob& job, const std::string& target, int threads) {
  const Target& chosen = find_target(target);
  const Loops& loops = FOR_TARGET(chosen, loops_for)(job, chosen.dot_product);
  if (!job.tokens || !job.outputs) return;

  Plan plan;
  // A last group that is more than half full is padded.
  plan.full_groups = (job.tokens + loops.lanes / 2 - 1) / loops.lanes;
  const int64_t groups = plan.full_groups + std::max<int64_t>(0, job.tokens - plan.full_groups * loops.lanes);
  // The groups are split evenly, into blocks of whole tiles.
  const int64_t token_blocks = round_up(job.tokens, kBlockTokens) / kBlockTokens;
  const int64_t block_groups = round_up(groups, 2 * token_blocks) / token_blocks;
  const int64_t output_blocks = round_up(job.outputs, kBlockOutputs) / kBlockOutputs;
  const int64_t block_tokens = block_groups * loops.lanes;

  plan.row_bytes = job.depth * (job.x_scales ? 1 : 2);
  plan.words = round_up(plan.row_bytes, 64) / loops.word_bytes;
  plan.span = round_up(kSpanBytes / 4 / block_tokens, kPanelWords);
  const Scratch packed(groups * (plan.words + 1) * loops.lanes);
  plan.packed = packed.data();
  for_each(groups, loops.lanes * job.depth, threads, [&](int64_t group) { loops.pack_group(job, plan, group); });

  const int64_t blocks = round_up(groups, block_groups) / block_groups * output_blocks;
  for_each(blocks, kBlockOutputs * job.depth, block_tokens * kBlockOutputs, threads, [&](int64_t i, float* scratch) {
    const int64_t group = i / output_blocks * block_groups, output = i % output_blocks * kBlockOutputs;
    loops.multiply_block(job, plan, group, std::min(block_groups, groups - group), output, scratch);
  });
}

}  // namespace dlmfast
