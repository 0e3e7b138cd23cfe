// What the C kernels need of a vector: LANES is 16 for AVX-512, and 8 for AVX2.
#include <immintrin.h>
#include <stdint.h>
#include <stdlib.h>

typedef float Floats __attribute__((vector_size(4 * LANES), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), may_alias));

#if LANES == 16
#define SIMD(operation) _mm512_##operation
typedef __m512i Packed; // Integers of any width.
#define permute(floats, lanes) _mm512_permutexvar_ps((Packed)(lanes), floats)

static inline Floats widen(const uint16_t *bf16) {
  return (Floats)((Bits)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)bf16)) << 16);
}

static inline void store_upper_halves(uint16_t *to, Bits bits) {
  _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16((Packed)(bits >> 16)));
}

static inline void store_bytes(void *to, Packed whole) {
  _mm_storeu_si128(to, _mm512_cvtsepi32_epi8(whole));
}
#else
#define SIMD(operation) _mm256_##operation
typedef __m256i Packed;
#define permute(floats, lanes) _mm256_permutevar8x32_ps(floats, (Packed)(lanes))

static inline Floats widen(const uint16_t *bf16) {
  return (Floats)((Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const void *)bf16)) << 16);
}

static inline void store_upper_halves(uint16_t *to, Bits bits) {
  Packed halves = (Packed)(bits >> 16);
  _mm_storeu_si128((void *)to, _mm_packus_epi32(_mm256_castsi256_si128(halves),
                                                _mm256_extracti128_si256(halves, 1)));
}

static inline void store_bytes(void *to, Packed whole) {
  __m128i halves =
      _mm_packs_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1));
  _mm_storel_epi64(to, _mm_packs_epi16(halves, halves));
}
#endif

// A linear layer works on tiles, whose sums fill three quarters of the registers.
#define PANEL (2 * LANES)    // Outputs in a tile, and in a panel of weights.
#define ROWS (3 * LANES / 4) // Rows in a tile.

// Calls TILE with the rows that are left, as a constant, so that loops over them unroll.
#define CASE(height) case height: TILE((height < ROWS ? height : ROWS)); break;
#define TILE_OF(left)                                                                  \
  switch (left < ROWS ? left : ROWS) {                                                 \
    CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)                                    \
    CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)                                 \
  }

// Asks for a cache line of the eight pages that follow the eight at `now`. The pages take
// turns, since a Xeon's core reads half as much again from eight at once as from one.
static inline void prefetch_line(const void *now) {
  enum { LINE = 64, PAGE = 4096, PAGES = 8 };
  uintptr_t start = (uintptr_t)now / (PAGES * PAGE) * (PAGES * PAGE);
  uintptr_t line = ((uintptr_t)now - start) / LINE;
  uintptr_t place = line % PAGES * PAGE + line / PAGES * LINE;
  __builtin_prefetch((const char *)(start + PAGES * PAGE + place), 0, 2);
}

// Asks for as much as the two vectors of weights that a tile is reading.
static inline void prefetch_weights(const void *weights) {
  for (int line = 0; line < LANES / 8; line++)
    prefetch_line((const char *)weights + 64 * line);
}
