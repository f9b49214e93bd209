#include <algorithm>
#include <cmath>
#include <numeric>
#include <tuple>

#include "constraint.h"

namespace dlmfast {
namespace {

// The last edge of a path, and where the step before it stands in the previous position's list.
struct Step {
  int32_t edge, previous;
};

struct Offer {
  int64_t count;
  double weight;
  Step step;
};

// The paths that reach one state: the heaviest for each count.
class Offers {
 public:
  void add(const Offer& offer) {
    if (offer.count >= static_cast<int64_t>(slot_.size())) slot_.resize(offer.count + 1, -1);
    int32_t& slot = slot_[offer.count];
    if (slot < 0) {
      slot = static_cast<int32_t>(offers_.size());
      offers_.push_back(offer);
    } else if (offer.weight > offers_[slot].weight) {
      offers_[slot] = offer;
    }
  }

  // Moves out up to `width` of those that are heavier than all of a lower count, by ascending count.
  void move_front(int64_t width, std::vector<Offer>& out) {
    std::sort(offers_.begin(), offers_.end(), [](const Offer& a, const Offer& b) { return a.count < b.count; });
    int64_t size = 0;
    for (const Offer& offer : offers_) {
      slot_[offer.count] = -1;
      if (!size || offer.weight > offers_[size - 1].weight) offers_[size++] = offer;
    }
    for (int64_t i = 0; i < std::min(size, width); i++)
      out.push_back(offers_[size > width ? i * (size - 1) / (width - 1) : i]);
    offers_.clear();
  }

 private:
  std::vector<int32_t> slot_;  // by count
  std::vector<Offer> offers_;
};

// The edges by their target, then by their source, then by what they add.
struct Entering {
  struct Edge {
    int32_t index, source, edge_class, most, added, kept;
  };

  Entering(const Graph& graph, const Counter& counter)
      : first(graph.states + 1), edges(graph.first_edge[graph.states]) {
    for (size_t edge = 0; edge < edges.size(); edge++) first[graph.target[edge] + 1]++;
    std::partial_sum(first.begin(), first.end(), first.begin());
    std::vector<int32_t> next = first;
    for (int32_t state = 0; state < graph.states; state++)
      for (int32_t e = graph.first_edge[state]; e < graph.first_edge[state + 1]; e++)
        edges[next[graph.target[e]]++] = {
            e, state, graph.edge_class[e], counter.most[e], counter.added[e], counter.kept[e]};
    const auto order = [](const Edge& a, const Edge& b) {
      return std::tie(a.source, a.kept, a.added, a.index) < std::tie(b.source, b.kept, b.added, b.index);
    };
    for (int32_t state = 0; state < graph.states; state++)
      std::sort(edges.begin() + first[state], edges.begin() + first[state + 1], order);
  }

  std::vector<int32_t> first;
  std::vector<Edge> edges;
};

}  // namespace

Counted walk_counting(const Graph& graph, const Counter& counter, const int32_t* classes, int64_t length) {
  Counted at{0, 0};
  for (int64_t i = 0; i < length; i++) {
    const int32_t edge = find_edge(graph, at.state, classes[i]);
    if (edge < 0 || at.count > counter.most[edge]) return {-1, 0};
    at = {graph.target[edge], counter.added[edge] + (counter.kept[edge] ? at.count : 0)};
  }
  return at;
}

bool best_counting_path(const Paths& paths, const Counter& counter, int32_t count, const int32_t* allowance,
                        int64_t width, int32_t* path) {
  const Graph& graph = paths.graph;
  const Entering entering(graph, counter);
  // The paths to state s are those of `here` from first[s] up to first[s + 1]. Their counts and weights ascend.
  std::vector<Offer> here{{count, 0, {-1, -1}}}, next;
  std::vector<int32_t> first(graph.states + 1), next_first(graph.states + 1);
  std::fill(first.begin() + paths.start + 1, first.end(), 1);
  std::vector<std::vector<Step> > steps(paths.positions);
  Offers offers;
  for (int64_t i = 0; i < paths.positions; i++) {
    const double* weights = paths.weights + i * paths.classes;
    next.clear();
    for (int32_t state = 0; state < graph.states; state++) {
      const Entering::Edge* taken = nullptr;
      for (int32_t at = entering.first[state]; at < entering.first[state + 1]; at++) {
        const Entering::Edge& edge = entering.edges[at];
        const double weight = weights[edge.edge_class];
        int32_t from = first[edge.source], to = first[edge.source + 1];
        if (from == to || weight == -INFINITY) continue;
        // Inside a string, most classes are both longer and lighter than another.
        if (taken && taken->source == edge.source && taken->kept == edge.kept && taken->most >= edge.most &&
            weights[taken->edge_class] >= weight)
          continue;
        taken = &edge;
        while (to > from && here[to - 1].count > edge.most) to--;
        if (!edge.kept) from = std::max(from, to - 1);
        for (int32_t j = from; j < to; j++)
          offers.add({edge.added + (edge.kept ? here[j].count : 0), here[j].weight + weight, {edge.index, j}});
      }
      offers.move_front(width, next);
      next_first[state + 1] = static_cast<int32_t>(next.size());
    }
    steps[i].reserve(next.size());
    for (const Offer& offer : next) steps[i].push_back(offer.step);
    here.swap(next);
    first.swap(next_first);
  }

  int32_t best = -1;
  for (int32_t state = 0; state < graph.states; state++)
    for (int32_t j = first[state]; j < first[state + 1]; j++)
      if (here[j].count <= allowance[state] && (best < 0 || here[j].weight > here[best].weight)) best = j;
  if (best < 0) return false;
  for (int64_t i = paths.positions - 1; i >= 0; i--) {
    path[i] = graph.edge_class[steps[i][best].edge];
    best = steps[i][best].previous;
  }
  return true;
}

}  // namespace dlmfast
