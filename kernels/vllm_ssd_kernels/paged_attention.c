// bfloat16 attention of a few queries over chosen cache slots. See paged.py.
#include "amx.h"
#include "attention.h"

#include "attend_vectors.h"
#if AMX
#include "attend_amx.h"
#endif

static int attend(Attention a) {
#if AMX
  if (a.size % STEP == 0)
    return attend_with_amx(a);
#endif
  return attend_with_vectors(a);
}

// Returns 0, or 1 if there is no memory. `Attention` describes the arguments.
int paged_attention(const uint16_t *query, const uint16_t *cache, const int64_t *slots,
                    const float *mask, const float *scale, uint16_t *output,
                    int query_stride, int queries, int keys, int heads, int kv_heads,
                    int size, int threads) {
  return attend((Attention){query, cache, slots, mask, *scale * (float)M_LOG2E, output,
                            query_stride, queries, keys, keys, heads, kv_heads, size, threads});
}
