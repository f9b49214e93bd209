#include "simd.h"

#include <stdexcept>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace dlmfast {
namespace {

#if defined(__x86_64__)
// Clang's __builtin_cpu_supports does not know this one.
bool has_f16c() {
  unsigned a, b, c, d;
  return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

// A compiler that is too old to know the instructions has an assembler that is, too.
bool has_avx_vnni() {
#if __has_include(<avxvnniintrin.h>)
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVXVNNI);
#else
  return false;
#endif
}
#elif defined(__aarch64__)
bool has_dot_product() {
#if defined(__ARM_FEATURE_DOTPROD)
  return true;
#elif defined(HWCAP_ASIMDDP) && !defined(__clang__)  // whose assembler takes only what the build's flags allow
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}
#endif

std::vector<Target> detect() {
  std::vector<Target> found;
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512vnni")) found.push_back({"avx512_vnni", Target::avx512, true});
  if (avx512) found.push_back({"avx512", Target::avx512});
  if (avx2 && has_avx_vnni()) found.push_back({"avx_vnni", Target::avx2, true});
  if (avx2) found.push_back({"avx2", Target::avx2});
#endif
#if defined(__aarch64__)
  if (has_dot_product()) found.push_back({"neon_dotprod", Target::baseline, true});
  found.push_back({"neon", Target::baseline});
#else
  found.push_back({"baseline", Target::baseline});
#endif
  return found;
}

const std::vector<Target>& available() {
  static const std::vector<Target> found = detect();
  return found;
}

}  // namespace

std::vector<std::string> simd_targets() {
  std::vector<std::string> names;
  for (const Target& target : available()) names.push_back(target.name);
  return names;
}

const Target& find_target(const std::string& name) {
  for (const Target& target : available())
    if (name == target.name) return target;
  throw std::invalid_argument("this processor has no SIMD target '" + name + "'");
}

}  // namespace dlmfast
