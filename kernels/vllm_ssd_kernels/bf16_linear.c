// Rows of bfloat16 times bfloat16 weights. See bf16_linear.py.
#include "vectors.h"

#define BLOCK 96  // Rows that stay in the cache while every panel passes them.
#define CHUNK 128 // Pairs of a panel that stay in the cache while every tile passes them.

#if LANES == 16 && defined(__AVX512BF16__)
typedef int32_t Pair; // Two inputs.
#define STEPS 1       // Instructions that add a pair's products.

static inline Pair to_pair(int32_t word) { return word; }

static inline Floats add_products(Floats sum, Bits weights, const Pair *x, int step) {
  __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(_mm512_set1_epi32(*x)));
  return sum;
}

static inline void store(uint16_t *y, Floats low, Floats high) {
  _mm512_storeu_si512(y, (Packed)_mm512_cvtne2ps_pbh(high, low));
}
#else // The same in float32, of which a bfloat16 is the upper half.
typedef union {
  uint32_t bits[2];
  float values[2];
} Pair;
#define STEPS 2

static inline Pair to_pair(uint32_t word) { return (Pair){{word << 16, word & ~0xffff}}; }

static inline Floats add_products(Floats sum, Bits weights, const Pair *x, int step) {
  // Bytes that move a pair's first or second value to the upper half, and clear the lower.
  static const __m128i picks[STEPS] = {{0x0504808001008080, 0x0d0c808009088080},
                                       {0x0706808003028080, 0x0f0e80800b0a8080}};
  Packed half = SIMD(shuffle_epi8)((Packed)weights, repeat(picks[step]));
  Floats input = SIMD(set1_ps)(x->values[step]);
  __asm__("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(half), "v"(input));
  return sum;
}

static inline Bits round_to_even(Bits bits) { return bits + 0x7fff + (bits >> 16 & 1); }

static inline void store(uint16_t *y, Floats low, Floats high) {
  store_upper_halves(y, round_to_even((Bits)low));
  store_upper_halves(y + LANES, round_to_even((Bits)high));
}
#endif

// Adds some pairs' products to `totals`. With each pair, it asks for `pace` more bytes of
// the weights from `ahead` on.
static inline __attribute__((always_inline)) void
tile(int rows, const Pair *x, int pairs, const Bits *weights, const char *ahead,
     size_t pace, Floats (*totals)[2]) {
  Floats sums[ROWS][2];
#pragma GCC unroll 12
  for (int r = 0; r < rows; r++)
    sums[r][0] = totals[r][0], sums[r][1] = totals[r][1];
#pragma GCC unroll 1
  for (int p = 0; p < pairs; p++, weights += 2, x += rows, ahead += pace) {
    prefetch_weights(ahead);
#pragma GCC unroll 1 // Unrolled, GCC spills sums on AVX2.
    for (int step = 0; step < STEPS; step++) {
#pragma GCC unroll 12
      for (int r = 0; r < rows; r++)
        for (int h = 0; h < 2; h++)
          sums[r][h] = add_products(sums[r][h], weights[h], x + r, step);
      __asm__("" : "+r"(weights)); // Reads them again: AVX2 has no register to keep them.
    }
  }
#pragma GCC unroll 12
  for (int r = 0; r < rows; r++)
    totals[r][0] = sums[r][0], totals[r][1] = sums[r][1];
}

// One panel for up to BLOCK rows. Its tiles take turns on each chunk and share the work of
// fetching the next, so that memory is read for as long as there is arithmetic to do.
static void panel(const Pair *x, int rows, int height, int pairs, const Bits *weights,
                  uint16_t *y, int outputs) {
  Floats totals[BLOCK][2];
  for (int r = 0; r < rows; r++)
    totals[r][0] = totals[r][1] = (Floats){};
  size_t tiles = (rows + height - 1) / height, pace = (2 * sizeof(Bits) - 1) / tiles + 1;
  for (int p = 0; p < pairs; p += CHUNK) {
    int count = pairs - p < CHUNK ? pairs - p : CHUNK;
    const char *ahead = (const char *)(weights + 2 * p) + (tiles - 1) * CHUNK * pace;
    for (int first = 0; first < rows; first += height, ahead += count * pace) {
      int own = rows - first < height ? rows - first : height;
#define TILE(own)                                                                      \
  tile(own, x + (size_t)first * pairs + p * own, count, weights + 2 * p, ahead, pace,  \
       totals + first)
      TILE_OF(own)
    }
  }
  for (int r = 0; r < rows; r++)
    store(y + (size_t)r * outputs, totals[r][0], totals[r][1]);
}

// Returns 0, or 1 if there is no memory.
int bf16_linear(const int32_t *x,    // [rows, inputs / 2], two values a word
                const Bits *weights, // [outputs / PANEL, inputs / 2, PANEL, 2]
                uint16_t *y,         // [rows, outputs]
                int rows, int inputs, int outputs, int threads) {
  size_t pairs = inputs / 2;
  Pair *tiles = malloc(sizeof(Pair) * rows * pairs); // Each [pairs, its rows].
  if (!tiles)
    return 1;
  // The tiles are equally high, since a low one would wait on its own few sums.
  int count = rows / ROWS + (rows % ROWS || !rows), height = (rows - 1) / count + 1;
  for (int row = 0; row < rows; row++) {
    int first = row - row % height, own = rows - first < height ? rows - first : height;
    for (size_t p = 0; p < pairs; p++)
      tiles[first * pairs + p * own + row % height] = to_pair(x[row * pairs + p]);
  }
#pragma omp parallel num_threads(threads) if (threads > 1)
  for (int first = 0; first < rows; first += BLOCK / ROWS * height) {
    int own = rows - first < BLOCK / ROWS * height ? rows - first : BLOCK / ROWS * height;
#pragma omp for schedule(dynamic, 2) nowait
    for (int column = 0; column < outputs; column += PANEL)
      panel(tiles + first * pairs, own, height, pairs, weights + column * pairs / LANES,
            y + (size_t)first * outputs + column, outputs);
  }
  free(tiles);
  return 0;
}
