// Each row's k highest scores, with their share of a softmax. See noised_topk.py.
#include "softmax.h"

static void one_row(const float *scores, int count, int k, float sharpness, int64_t *tokens,
                    float *best) {
  for (int start = 0; start < count; start += LANES) {
    if (start >= k && !any_above(SIMD(loadu_ps)(scores + start), best[k - 1]))
      continue;
    for (int token = start; token < start + LANES; token++)
      if (token < k || scores[token] > best[k - 1]) {
        int rank = token < k ? token : k - 1;
        for (; rank && scores[token] > best[rank - 1]; rank--)
          tokens[rank] = tokens[rank - 1], best[rank] = best[rank - 1];
        tokens[rank] = token, best[rank] = scores[token];
      }
  }
  float highest = best[0], scale = M_LOG2E / sharpness;
  Floats totals = {};
  for (int start = 0; start < count; start += LANES)
    totals += power_of_two((SIMD(loadu_ps)(scores + start) - highest) * scale);
  float log_total = __builtin_logf(sum_of_lanes(totals));
  for (int rank = 0; rank < k; rank++)
    best[rank] = (best[rank] - highest) / sharpness - log_total;
}

// Returns 0.
int best_scores(const float *scores,    // [rows, count], whole vectors
                const float *sharpness, // [rows]
                int64_t *tokens,        // [rows, k]
                float *log_probs,       // [rows, k]
                int rows, int count, int k, int threads) {
#pragma omp parallel for num_threads(threads) if (threads > 1 && rows > 1)
  for (int row = 0; row < rows; row++)
    one_row(scores + (size_t)row * count, count, k, sharpness[row], tokens + row * k,
            log_probs + row * k);
  return 0;
}
