// DiCo (arXiv 2602.23792) as a state machine for one row. dlmfast/sampling/policies/dico.py is the readable reference.
#pragma once

#include <cstdint>
#include <vector>

#include "select.h"

namespace dlmfast {

struct DicoParams {
  enum Guidance { exponential, linear, none };

  int seeds = 4;
  Rule rule = {Rule::factor, 1.0f, 1.0f};
  Guidance guidance = exponential;
  double alpha = 0.5, beta = 0.05;
  bool regular_seeding = false;
  float seed_threshold = 0.3f, low = 0.6f, sure = 0.98f;
  int tolerance = 2, divide_steps = 10;
  double gate = 0.8;
  float margin = 3.0f;
};

// The whole answer, before this call.
struct Progress {
  int64_t gen_length, unmasked, steps;
};

class Dico {
 public:
  struct Zone {
    int first, last;
    int length() const { return last - first + 1; }
  };
  using Zones = std::vector<Zone>;
  struct Outcome {
    Positions picks;
    int64_t steps = 0;
    const char* phase = "";  // of the step that committed
    Zones zones;             // that it grew from its seeds, or that it conquered
  };

  explicit Dico(const DicoParams& params) : params_(params) {}

  // Takes steps on these scores until one commits, so idle steps need no new ones. If that fills the block, it
  // also takes the block's remaining idle steps, and the next call starts a new block.
  // Throws std::invalid_argument if the length changes inside a block.
  Outcome advance(const Block& block, Progress progress);

 private:
  enum class Phase { new_block, new_round, divide, conquer, finalize };

  void start_round(const Progress& progress);
  Positions divide(const Block& block, const Progress& progress, Zones& grown);
  Positions conquer(const Block& block);
  void end_divide();

  std::vector<double> guided(const Block& block, const Progress& progress) const;
  Positions soft_nms_seeds(const Block& block, const std::vector<double>& g, int count);
  Positions regular_seeds(const Block& block, const std::vector<double>& g, int count) const;

  template <class Test>
  Zone grow(Zone zone, int left_limit, int right_limit, Test passes) const;
  static Zones merge(Zones zones);
  Zones trim(const Zones& zones) const;
  Positions masked_in(Zone zone) const;
  template <class Value>
  double mean_in_zones(const Value* values) const;
  void commit(const Positions& picks);

  DicoParams params_;
  Phase phase_ = Phase::new_block;
  int length_ = 0, masks_left_ = 0;
  int64_t rounds_left_ = 0, divide_left_ = 0;
  int stalls_ = 0;
  std::vector<char> masked_;
  Zones zones_;
  std::vector<double> suppression_;  // soft NMS's factor by distance; it depends on the block's length alone
};

}  // namespace dlmfast
