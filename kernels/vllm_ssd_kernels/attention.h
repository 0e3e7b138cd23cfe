// What both forms of `attend` share: its arguments, and the parts of a running softmax.
// The cache is read once, a block of keys at a time. A query's result depends on neither
// the other queries nor the number of threads.
#include "softmax.h"
#include <omp.h>

#define MAX_QUERIES 32         // As in paged.py.
#define MAX_HEAD (256 / LANES) // In vectors.
#define GROUPS 2               // Of LANES keys, in a block.
#define KEYS (GROUPS * LANES)
#define LOWEST -1e30f // The highest score, before there is any.

// The queries share their first `common` keys, which are all of them or whole blocks. The
// slots of the other keys follow in `slots`, for one query after another.
typedef struct {
  const uint16_t *query; // [queries, heads, size], rows a stride apart
  const uint16_t *cache; // [slots, kv_heads, 2 * size]
  const int64_t *slots;
  const float *mask; // [queries, keys], additive, or null
  float scale;       // With a factor of log2(e), since the softmax is in powers of two.
  uint16_t *output;  // [queries, heads, size]
  int query_stride, queries, keys, common, heads, kv_heads, size, threads;
} Attention;

static inline const uint16_t *query_of(const Attention *a, int row, int head) {
  return a->query + (size_t)row * a->query_stride + head * a->size;
}

static inline uint16_t *output_of(const Attention *a, int row, int head) {
  return a->output + ((size_t)row * a->heads + head) * a->size;
}

// A row's key and value at `t`. Past the end, its last slot stands in.
static inline const uint16_t *kv_of(const Attention *a, int row, int t, int kv_head) {
  const int64_t *own = a->slots + (size_t)row * (a->keys - a->common);
  return a->cache + (own[t < a->keys ? t : a->keys - 1] * a->kv_heads + kv_head) * 2 * a->size;
}

// As `kv_of`, and it asks for what the next block will need.
static inline const uint16_t *fetch(const Attention *a, int row, int t, int kv_head) {
  if (t + KEYS < a->keys)
    for (int i = 0; i < 2 * a->size; i += 32) // A cache line.
      __builtin_prefetch(kv_of(a, row, t + KEYS, kv_head) + i, 0, 2);
  return kv_of(a, row, t, kv_head);
}

// What to add to each row's scores for the block that starts at `t`.
static inline void read_mask(const Attention *a, int t, Floats (*bias)[GROUPS]) {
  int count = a->keys - t < KEYS ? a->keys - t : KEYS;
  for (int row = 0; row < a->queries; row++) {
    for (int j = 0; j < count; j++)
      ((float *)bias[row])[j] = a->mask ? a->mask[(size_t)row * a->keys + t + j] : 0;
    for (int j = count; j < KEYS; j++)
      ((float *)bias[row])[j] = -INFINITY;
  }
}

// Weights are relative to the highest score, so a higher one shrinks the sums so far.
static inline void raise_best(float *best, float higher, Floats *total, Floats *sums, int width) {
  Floats shrink = power_of_two(SIMD(set1_ps)(*best - higher));
  *best = higher;
  *total *= shrink;
  for (int d = 0; d < width; d++)
    sums[d] *= shrink;
}
