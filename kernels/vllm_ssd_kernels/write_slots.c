// Copies keys and values of any type into their slots of the cache. See paged.py.
#include <stdint.h>
#include <string.h>

// `size` is one head's, and it and the strides between rows are in bytes. Returns 0.
int write_slots(char *cache, // [slots, kv_heads, 2 * size]
                const int64_t *slots, const char *key, const char *value, int rows,
                int key_stride, int value_stride, int kv_heads, int size, int threads) {
#pragma omp parallel for num_threads(threads) if (threads > 1 && rows > 64)
  for (int64_t row = 0; row < rows; row++)
    for (int head = 0; head < kv_heads; head++) {
      char *to = cache + (slots[row] * kv_heads + head) * 2 * size;
      memcpy(to, key + row * key_stride + head * size, size);
      memcpy(to + size, value + row * value_stride + head * size, size);
    }
  return 0;
}
