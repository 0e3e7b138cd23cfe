// bfloat16 attention of a few queries over chosen cache slots. See paged.py.
// The cache is read once, a block of keys at a time, under a running softmax. A query's
// result depends on neither the other queries nor the number of threads.
#include "vectors.h"
#include <math.h>
#include <omp.h>

#define MAX_QUERIES 32         // As in paged.py.
#define MAX_HEAD (256 / LANES) // In vectors.
#define GROUPS 2               // Of LANES keys, in a block.
#define KEYS (GROUPS * LANES)

typedef struct {  // Of one query and head.
  Floats total;   // Of the weights, by lane.
  float best;     // The highest score so far.
  Floats parts[]; // The query, then the weighted sum of values.
} Softmax;

static inline Ints lane_numbers(void) {
  Ints numbers;
  for (int lane = 0; lane < LANES; lane++)
    numbers[lane] = lane;
  return numbers;
}

// Lane i is the sum of vectors[i]'s lanes. Each step halves the number of vectors.
static inline Floats sum_each(Floats vectors[LANES]) {
#pragma GCC unroll 4
  for (int half = LANES / 2; half; half /= 2)
#pragma GCC unroll 8
    for (int i = 0; i < half; i++) {
      Ints low = (Ints)vectors[i], high = (Ints)vectors[i + half];
      Ints swap = (low ^ high) & ((lane_numbers() & half) != 0);
      vectors[i] = (Floats)(low ^ swap) + permute((Floats)(high ^ swap), lane_numbers() ^ half);
    }
  return vectors[0];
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

// Takes in a block, which is [2 * width, KEYS]: the keys' vectors, then the values'.
static inline __attribute__((always_inline)) void
absorb(Softmax *restrict state, const Floats (*block)[KEYS], const Floats *bias, int width) {
  Floats *query = state->parts, *out = query + width, scores[GROUPS];
  Floats highest = SIMD(set1_ps)(state->best);
  for (int g = 0; g < GROUPS; g++) {
    Floats sums[LANES] = {};
    for (int d = 0; d < width; d++)
#pragma GCC unroll 16
      for (int j = 0; j < LANES; j++)
        sums[j] += query[d] * block[d][g * LANES + j];
    scores[g] = sum_each(sums) + bias[g];
    highest = SIMD(max_ps)(highest, scores[g]);
  }
  float best = greatest(highest);
  if (best > state->best) {
    Floats shrink = power_of_two(SIMD(set1_ps)(state->best - best));
    state->best = best;
    state->total *= shrink;
    for (int d = 0; d < width; d++)
      out[d] *= shrink;
  }
  for (int g = 0; g < GROUPS; g++)
    state->total += scores[g] = power_of_two(scores[g] - state->best);
  for (int g = 0; g < GROUPS; g++) {
    Floats weights[LANES];
#pragma GCC unroll 16
    for (int j = 0; j < LANES; j++)
      weights[j] = SIMD(set1_ps)(scores[g][j]);
    for (int d = 0; d < width; d++) {
      Floats sums[2] = {out[d]};
#pragma GCC unroll 16
      for (int j = 0; j < LANES; j++)
        sums[j % 2] += weights[j] * block[width + d][g * LANES + j];
      out[d] = sums[0] + sums[1];
    }
  }
}

// The queries share their first `common` keys, which are all of them or whole blocks. The
// slots of the other keys follow in `slots`, for one query after another.
static int attend(const uint16_t *query, const uint16_t *cache, const int64_t *slots,
                  const float *mask, const float *scale, uint16_t *output, int query_stride,
                  int queries, int keys, int common, int heads, int kv_heads, int size,
                  int threads) {
  int group = heads / kv_heads, width = size / LANES;
  size_t state_bytes = sizeof(Softmax) + 2 * width * sizeof(Floats);
  char *states = aligned_alloc(sizeof(Floats), state_bytes * heads * queries);
  if (!states)
    return 1;
#define STATE(head, row) ((Softmax *)(states + state_bytes * ((head) * queries + (row))))
// Past the end, the last slot stands in.
#define KV(t, kv_head)                                                                 \
  (cache + (own[(t) < keys ? (t) : keys - 1] * kv_heads + (kv_head)) * 2 * size)
#define EACH_QUERY(first_kv_head, end_kv_head, first_row, end_row)                     \
  for (int head = (first_kv_head) * group; head < (end_kv_head) * group; head++)       \
    for (int row = (first_row); row < (end_row); row++)

#pragma omp parallel num_threads(threads) if (threads > 1)
  {
    int first = kv_heads * omp_get_thread_num() / omp_get_num_threads();
    int end = kv_heads * (omp_get_thread_num() + 1) / omp_get_num_threads();
    EACH_QUERY(first, end, 0, queries) {
      Softmax *state = STATE(head, row);
      *state = (Softmax){.best = -1e30f};
      for (int d = 0; d < width; d++) {
        Floats values = widen(query + (size_t)row * query_stride + head * size + d * LANES);
        state->parts[d] = values * (*scale * (float)M_LOG2E);
        state->parts[width + d] = (Floats){};
      }
    }

    Floats block[2 * MAX_HEAD][KEYS], bias[MAX_QUERIES][GROUPS];
    for (int t = 0; t < keys; t += KEYS) {
      int count = keys - t < KEYS ? keys - t : KEYS;
      for (int row = 0; row < queries; row++) {
        for (int j = 0; j < count; j++)
          ((float *)bias[row])[j] = mask ? mask[(size_t)row * keys + t + j] : 0;
        for (int j = count; j < KEYS; j++)
          ((float *)bias[row])[j] = -INFINITY;
      }
      int sharing = t < common ? queries : 1;
      for (int kv_head = first; kv_head < end; kv_head++)
        for (int from = 0; from < queries; from += sharing) {
          const int64_t *own = slots + (size_t)from * (keys - common);
          for (int j = 0; j < KEYS; j++) {
            const uint16_t *now = KV(t + j, kv_head), *next = KV(t + j + KEYS, kv_head);
            for (int i = 0; i < 2 * size; i += 32) // A cache line.
              __builtin_prefetch(next + i, 0, 2);
            for (int d = 0; d < 2 * width; d++)
              block[d][j] = widen(now + d * LANES);
          }
          EACH_QUERY(kv_head, kv_head + 1, from, from + sharing) {
            if (size == 64) // A constant width saves a fifth of the time.
              absorb(STATE(head, row), block, bias[row], 64 / LANES);
            else
              absorb(STATE(head, row), block, bias[row], width);
          }
        }
    }

    EACH_QUERY(first, end, 0, queries) {
      Softmax *state = STATE(head, row);
      float total = 0;
      for (int lane = 0; lane < LANES; lane++)
        total += state->total[lane];
      for (int d = 0; d < width; d++) // Rounds to the nearest bfloat16.
        store_upper_halves(output + ((size_t)row * heads + head) * size + d * LANES,
                           (Bits)(state->parts[width + d] / total) + 0x8000);
    }
  }
  free(states);
  return 0;
}

// Returns 0, or 1 if there is no memory.
int paged_attention(const uint16_t *query, // [queries, heads, size], rows a stride apart
                    const uint16_t *cache, // [slots, kv_heads, 2 * size]
                    const int64_t *slots,  // [keys]
                    const float *mask,     // [queries, keys], additive, or null
                    const float *scale,
                    uint16_t *output, // [queries, heads, size]
                    int query_stride, int queries, int keys, int heads, int kv_heads,
                    int size, int threads) {
  return attend(query, cache, slots, mask, scale, output, query_stride, queries, keys, keys,
                heads, kv_heads, size, threads);
}
