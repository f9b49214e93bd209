#include "dico.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>

namespace dlmfast {
namespace {

// The highest of values[first, end). Equal values fall back on the order of confidence.
int best_of(const Block& block, const std::vector<double>& values, int first, int end) {
  int best = first;
  for (int p = first + 1; p < end; p++)
    if (values[p] > values[best] || (values[p] == values[best] && block.before(p, best))) best = p;
  return best;
}

}  // namespace

Dico::Outcome Dico::advance(const Block& block, Progress progress) {
  if (phase_ == Phase::new_block) {
    length_ = block.length;
    const double rounds = std::floor(length_ * params_.gate);
    rounds_left_ = rounds > 0 ? static_cast<int64_t>(std::min<double>(rounds, length_)) : 0;
    phase_ = Phase::new_round;
  }
  if (block.length != length_) throw std::invalid_argument("the block's length changed before it was full");
  const Positions masked = block.masked();
  masked_.assign(length_, 0);
  for (int p : masked) masked_[p] = 1;
  masks_left_ = static_cast<int>(masked.size());

  Outcome outcome;
  while (outcome.picks.empty() || masks_left_ == 0) {
    if (phase_ == Phase::new_round) start_round(progress);
    if (phase_ == Phase::finalize && masks_left_ == 0) {
      phase_ = Phase::new_block;
      break;
    }
    Outcome step{{}, outcome.steps, "finalize", {}};
    if (phase_ == Phase::divide) {
      step.phase = "divide";
      step.picks = divide(block, progress, step.zones);
    } else if (phase_ == Phase::conquer) {
      step.phase = "conquer";
      step.zones = zones_;
      step.picks = conquer(block);
    } else {
      step.picks = select({Rule::margin, params_.margin, params_.sure}, block, masked);
      commit(step.picks);
    }
    if (!step.picks.empty()) outcome = std::move(step);
    outcome.steps++;
    progress.steps++;
  }
  return outcome;
}

void Dico::start_round(const Progress& progress) {
  divide_left_ = std::min<int64_t>(params_.divide_steps, progress.gen_length - progress.steps);
  phase_ = rounds_left_ > 0 && divide_left_ > 0 ? Phase::divide : Phase::finalize;
  rounds_left_--;
  stalls_ = 0;
  zones_.clear();
}

Positions Dico::divide(const Block& block, const Progress& progress, Zones& grown) {
  const int count = std::min(params_.seeds, masks_left_);
  Positions seeds;
  std::vector<double> g;
  if (count > 0) {
    g = guided(block, progress);
    seeds = params_.regular_seeding ? regular_seeds(block, g, count) : soft_nms_seeds(block, g, count);
  }
  if (seeds.empty()) {
    end_divide();
    return seeds;
  }

  bool advanced = false;
  grown = zones_;
  for (int seed : seeds) {
    const auto holder =
        std::find_if(zones_.begin(), zones_.end(), [&](Zone z) { return z.first <= seed && seed <= z.last; });
    advanced |= holder == zones_.end();
    const Zone from = holder == zones_.end() ? Zone{seed, seed} : *holder;
    grown.push_back(grow(from, 0, length_ - 1, [&](int p) { return g[p] >= params_.seed_threshold; }));
  }
  grown = merge(grown);
  advanced |= grown.size() != zones_.size();
  for (size_t z = 0; !advanced && z < grown.size(); z++)
    advanced = 10.0 * grown[z].length() >= 11.0 * zones_[z].length();
  zones_ = grown;
  commit(seeds);

  stalls_ = advanced ? 0 : stalls_ + 1;
  if (--divide_left_ == 0 || stalls_ == 2 || mean_in_zones(g.data()) >= params_.low) end_divide();
  return seeds;
}

void Dico::end_divide() {
  zones_ = trim(zones_);
  phase_ = zones_.empty() ? Phase::finalize : Phase::conquer;
}

Positions Dico::conquer(const Block& block) {
  const std::vector<char> was_masked = masked_;
  const Positions all = masked_in({0, length_ - 1});
  Positions picks;
  for (Zone zone : zones_)
    for (int p : apply(params_.rule, block, masked_in(zone))) picks.push_back(p);
  if (picks.empty() && !all.empty()) {
    const int top = block.top1(all);
    if (block.confidence[top] >= params_.low) picks.push_back(top);
  }
  commit(picks);
  const Positions sure = apply({Rule::threshold, params_.sure, 0}, block, masked_in({0, length_ - 1}));
  commit(sure);
  picks.insert(picks.end(), sure.begin(), sure.end());

  Zones grown;
  for (size_t z = 0; z < zones_.size(); z++) {
    // The right limit is one short of the natural one, as in the code behind the published results.
    const int left = z > 0 ? zones_[z - 1].last + 1 : 0;
    const int right = (z + 1 < zones_.size() ? zones_[z + 1].first : length_) - 2;
    grown.push_back(
        grow(zones_[z], left, right, [&](int p) { return was_masked[p] && block.confidence[p] > params_.low; }));
  }
  zones_ = merge(trim(grown));

  // With no pick every confidence is under `low`, and so is their mean. Saying so keeps scores that
  // contradict their own order from looping here for ever.
  if (picks.empty() || zones_.empty() || mean_in_zones(block.confidence) < params_.low)
    phase_ = static_cast<double>(masks_left_) / length_ < 1 - params_.gate ? Phase::finalize : Phase::new_round;
  return picks;
}

std::vector<double> Dico::guided(const Block& block, const Progress& progress) const {
  const int first = static_cast<int>(std::find(masked_.begin(), masked_.end(), 1) - masked_.begin());
  const int span = length_ - first;
  const double share = static_cast<double>(progress.unmasked) / progress.gen_length;
  const double floor = std::min(1.0, params_.beta + params_.alpha * share);
  std::vector<double> g(length_, -INFINITY);
  for (int p = first; p < length_; p++) {
    if (!masked_[p]) continue;
    const double along = span > 1 ? static_cast<double>(p - first) / (span - 1) : 0;
    const double weight = params_.guidance == DicoParams::exponential ? std::pow(floor, along)
                          : params_.guidance == DicoParams::linear    ? 1 + (floor - 1) * along
                                                                      : 1;
    g[p] = block.confidence[p] * weight;
  }
  return g;
}

Positions Dico::soft_nms_seeds(const Block& block, const std::vector<double>& g, int count) {
  if (static_cast<int>(suppression_.size()) != length_) {
    suppression_.resize(length_);
    for (int d = 0; d < length_; d++) {
      const double scaled = d / (length_ / 3.0);
      suppression_[d] = 1 - std::exp(-scaled * scaled);
    }
  }
  std::vector<double> s(length_);
  for (int p = 0; p < length_; p++) s[p] = masked_[p] ? g[p] : 0;
  Positions seeds;
  while (static_cast<int>(seeds.size()) < count) {
    const int p = best_of(block, s, 0, length_);
    if (!(s[p] > 0) || g[p] < params_.seed_threshold) break;
    seeds.push_back(p);
    for (int q = 0; q < length_; q++) s[q] *= suppression_[std::abs(q - p)];
  }
  return seeds;
}

Positions Dico::regular_seeds(const Block& block, const std::vector<double>& g, int count) const {
  const auto cut = [&](int64_t part) { return static_cast<int>(part * length_ / count); };
  Positions seeds;
  for (int part = 0; part < count; part++) {
    const int p = best_of(block, g, cut(part), cut(part + 1));
    if (g[p] > params_.seed_threshold) seeds.push_back(p);
  }
  return seeds;
}

template <class Test>
Dico::Zone Dico::grow(Zone zone, int left_limit, int right_limit, Test passes) const {
  for (int p = zone.first - 1; p >= left_limit && zone.first - p - 1 <= params_.tolerance; p--)
    if (passes(p)) zone.first = p;
  for (int p = zone.last + 1; p <= right_limit && p - zone.last - 1 <= params_.tolerance; p++)
    if (passes(p)) zone.last = p;
  return zone;
}

Dico::Zones Dico::merge(Zones zones) {
  std::sort(zones.begin(), zones.end(), [](Zone a, Zone b) { return a.first < b.first; });
  Zones merged;
  for (Zone zone : zones) {
    if (!merged.empty() && zone.first <= merged.back().last + 1)
      merged.back().last = std::max(merged.back().last, zone.last);
    else
      merged.push_back(zone);
  }
  return merged;
}

Dico::Zones Dico::trim(const Zones& zones) const {
  Zones kept;
  for (Zone zone : zones) {
    while (zone.first <= zone.last && !masked_[zone.first]) zone.first++;
    while (zone.first <= zone.last && !masked_[zone.last]) zone.last--;
    if (zone.first <= zone.last) kept.push_back(zone);
  }
  return kept;
}

Positions Dico::masked_in(Zone zone) const {
  Positions found;
  for (int p = zone.first; p <= zone.last; p++)
    if (masked_[p]) found.push_back(p);
  return found;
}

template <class Value>
double Dico::mean_in_zones(const Value* values) const {
  double sum = 0;
  int count = 0;
  for (Zone zone : zones_)
    for (int p = zone.first; p <= zone.last; p++)
      if (masked_[p]) sum += values[p], count++;
  return count ? sum / count : 0;
}

void Dico::commit(const Positions& picks) {
  for (int p : picks) {
    masks_left_ -= masked_[p];
    masked_[p] = 0;
  }
}

}  // namespace dlmfast
