// The arithmetic of a softmax, a vector at a time.
#include "vectors.h"
#include <math.h>

static inline Ints lane_numbers(void) {
  Ints numbers;
  for (int lane = 0; lane < LANES; lane++)
    numbers[lane] = lane;
  return numbers;
}

static inline float greatest(Floats x) {
#pragma GCC unroll 4
  for (int half = LANES / 2; half; half /= 2)
    x = SIMD(max_ps)(x, permute(x, lane_numbers() ^ half));
  return x[0];
}

// 2**x for x <= 0, to about 1e-5: its Taylor series on the fraction, then the exponent.
static inline Floats power_of_two(Floats x) {
  x = SIMD(max_ps)(x, SIMD(set1_ps)(-127)); // Whose exponent's bits are those of zero.
  Packed whole = SIMD(cvtps_epi32)(x);
  Floats f = (x - SIMD(cvtepi32_ps)(whole)) * (float)M_LN2;
  Floats series = 1 + f * (1 + f * (.5f + f * (1.f / 6 + f * (1.f / 24 + f * (1.f / 120)))));
  return series * (Floats)(((Ints)whole + 127) << 23);
}

static inline float sum_of_lanes(Floats x) {
  float sum = 0;
  for (int lane = 0; lane < LANES; lane++)
    sum += x[lane];
  return sum;
}

static inline int any_above(Floats x, float bound) {
#if LANES == 16
  return _mm512_cmp_ps_mask(x, _mm512_set1_ps(bound), _CMP_GT_OQ);
#else
  return _mm256_movemask_ps((Floats)(x > bound));
#endif
}
