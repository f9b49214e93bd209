// Spreads a loop over threads: torch's OpenMP threads where the build has them, and otherwise threads of our own.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <future>
#include <memory>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#else
#include <thread>
#endif

namespace dlmfast {

// Uninitialised floats that start on a cache line.
class Scratch {
 public:
  explicit Scratch(int64_t floats) : lines_(new Line[floats / 16 + 1]) {}
  float* data() const { return reinterpret_cast<float*>(lines_.get()); }

 private:
  struct alignas(64) Line {
    float values[16];
  };
  std::unique_ptr<Line[]> lines_;
};

// How many of `threads` to use for `count` pieces of work on `size` values each.
inline int team_size(int threads, int64_t count, int64_t size) {
  // Below this many values, waking or starting the other threads costs more than it saves.
#ifdef _OPENMP
  constexpr int64_t kParallelFrom = 1 << 16;
#else
  constexpr int64_t kParallelFrom = 1 << 20;
#endif
  if (threads < 2 || count < kParallelFrom / std::max<int64_t>(size, 1)) return 1;
#ifdef _OPENMP
  const int64_t processors = omp_get_num_procs();
#else
  const int64_t processors = std::thread::hardware_concurrency();
#endif
  return static_cast<int>(std::max<int64_t>(1, std::min<int64_t>({threads, count, processors})));
}

// Calls work(i, member) for i below `count`, on `team` threads. Each takes a shrinking run of what is left, so that
// neighbours stay together, and yet a slow core holds nobody up. `work` must not throw.
template <class Work>
void share(int64_t count, int team, Work work) {
  std::atomic<int64_t> next{0};
  const auto run = [&](int member) {
    for (;;) {
      const int64_t length = std::max<int64_t>(1, (count - next) / (2 * team)), first = next.fetch_add(length);
      if (first >= count) return;
      for (int64_t i = first; i < std::min(first + length, count); i++) work(i, member);
    }
  };
  if (team == 1) return run(0);
#ifdef _OPENMP
#pragma omp parallel num_threads(team)
  run(omp_get_thread_num());
#else
  std::vector<std::future<void> > others;  // their destructors wait
  for (int member = 1; member < team; member++) others.push_back(std::async(std::launch::async, run, member));
  run(0);
#endif
}

// Calls work(i) for i below `count`, each touching about `size` values. `work` must not throw.
template <class Work>
void for_each(int64_t count, int64_t size, int threads, Work work) {
  share(count, team_size(threads, count, size), [&](int64_t i, int) { work(i); });
}

// The same, as work(i, scratch), where `scratch` is room for `floats` that belongs to the calling thread.
template <class Work>
void for_each(int64_t count, int64_t size, int64_t floats, int threads, Work work) {
  const int team = team_size(threads, count, size);
  const int64_t stride = (floats / 16 + 1) * 16;
  const Scratch scratch(team * stride);
  share(count, team, [&](int64_t i, int member) { work(i, scratch.data() + member * stride); });
}

}  // namespace dlmfast
