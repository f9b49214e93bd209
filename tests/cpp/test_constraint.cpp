// The constraint kernels, against brute force. A server's client chooses their automaton and classes, so the inputs
// include every degenerate one that constraint_binding.h lets through.
#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>

#include "constraint.h"
#include "support.h"

using namespace dlmfast;

namespace {

using Ints = std::vector<int32_t>;

// A copy without spare capacity, in which a read past the end would go unseen.
Ints exact(const Ints& values) { return Ints(values.begin(), values.end()); }

long double log_add(long double a, long double b) {
  return std::min(a, b) == -INFINITY ? std::max(a, b) : std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

bool near(long double a, long double b, double tolerance) { return a == b || std::abs(a - b) <= tolerance; }

// The next state for each state and class, or -1.
using Table = std::vector<Ints>;

struct Automaton {
  Automaton(const Table& table, const Ints& finishes) : table(table), finishing(new bool[table.size()]) {
    std::copy(finishes.begin(), finishes.end(), finishing.get());
    for (const Ints& row : table) {
      for (size_t each = 0; each < row.size(); each++)
        if (row[each] >= 0) edge_class.push_back(each), target.push_back(row[each]);
      first_edge.push_back(target.size());
    }
    first_edge = exact(first_edge), edge_class = exact(edge_class), target = exact(target);
  }

  int32_t states() const { return table.size(); }
  int32_t classes() const { return table[0].size(); }
  Graph graph() const { return {states(), first_edge.data(), edge_class.data(), target.data()}; }

  Paths paths(int32_t start, const std::vector<double>& weights) const {
    return {graph(),   start,         finishing.get(), static_cast<int64_t>(weights.size()) / classes(),
            classes(), weights.data()};
  }

  Table table;
  std::unique_ptr<bool[]> finishing;
  Ints first_edge{0}, edge_class, target;
};

// Some have no edge, no finishing state, or states that nothing reaches.
Automaton random_automaton() {
  const int states = 1 + rng() % 5, classes = 1 + rng() % 4;
  const double density = rng() % 6 / 4.0;
  Table table(states, Ints(classes));
  for (Ints& row : table)
    for (int32_t& next : row) next = uniform() < density ? static_cast<int32_t>(rng() % states) : -1;
  Ints finishes(states);
  for (int32_t& each : finishes) each = rng() % 3 > 0;
  return {table, finishes};
}

void test_walk(const Automaton& automaton) {
  const int32_t foreign[] = {-1, automaton.classes(), INT32_MIN, INT32_MAX};
  Ints classes(rng() % 6);
  int32_t state = 0;
  for (int32_t& each : classes) {
    const bool known = rng() % 12;
    each = known ? static_cast<int32_t>(rng() % automaton.classes()) : foreign[rng() % 4];
    state = known && state >= 0 ? automaton.table[state][each] : -1;
  }
  CHECK(walk(automaton.graph(), classes.data(), classes.size()) == state);
}

struct Path {
  Ints classes;
  Ints edges;  // each as state * classes + class, which is the order of the graph's edges
  long double weight = 0;
};

// Tries every sequence of classes, and keeps those that finish and weigh more than 0.
std::vector<Path> all_paths(const Automaton& automaton, const Paths& paths) {
  std::vector<Path> found;
  for (int code = 0; code < std::pow(paths.classes, paths.positions); code++) {
    Path path;
    int32_t state = paths.start;
    for (int i = 0, digits = code; i < paths.positions && state >= 0; i++, digits /= paths.classes) {
      const int32_t each = digits % paths.classes;
      path.classes.push_back(each), path.edges.push_back(state * paths.classes + each);
      path.weight += paths.weights[i * paths.classes + each];
      state = automaton.table[state][each];
    }
    if (state >= 0 && paths.finishing[state] && path.weight > -INFINITY) found.push_back(path);
  }
  return found;
}

const Path* find(const std::vector<Path>& all, const Ints& classes) {
  const auto found = std::find_if(all.begin(), all.end(), [&](const Path& path) { return path.classes == classes; });
  return found == all.end() ? nullptr : &*found;
}

// A tolerance of 0 is for sums without rounding. Then the earliest edges must win a tie, from the last position back.
void test_best_path(const Paths& paths, const std::vector<Path>& all, double tolerance) {
  Ints classes(paths.positions);
  CHECK(best_path(paths, classes.data()) == !all.empty());
  if (all.empty()) return;
  const Path& best = *std::min_element(all.begin(), all.end(), [](const Path& a, const Path& b) {
    if (a.weight != b.weight) return a.weight > b.weight;
    return std::lexicographical_compare(a.edges.rbegin(), a.edges.rend(), b.edges.rbegin(), b.edges.rend());
  });
  const Path* chosen = find(all, classes);
  CHECK(chosen && (tolerance ? near(chosen->weight, best.weight, tolerance) : chosen == &best));
}

// Among the paths that end as the drawn one does, each number must fall in the share of the edge that it drew.
void test_draw_path(const Paths& paths, const std::vector<Path>& all, double tolerance) {
  const double ends[] = {0, 1 - 0x1p-53}, outside[] = {-1, 1, INFINITY, NAN};
  std::vector<double> numbers(paths.positions), left(paths.positions);
  for (double& number : numbers) number = rng() % 4 ? uniform() : rng() % 4 ? ends[rng() % 2] : outside[rng() % 4];
  Ints classes(paths.positions);
  CHECK(draw_path(paths, numbers.data(), classes.data(), left.data()) == !all.empty());
  if (all.empty()) return;
  const Path* drawn = find(all, classes);
  CHECK(drawn);
  for (int i = 0; drawn && i < paths.positions; i++) {
    if (!(numbers[i] >= 0 && numbers[i] < 1)) continue;
    long double earlier = -INFINITY, own = -INFINITY, total = -INFINITY;
    for (const Path& path : all) {
      if (!std::equal(path.edges.begin() + i + 1, path.edges.end(), drawn->edges.begin() + i + 1)) continue;
      total = log_add(total, path.weight);
      if (path.edges[i] < drawn->edges[i]) earlier = log_add(earlier, path.weight);
      if (path.edges[i] == drawn->edges[i]) own = log_add(own, path.weight);
    }
    CHECK(left[i] >= 0 && left[i] < 1);
    CHECK(near(std::exp(earlier - total) + left[i] * std::exp(own - total), numbers[i], tolerance));
  }
}

// The classes need not form a path, or even exist.
void test_class_odds(const Paths& paths, const std::vector<Path>& all, double tolerance) {
  Ints classes(paths.positions);
  for (int32_t& each : classes) each = static_cast<int32_t>(rng() % (paths.classes + 2)) - 1;
  if (!all.empty() && rng() % 4) classes = all[rng() % all.size()].classes;
  std::vector<double> odds(paths.positions);
  class_odds(paths, classes.data(), odds.data());
  for (int i = 0; i < paths.positions; i++) {
    long double own = -INFINITY, others = -INFINITY;
    for (const Path& path : all) {
      long double& sum = path.classes[i] == classes[i] ? own : others;
      sum = log_add(sum, path.weight);
    }
    CHECK(all.empty() ? std::isnan(odds[i]) : near(odds[i], own - others, tolerance));
  }
}

// Weights lie within `size` of 0. Whole ones are 0 or at either end, so many paths tie.
void test_paths(const Automaton& automaton, double size, bool whole) {
  const double ruled_out = rng() % 10 ? rng() % 3 / 8.0 : 1;
  std::vector<double> weights((1 + rng() % 5) * automaton.classes());
  for (double& weight : weights)
    weight = uniform() < ruled_out ? -INFINITY : size * (whole ? rng() % 3 - 1.0 : 2 * uniform() - 1);
  const Paths paths = automaton.paths(rng() % automaton.states(), weights);
  const std::vector<Path> all = all_paths(automaton, paths);
  const double tolerance = 1e-12 + 4e-15 * size;
  test_best_path(paths, all, whole ? 0 : tolerance);
  test_draw_path(paths, all, tolerance);
  test_class_odds(paths, all, tolerance);
}

// With a width that holds every count, the path is the heaviest that obeys the counter. With less, it still obeys.
void test_counter(const Automaton& automaton) {
  const size_t edges = automaton.target.size();
  Ints most(edges), added(edges), kept(edges), allowance(automaton.states()), edge_of(automaton.states() * 4);
  for (size_t edge = 0; edge < edges; edge++)
    most[edge] = rng() % 4 ? rng() % 8 : kMaxCount, added[edge] = rng() % 4, kept[edge] = rng() % 4 > 0;
  for (int32_t state = 0; state < automaton.states(); state++) {
    allowance[state] = automaton.finishing[state] ? rng() % 12 : -1;
    for (int32_t edge = automaton.first_edge[state]; edge < automaton.first_edge[state + 1]; edge++)
      edge_of[state * automaton.classes() + automaton.edge_class[edge]] = edge;
  }
  std::vector<double> weights((1 + rng() % 5) * automaton.classes());
  for (double& weight : weights) weight = rng() % 8 ? uniform() : -INFINITY;
  const Paths paths = automaton.paths(0, weights);
  const Counter counter{most.data(), added.data(), kept.data()};
  std::vector<Path> obeying;
  long double heaviest = -INFINITY;
  for (const Path& path : all_paths(automaton, paths)) {
    int32_t state = 0, count = 0;
    for (size_t i = 0; i < path.edges.size() && state >= 0; i++) {
      const int32_t edge = edge_of[path.edges[i]];
      state = count > most[edge] ? -1 : automaton.target[edge];
      count = added[edge] + kept[edge] * count;
    }
    const Counted end = walk_counting(paths.graph, counter, path.classes.data(), paths.positions);
    CHECK(end.state == state && (state < 0 || end.count == count));
    if (state >= 0 && count <= allowance[state]) obeying.push_back(path), heaviest = std::max(heaviest, path.weight);
  }
  for (int width : {2, 20}) {
    Ints classes(paths.positions);
    CHECK(best_counting_path(paths, counter, 0, allowance.data(), width, classes.data()) == !obeying.empty());
    const Path* chosen = find(obeying, classes);
    CHECK(obeying.empty() || (chosen && (width == 2 || near(chosen->weight, heaviest, 1e-12))));
  }
}

// As many positions as the binding takes, at the extreme weights. Class 0 leads to the heaviest path, and class 1 to
// the lightest; class 2 weighs 0 and would cross from one to the other.
void test_the_longest_paths(bool heavy_finishes) {
  constexpr int kPositions = 1 << 17;
  const Automaton automaton({{1, 2, -1}, {1, -1, 2}, {-1, 2, 1}}, {false, heavy_finishes, true});
  std::vector<double> weights(3 * kPositions), numbers(kPositions, 0.5), out(kPositions);
  for (int i = 0; i < 3 * kPositions; i++) weights[i] = i % 3 == 2 ? -INFINITY : i % 3 ? -kMaxLogWeight : kMaxLogWeight;
  const Paths paths = automaton.paths(0, weights);
  const Ints expected(kPositions, heavy_finishes ? 0 : 1);
  Ints best(kPositions, -1), drawn(kPositions, -1);
  CHECK(best_path(paths, best.data()) && best == expected);
  CHECK(draw_path(paths, numbers.data(), drawn.data(), out.data()) && drawn == expected);
  class_odds(paths, expected.data(), out.data());
  const double odds = heavy_finishes ? 2 * kMaxLogWeight * kPositions : INFINITY;
  CHECK(std::all_of(out.begin(), out.end(), [&](double each) { return near(each, odds, 1e6); }));
}

// 3^positions paths of equal weight, far more than a double can count.
void test_countless_paths() {
  constexpr int kPositions = 5000;
  const Automaton automaton({{0, 0, 0}}, {true});
  const std::vector<double> weights(3 * kPositions, 0.69), numbers(kPositions, 0.5);
  const Paths paths = automaton.paths(0, weights);
  Ints drawn(kPositions);
  std::vector<double> odds(kPositions);
  CHECK(draw_path(paths, numbers.data(), drawn.data(), odds.data()) && drawn == Ints(kPositions, 1));
  class_odds(paths, drawn.data(), odds.data());
  CHECK(std::all_of(odds.begin(), odds.end(), [](double each) { return near(each, std::log(0.5), 1e-9); }));
}

// Each token's class, or -1. With `dominant`, that class is read in place, whatever its size.
struct Classes {
  Classes(const Ints& of_token, int32_t count, int32_t dominant)
      : of_token(of_token), count(count), dominant(dominant), first_member(count + 1) {
    for (int32_t id = 0; id < static_cast<int32_t>(of_token.size()); id++) {
      if (of_token[id] >= 0) members.push_back(id), first_member[of_token[id] + 1]++;
      if (dominant >= 0 && of_token[id] != dominant) skipped.push_back(id);
    }
    std::partial_sum(first_member.begin(), first_member.end(), first_member.begin());
    std::stable_sort(members.begin(), members.end(), [&](int32_t a, int32_t b) { return of_token[a] < of_token[b]; });
    members = exact(members), skipped = exact(skipped);
  }

  Ints of_token;
  int32_t count, dominant;
  Ints members, first_member, skipped;
};

// Class 0 gets a token with the chance `share`. The other tokens go to any class, or to none.
Classes random_classes(int vocab, int32_t count, double share, int32_t dominant) {
  Ints of_token(vocab);
  for (int32_t& each : of_token) each = uniform() < share ? 0 : static_cast<int32_t>(rng() % (count + 1)) - 1;
  return {of_token, count, dominant};
}

struct ClassScores {
  std::vector<float> best, rest;
  Ints token;
  std::vector<float> plain_rest{};
  Ints drawn{};  // for each row, from the class whose number is the row's, by the point 0.5
};

using Rows = std::vector<std::vector<float> >;

ClassScores score(const Classes& classes, const Rows& rows, Dtype dtype, float scale, const std::string& target,
                  int threads) {
  const size_t size = rows.size() * classes.count;
  ClassScores out{std::vector<float>(size, NAN), std::vector<float>(size, NAN), Ints(size, INT32_MIN)};
  ClassJob job{};
  std::vector<std::vector<char> > stored;
  for (const std::vector<float>& row : rows) stored.push_back(encode(row, dtype));
  for (const std::vector<char>& row : stored) job.rows.push_back(row.data());
  job.dtype = dtype, job.scale = scale, job.classes = classes.count, job.extent = classes.of_token.size();
  job.members = classes.members.data(), job.first_member = classes.first_member.data();
  job.dominant = classes.dominant, job.skipped = classes.skipped.data(), job.skipped_count = classes.skipped.size();
  job.best = out.best.data(), job.rest = out.rest.data(), job.token = out.token.data();
  out.plain_rest.resize(size), out.drawn.resize(rows.size());
  job.plain_rest = out.plain_rest.data();
  score_classes(job, target, threads);
  std::vector<ClassDraw> draws;
  for (size_t row = 0; row < rows.size(); row++) {
    const int32_t which = row % classes.count;
    draws.push_back({which, out.best[row * classes.count + which], 0.5});
  }
  job.token = out.drawn.data();
  draw_in_classes(job, draws.data(), target, threads);
  for (size_t row = 0; row < rows.size(); row++)
    CHECK(out.drawn[row] == -1 || classes.of_token.at(out.drawn[row]) == draws[row].which);
  return out;
}

ClassScores define(const Classes& classes, const Rows& rows, float scale) {
  ClassScores out;
  for (const std::vector<float>& row : rows) {
    for (int32_t each = 0; each < classes.count; each++) {
      const auto first = classes.members.begin() + classes.first_member[each];
      const auto last = classes.members.begin() + classes.first_member[each + 1];
      float best = -INFINITY;
      int32_t token = -1;
      for (auto id = first; id != last; id++)
        if (row[*id] > best) best = row[token = *id];
      long double rest = -INFINITY;
      for (auto id = first; id != last; id++)
        if (*id != token && token >= 0) rest = log_add(rest, (double{row[*id]} - best) * scale);
      out.best.push_back(best), out.rest.push_back(rest), out.token.push_back(token);
    }
  }
  return out;
}

// Random logits with many ties; mostly -inf; all -inf; all equal; and ascending, so that the best keeps changing.
Rows random_rows(int count, int vocab) {
  Rows rows(count, std::vector<float>(vocab));
  for (int row = 0; row < count; row++) {
    for (int id = 0; id < vocab; id++) {
      const float random = (static_cast<int>(rng() % 241) - 120) / 8.0f;
      const float kinds[] = {random, rng() % 50 ? -INFINITY : random, -INFINITY, -3, (id * 240 / vocab - 120) / 8.0f};
      rows[row][id] = kinds[row % 5];
    }
  }
  return rows;
}

void test_score_classes(const Classes& classes, int count, float scale) {
  const Rows rows = random_rows(count, classes.of_token.size());
  const ClassScores expected = define(classes, rows, scale), plain = define(classes, rows, 1);
  const auto close = [](float a, float b) { return near(a, b, std::isinf(b) ? 0 : 1e-5 * (1 + std::abs(b))); };
  for (const std::string& target : simd_targets()) {
    for (Dtype dtype : {Dtype::fp32, Dtype::fp16, Dtype::bf16}) {
      const ClassScores out = score(classes, rows, dtype, scale, target, 3);
      CHECK(out.best == expected.best && out.token == expected.token);
      CHECK(std::equal(out.rest.begin(), out.rest.end(), expected.rest.begin(), close));
      CHECK(std::equal(out.plain_rest.begin(), out.plain_rest.end(), plain.rest.begin(), close));
      for (int row = 0; row < count; row++)
        CHECK((out.drawn[row] < 0) == (expected.token[row * classes.count + row % classes.count] < 0));
    }
  }
}

// The scores of a row with NaN or +inf mean nothing, but its tokens are used as indices, so they must be in their
// class.
void test_bad_logits(const Classes& classes) {
  Rows rows = random_rows(6, classes.of_token.size());
  for (size_t row = 0; row < rows.size(); row++)
    for (float& logit : rows[row])
      if (row < 2 || rng() % 20 == 0) logit = row % 2 ? NAN : INFINITY;
  for (const std::string& target : simd_targets()) {
    for (Dtype dtype : {Dtype::fp32, Dtype::fp16, Dtype::bf16}) {
      const Ints tokens = score(classes, rows, dtype, 1, target, 1).token;
      bool in_class = true;
      for (size_t at = 0; at < tokens.size(); at++)
        in_class &= tokens[at] == -1 || classes.of_token.at(tokens[at]) == static_cast<int32_t>(at % classes.count);
      CHECK(in_class);
    }
  }
}

}  // namespace

int main() {
  for (int trial = 0; trial < 1500; trial++) {
    const Automaton automaton = random_automaton();
    test_walk(automaton);
    test_counter(automaton);
    // Paths differ by a little, by more than a double's range, and by as much as the binding allows.
    for (double size : {2.0, 2000.0, kMaxLogWeight}) test_paths(automaton, size, trial % 2);
  }
  for (bool heavy_finishes : {false, true}) test_the_longest_paths(heavy_finishes);
  test_countless_paths();

  const float scales[] = {1, 0.3f, 40, 1e-30f, 1e30f};
  int trial = 0;
  for (int vocab : {0, 1, 2, kGroup - 1, kGroup, kGroup + 1, kChunk, kChunk + 1, 2 * kChunk + 3}) {
    for (int32_t dominant : {-1, 0}) {
      // One class of everything; one of most tokens; a few alike; and mostly classes of one token or none.
      for (const auto& [count, share] : {std::pair{1, 1.0}, {3, 0.9}, {4, 0.0}, {vocab + 1, 0.0}}) {
        const Classes classes = random_classes(vocab, count, share, dominant);
        test_score_classes(classes, 5, scales[trial++ % 5]);
        test_bad_logits(classes);
      }
    }
  }
  test_score_classes({Ints(100, -1), 1, -1}, 5, 1);              // no token has a class
  test_score_classes(random_classes(100, 3, 0.9, 0), 0, 1);      // no rows
  test_score_classes(random_classes(kChunk, 3, 0.9, 0), 40, 1);  // enough work for threads
  return report("constraints");
}
