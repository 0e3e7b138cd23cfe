// AMX multiplies tiles: eight registers, each of up to 16 rows of 64 bytes.
#include <stdint.h>
#include <string.h>

// The compiler may be too old, and a virtual machine may hide some of these.
#if !(LANES == 16 && __AMX_TILE__ && __AMX_BF16__ && __AVX512BF16__)
#undef AMX
#endif

#define TILE_ROWS 16
#define STEP 32 // The bfloat16 values in a tile's row.

// The tiles whose bits are set in `low` get `height` rows, and the others all 16.
static inline void configure_tiles(unsigned low, int height) {
  struct {
    uint8_t palette, reserved[15];
    uint16_t bytes[16];
    uint8_t rows[16];
  } config = {.palette = 1};
  for (int tile = 0; tile < 8; tile++)
    config.bytes[tile] = 64, config.rows[tile] = low >> tile & 1 ? height : TILE_ROWS;
  __asm__ volatile("ldtilecfg %0" : : "m"(config));
}

// GCC does not know that a tile's load or store touches memory. So this goes between
// one of those and any C code that uses the same bytes.
static inline void order_memory(void) { __asm__ volatile("" ::: "memory"); }
