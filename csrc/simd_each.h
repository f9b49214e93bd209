// Compiles the file that SIMD_BODY names once per target, with the names of simd_vectors.h and simd_body.h in scope.
// Include this outside any namespace. The body marks each function TARGET, and FOR_TARGET picks a version.
#include "simd_vectors.h"

namespace dlmfast::baseline {
namespace {
#define TARGET
#include SIMD_BODY
#undef TARGET
}  // namespace
}  // namespace dlmfast::baseline

#if defined(__x86_64__)
namespace dlmfast::avx2 {
namespace {
#define TARGET TARGET_AVX2
#include SIMD_BODY
#undef TARGET
}  // namespace
}  // namespace dlmfast::avx2

namespace dlmfast::avx512 {
namespace {
#define TARGET TARGET_AVX512
#include SIMD_BODY
#undef TARGET
}  // namespace
}  // namespace dlmfast::avx512
#endif

#undef SIMD_BODY
