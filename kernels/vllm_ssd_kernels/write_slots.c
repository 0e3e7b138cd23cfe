// Copies keys and values of any type into their slots of the cache. See paged.py.
#include <stdint.h>
#include <string.h>

// `size` is one head's, and it and the strides between rows are in bytes. Returns 0.
int write_slots(char *cache, // [slots, kv_heads, 2 * size]
                const int64_t *slots, const char *key, const char *value, int rows,
                int key_stride, int value_stride, int kv_heads, int size) {
  for (int row = 0; row < rows; row++, key += key_stride, value += value_stride)
    for (int head = 0; head < kv_heads; head++) {
      char *to = cache + (slots[row] * kv_heads + head) * 2 * size;
      memcpy(to, key + head * size, size);
      memcpy(to + size, value + head * size, size);
    }
  return 0;
}
