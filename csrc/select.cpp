#include "select.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace dlmfast {
namespace {

// From Fast-dLLM's rule as the DiCo release runs it.
constexpr float kFactorSlack = 1e-6f;

template <class Test>
Positions passing(Positions among, Test test) {
  among.erase(std::remove_if(among.begin(), among.end(), [&](int p) { return !test(p); }), among.end());
  return among;
}

}  // namespace

Positions Block::masked() const {
  Positions found;
  // A NaN would break the strict order that std::sort relies on to stay in bounds.
  for (int p = 0; p < length; p++)
    if (token[p] >= 0 && !std::isnan(log_odds[p])) found.push_back(p);
  return found;
}

int Block::top1(const Positions& among) const {
  return *std::min_element(among.begin(), among.end(), [&](int a, int b) { return before(a, b); });
}

Rule::Kind Rule::kind_named(const std::string& name) {
  if (name == "topk") return topk;
  if (name == "threshold") return threshold;
  if (name == "factor") return factor;
  if (name == "entropy_bound") return entropy_bound;
  if (name == "margin") return margin;
  throw std::invalid_argument("unknown rule '" + name + "'");
}

Positions apply(const Rule& rule, const Block& block, Positions among) {
  if (rule.kind == Rule::threshold) return passing(among, [&](int p) { return block.confidence[p] > rule.limit; });
  if (rule.kind == Rule::margin)
    return passing(among, [&](int p) { return block.margin[p] > rule.limit || block.confidence[p] > rule.sure; });

  // The other rules take the n most confident, for the largest n that passes.
  std::sort(among.begin(), among.end(), [&](int a, int b) { return block.before(a, b); });
  size_t count = 0;
  double entropy_sum = 0, entropy_max = 0;
  for (size_t n = 1; n <= among.size(); n++) {
    const int p = among[n - 1];
    entropy_sum += block.entropy[p];
    entropy_max = std::max<double>(entropy_max, block.entropy[p]);
    const float cost = rule.kind == Rule::topk     ? static_cast<float>(n)
                       : rule.kind == Rule::factor ? (n + 1) * (1 - block.confidence[p] + kFactorSlack)
                                                   : static_cast<float>(entropy_sum - entropy_max);
    if (cost <= rule.limit) count = n;
  }
  among.resize(count);
  return among;
}

Positions select(const Rule& rule, const Block& block, const Positions& among) {
  Positions picks = apply(rule, block, among);
  if (picks.empty() && !among.empty()) picks.push_back(block.top1(among));
  return picks;
}

}  // namespace dlmfast
