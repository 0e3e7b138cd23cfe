// bfloat16 attention for the nodes of token trees. See tree_attention.py.
// Each row meets its keys in the order of their positions, as it would in a plain step.
// So, without a sliding window, its result is that step's to the last bit.
#include "paged_attention.c"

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
    // The positions that any row sees, and the first at which two rows' keys may differ.
    int start = INT32_MAX, end = 0, fork = INT32_MAX;
    for (int row = 0; row < rows; row++) {
      int length = shared[row] + own[row];
      start = length - window < start ? length - window : start;
      end = length > end ? length : end;
      fork = own[row] && shared[row] < fork ? shared[row] : fork;
    }
    start = start < 0 ? 0 : start;
    int keys = end - start, common = fork < start ? 0 : (fork - start) / KEYS * KEYS;
    common = common > keys ? keys : common;

    size_t count = common + (size_t)rows * (keys - common);
    int64_t *slots = malloc(count * sizeof(int64_t) + (size_t)rows * keys * sizeof(float));
    if (!slots)
      return 1;
    const int32_t *blocks = block_table + group_owners[group] * table_stride;
#define IN_TABLE(t) ((int64_t)blocks[(t) / page] * page + (t) % page)
    for (int key = 0; key < common; key++)
      slots[key] = IN_TABLE(start + key);
    float *mask = (float *)(slots + count);
    for (int row = 0; row < rows; row++) {
      int length = shared[row] + own[row];
      for (int key = common; key < keys; key++) {
        int t = start + key < length ? start + key : length - 1; // Past its end is masked.
        slots[(size_t)row * (keys - common) + key] =
            t < shared[row] ? IN_TABLE(t) : paths[row * own_stride + t - shared[row]];
      }
      for (int t = start; t < end; t++)
        mask[(size_t)row * keys + t - start] = t >= length - window && t < length ? 0 : -INFINITY;
    }
    failed = attend((Attention){query + (size_t)first * query_stride, cache, slots, mask,
                                *scale * (float)M_LOG2E, output + (size_t)first * heads * size,
                                query_stride, rows, keys, common, heads, kv_heads, size,
                                threads});
    free(slots);
  }
  return failed;
}
