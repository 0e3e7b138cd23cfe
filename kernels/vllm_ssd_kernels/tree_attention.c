// bfloat16 attention for the nodes of token trees. See tree_attention.py.
// Each group of rows becomes a list of slots and a mask, for paged_attention.
#include "paged_attention.c"

// The slot's index among those from `first` on. It is appended if it is new.
static int place_of(int64_t slot, int64_t *slots, int first, int *keys) {
  int key = first;
  while (key < *keys && slots[key] != slot)
    key++;
  if (key == *keys)
    slots[(*keys)++] = slot;
  return key;
}

// Returns 0, or 1 if there is no memory.
int tree_attention(const uint16_t *query, const uint16_t *cache,
                   const int64_t *group_starts, const int64_t *group_owners,
                   const int32_t *block_table, const int64_t *shared_len,
                   const int64_t *own_len, const int64_t *own_slots, const float *scale,
                   uint16_t *output, int query_stride, int table_stride, int own_stride,
                   int groups, int page, int window, int heads, int kv_heads, int size,
                   int threads) {
  int failed = 0;
  for (int group = 0; group < groups && !failed; group++) {
    int first = group_starts[group], rows = group_starts[group + 1] - first;
    if (!rows)
      continue;
    const int64_t *shared = shared_len + first, *own = own_len + first;
    const int64_t *paths = own_slots + (size_t)first * own_stride;
    int start = INT32_MAX, end = 0; // The part of the context that any row sees.
    for (int row = 0; row < rows; row++) {
      int oldest = shared[row] + own[row] - window;
      start = oldest < start ? oldest : start;
      end = shared[row] > end ? shared[row] : end;
    }
    start = start < 0 ? 0 : start > end ? end : start;

    int context = end - start, keys = context, most = context + rows * own_stride;
    int64_t *slots = malloc(most * (sizeof(int64_t) + rows * sizeof(float)));
    if (!slots)
      return 1;
    const int32_t *blocks = block_table + group_owners[group] * table_stride;
    for (int t = start; t < end; t++)
      slots[t - start] = (int64_t)blocks[t / page] * page + t % page;
#define EACH_OWN(row)                                                                  \
  for (int depth = own[row] > window ? own[row] - window : 0; depth < own[row]; depth++)
    for (int row = 0; row < rows; row++)
      EACH_OWN(row) place_of(paths[row * own_stride + depth], slots, context, &keys);

    float *mask = (float *)(slots + most);
    for (int row = 0; row < rows; row++) {
      float *bias = mask + (size_t)row * keys;
      int oldest = shared[row] + own[row] - window;
      for (int key = 0; key < keys; key++)
        bias[key] = start + key >= oldest && start + key < shared[row] ? 0 : -INFINITY;
      EACH_OWN(row)
      bias[place_of(paths[row * own_stride + depth], slots, context, &keys)] = 0;
    }
    failed = paged_attention(query + (size_t)first * query_stride, cache, slots, mask, scale,
                             output + (size_t)first * heads * size, query_stride, rows,
                             keys, heads, kv_heads, size, threads);
    free(slots);
  }
  return failed;
}
