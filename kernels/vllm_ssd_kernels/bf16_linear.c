// Rows of bfloat16 times bfloat16 weights. See bf16_linear.py.
#include "vectors.h"

#define BLOCK 96  // Rows that stay in the cache while every panel passes them.
#define CHUNK 128 // Pairs of a panel that stay in the cache while every tile passes them.

#if LANES == 16 && defined(__AVX512BF16__)
typedef int32_t Pair; // Two inputs.
#define STEPS 1       // Instructions that add a pair's products.

static inline Pair to_pair(int32_t word) { return word; }

static inline Bits load_weights(const Bits *weights, int step) { return *weights; }

static inline void add_products(Floats sums[2], Bits weights[2], const Pair *x, int step) {
  for (int h = 0; h < 2; h++)
    __asm__("vdpbf16ps %2, %1, %0"
            : "+v"(sums[h])
            : "v"(weights[h]), "v"(_mm512_set1_epi32(*x)));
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

// These two are assembly because a full tile leaves AVX2 one spare register. Left to
// itself, GCC keeps constants and inputs in registers, and sums in memory.
static inline Bits load_weights(const Bits *weights, int step) {
  Bits half, upper = (Bits){} + ~0xffff;
  if (step)
    __asm__ volatile("vandps %1, %2, %0" : "=v"(half) : "m"(*weights), "v"(upper));
  else
    __asm__ volatile("vmovups %1, %0; vpslld $16, %0, %0" : "=v"(half) : "m"(*weights));
  return half;
}

static inline void add_products(Floats sums[2], Bits weights[2], const Pair *x, int step) {
  Floats input;
  __asm__ volatile("vbroadcastss %5, %2; vfmadd231ps %2, %3, %0; vfmadd231ps %2, %4, %1"
                   : "+v"(sums[0]), "+v"(sums[1]), "=&v"(input)
                   : "v"(weights[0]), "v"(weights[1]), "m"(x->values[step]));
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
#pragma GCC unroll 2
    for (int step = 0; step < STEPS; step++) {
      Bits halves[2] = {load_weights(weights, step), load_weights(weights + 1, step)};
#pragma GCC unroll 12
      for (int r = 0; r < rows; r++)
        add_products(sums[r], halves, x + r, step);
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
#pragma omp for schedule(guided) nowait
    for (int column = 0; column < outputs; column += PANEL)
      panel(tiles + first * pairs, own, height, pairs, weights + column * pairs / LANES,
            y + (size_t)first * outputs + column, outputs);
  }
  free(tiles);
  return 0;
}
