// `attend` for AVX2 and AVX-512, in float32.

typedef struct {  // Of one query and head.
  Floats total;   // Of the weights, by lane.
  float best;     // The highest score so far.
  Floats parts[]; // The query, then the weighted sum of values.
} Softmax;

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
  if (best > state->best)
    raise_best(&state->best, best, &state->total, out, width);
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

static int attend_with_vectors(Attention a) {
  int group = a.heads / a.kv_heads, width = a.size / LANES;
  size_t state_bytes = sizeof(Softmax) + 2 * width * sizeof(Floats);
  char *states = aligned_alloc(sizeof(Floats), state_bytes * a.heads * a.queries);
  if (!states)
    return 1;
#define STATE(head, row) ((Softmax *)(states + state_bytes * ((head) * a.queries + (row))))
#define EACH_QUERY(first_kv_head, end_kv_head, first_row, end_row)                     \
  for (int head = (first_kv_head) * group; head < (end_kv_head) * group; head++)       \
    for (int row = (first_row); row < (end_row); row++)

#pragma omp parallel num_threads(a.threads) if (a.threads > 1)
  {
    int first = a.kv_heads * omp_get_thread_num() / omp_get_num_threads();
    int end = a.kv_heads * (omp_get_thread_num() + 1) / omp_get_num_threads();
    EACH_QUERY(first, end, 0, a.queries) {
      Softmax *state = STATE(head, row);
      *state = (Softmax){.best = LOWEST};
      for (int d = 0; d < width; d++) {
        state->parts[d] = widen(query_of(&a, row, head) + d * LANES) * a.scale;
        state->parts[width + d] = (Floats){};
      }
    }

    Floats block[2 * MAX_HEAD][KEYS], bias[MAX_QUERIES][GROUPS];
    for (int t = 0; t < a.keys; t += KEYS) {
      read_mask(&a, t, bias);
      int sharing = t < a.common ? a.queries : 1;
      for (int kv_head = first; kv_head < end; kv_head++)
        for (int from = 0; from < a.queries; from += sharing) {
          for (int j = 0; j < KEYS; j++) {
            const uint16_t *kv = fetch(&a, from, t + j, kv_head);
            for (int d = 0; d < 2 * width; d++)
              block[d][j] = widen(kv + d * LANES);
          }
          EACH_QUERY(kv_head, kv_head + 1, from, from + sharing) {
            if (a.size == 64) // A constant width saves a fifth of the time.
              absorb(STATE(head, row), block, bias[row], 64 / LANES);
            else
              absorb(STATE(head, row), block, bias[row], width);
          }
        }
    }

    EACH_QUERY(first, end, 0, a.queries) {
      Softmax *state = STATE(head, row);
      float total = sum_of_lanes(state->total);
      for (int d = 0; d < width; d++) // Rounds to the nearest bfloat16.
        store_upper_halves(output_of(&a, row, head) + d * LANES,
                           (Bits)(state->parts[width + d] / total) + 0x8000);
    }
  }
  free(states);
  return 0;
}
