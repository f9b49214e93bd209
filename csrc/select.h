// The one-step policies: which masked positions of a block take their token. See docs/policies.md.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace dlmfast {

using Positions = std::vector<int>;

// The scores of one block. A position is masked if its token is not negative.
struct Block {
  int length;
  const int64_t* token;
  const float* confidence;
  const float* margin;
  const float* entropy;
  const float* log_odds;

  Positions masked() const;
  // The order of confidence: by log-odds, which do not saturate, then leftmost first.
  bool before(int a, int b) const { return log_odds[a] > log_odds[b] || (log_odds[a] == log_odds[b] && a < b); }
  // `among` must not be empty.
  int top1(const Positions& among) const;
};

struct Rule {
  enum Kind { topk, threshold, factor, entropy_bound, margin } kind;
  float limit;  // k, threshold, factor, gamma or margin
  float sure;   // `margin` only

  // Throws std::invalid_argument for an unknown name.
  static Kind kind_named(const std::string& name);
};

// The positions in `among` that the rule picks; possibly none.
Positions apply(const Rule& rule, const Block& block, Positions among);

// The same, with the top-1 where the rule picks nothing.
Positions select(const Rule& rule, const Block& block, const Positions& among);

}  // namespace dlmfast
