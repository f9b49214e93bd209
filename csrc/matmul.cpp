#include "matmul.h"

#include "matmul_products.h"
#include "threads.h"

namespace dlmfast {
namespace {

// A thread takes one block of the result at a time, and its sums stay in the L2 cache.
constexpr int64_t kOutputUnit = 48, kMaxBlockOutputs = 8 * kOutputUnit, kBlockTokens = 256;
constexpr int kPanelWords = 256;
// So many bytes of activations stay in the L2 cache while a block's weights pass by.
constexpr int64_t kSpanBytes = 256 << 10;

struct Plan {
  int64_t row_bytes;  // of x and of the weight
  int64_t words;      // in a row, with zeros up to a whole cache line
  int64_t block_outputs;
  int64_t span;         // the words of each token that fit kSpanBytes
  float* packed;        // [groups, words + 1, lanes]
  int64_t full_groups;  // those of `lanes` tokens, which come before those of one

  int64_t first_token(int64_t group, int lanes) const {
    return group < full_groups ? group * lanes : full_groups * lanes + (group - full_groups);
  }
};

using MultiplyBlock = void(const MatmulJob& job, const Plan& plan, int64_t first_group, int64_t groups, int64_t first,
                           float* scratch);

struct Loops {
  int lanes, word_bytes;
  void (*pack_group)(const MatmulJob& job, const Plan& plan, int64_t group);
  MultiplyBlock *multiply_few, *multiply_many;  // for up to two full groups, and for more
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
  const int64_t token_blocks = round_up(job.tokens, kBlockTokens) / kBlockTokens;
  const int64_t block_groups = round_up(groups, token_blocks) / token_blocks, block_tokens = block_groups * loops.lanes;
  // Wide blocks read the activations less often, but each thread needs several, or the last would hold up the rest.
  const int64_t widest = job.outputs * token_blocks / (threads > 1 ? int64_t{8} * threads : 1);
  plan.block_outputs = std::clamp(widest / kOutputUnit * kOutputUnit, kOutputUnit, kMaxBlockOutputs);
  const int64_t output_blocks = round_up(job.outputs, plan.block_outputs) / plan.block_outputs;

  plan.row_bytes = job.depth * (job.x_scales ? 1 : 2);
  plan.words = round_up(plan.row_bytes, 64) / loops.word_bytes;
  plan.span = round_up(kSpanBytes / 4 / block_tokens, kPanelWords);
  const Scratch packed(groups * (plan.words + 1) * loops.lanes);
  plan.packed = packed.data();
  for_each(groups, loops.lanes * job.depth, threads, [&](int64_t group) { loops.pack_group(job, plan, group); });

  const auto multiply_block = plan.full_groups <= 2 ? loops.multiply_few : loops.multiply_many;
  const int64_t blocks = round_up(groups, block_groups) / block_groups * output_blocks;
  for_each(blocks, plan.block_outputs * job.depth, block_tokens * plan.block_outputs, threads,
           [&](int64_t i, float* scratch) {
             const int64_t group = i / output_blocks * block_groups, output = i % output_blocks * plan.block_outputs;
             multiply_block(job, plan, group, std::min(block_groups, groups - group), output, scratch);
           });
}

}  // namespace dlmfast
