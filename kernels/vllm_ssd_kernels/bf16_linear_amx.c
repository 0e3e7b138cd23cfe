// bf16_linear.c for a CPU with AMX, on the same layout of weights. See bf16_linear.py.
// Tiles 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights.
#include "amx.h"
#include "vectors.h"

#define STEP_BYTES (STEP * PANEL * 2) // Of the weights that go with a tile of inputs.
#define CACHED (1 << 20)              // Bytes of inputs that stay in the cache.

// One panel for one tile of rows, or for two. With each step, it asks for `lines` more
// cache lines of the weights from `ahead` on.
static inline __attribute__((always_inline)) void
multiply(int tiles, const uint16_t *x, int height, int steps, const char *weights,
         const char *ahead, int lines, Floats (*sums)[2]) {
  order_memory();
  _tile_zero(0);
  _tile_zero(1);
  _tile_zero(2);
  _tile_zero(3);
  for (int s = 0; s < steps; s++, weights += STEP_BYTES, x += tiles * height * STEP) {
    for (int line = 0; line < lines; line++, ahead += 64)
      prefetch_line(ahead);
    _tile_loadd(4, x, 64);
    _tile_loadd(6, weights, 128);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, weights + 64, 128);
    _tile_dpbf16ps(1, 4, 7);
    if (tiles == 2) {
      _tile_loadd(5, x + height * STEP, 64);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
  }
  _tile_stored(0, &sums[0][0], 128);
  _tile_stored(1, &sums[0][1], 128);
  _tile_stored(2, &sums[height][0], 128);
  _tile_stored(3, &sums[height][1], 128);
  order_memory();
}

// Returns 0, or 1 if there is no memory.
int bf16_linear_amx(const uint16_t *x,   // [rows, inputs]
                    const char *weights, // [outputs / PANEL, inputs / 2, PANEL, 2]
                    uint16_t *y,         // [rows, outputs]
                    int rows, int inputs, int outputs, int threads) {
  if (!rows)
    return 0;
  // The rows go in bands of one or two tiles, which are all equally high.
  int steps = inputs / STEP, tiles = rows > TILE_ROWS ? 2 : 1;
  int bands = (rows - 1) / (tiles * TILE_ROWS) + 1, height = (rows - 1) / (bands * tiles) + 1;
  int band = tiles * height;
  size_t band_size = (size_t)band * inputs;
  uint16_t *packed = aligned_alloc(64, 2 * bands * band_size); // [bands, steps, band, STEP]
  if (!packed)
    return 1;
  int blocks = (2 * bands * band_size - 1) / CACHED + 1, block = (bands - 1) / blocks + 1;

#pragma omp parallel num_threads(threads) if (threads > 1)
  {
#pragma omp for
    for (int row = 0; row < bands * band; row++) // The last row also fills the last band.
      for (int s = 0; s < steps; s++)
        memcpy(packed + row / band * band_size + (s * band + row % band) * STEP,
               x + (size_t)(row < rows ? row : rows - 1) * inputs + s * STEP, 2 * STEP);
    configure_tiles(0x3f, height);
    for (int first = 0; first < bands; first += block) {
      // A block's bands share the work of fetching the next panel.
      int own = bands - first < block ? bands - first : block;
      int lines = (STEP_BYTES / 64 - 1) / own + 1;
#pragma omp for schedule(guided) nowait
      for (int column = 0; column < outputs; column += PANEL) {
        const char *panel = weights + (size_t)column * inputs * 2;
        const char *ahead = panel + (size_t)steps * (STEP_BYTES - 64 * lines);
        for (int b = first; b < first + own; b++, ahead += steps * 64 * lines) {
          Floats sums[2 * TILE_ROWS][2];
          if (tiles == 1)
            multiply(1, packed + b * band_size, height, steps, panel, ahead, lines, sums);
          else
            multiply(2, packed + b * band_size, height, steps, panel, ahead, lines, sums);
          for (int r = 0; r < band && b * band + r < rows; r++)
            _mm512_storeu_si512(y + (size_t)(b * band + r) * outputs + column,
                                (Packed)_mm512_cvtne2ps_pbh(sums[r][1], sums[r][0]));
        }
      }
    }
    _tile_release();
  }
  free(packed);
  return 0;
}
