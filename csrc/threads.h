#pragma once

#include <algorithm>
#include <cstdint>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace dlmfast {

// How many of `threads` to use for `count` pieces of work on `size` values each; 1 without OpenMP.
inline int team_size([[maybe_unused]] int threads, [[maybe_unused]] int64_t count, [[maybe_unused]] int64_t size) {
#ifdef _OPENMP
  // Below this many values, waking the other threads costs more than it saves.
  constexpr int64_t kParallelFrom = 1 << 16;
  if (count >= kParallelFrom / std::max<int64_t>(size, 1))
    return static_cast<int>(std::max<int64_t>(1, std::min<int64_t>({threads, count, omp_get_num_procs()})));
#endif
  return 1;
}

// Calls work(i) for i below `count`, each touching about `size` values. `work` must not throw.
template <class Work>
void for_each(int64_t count, int64_t size, int threads, Work work) {
  [[maybe_unused]] const int team = team_size(threads, count, size);
#ifdef _OPENMP
#pragma omp parallel for num_threads(team) if (team > 1)
#endif
  for (int64_t i = 0; i < count; i++) work(i);
}

}  // namespace dlmfast
