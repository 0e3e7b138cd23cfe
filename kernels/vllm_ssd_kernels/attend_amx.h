// `attend` for a CPU with AMX, which halves the time of many queries.

// The softmaxes of all the queries that read one KV head. Query `row * group + h` is head
// `h` of the group. Each array has a tile's rows to spare, so a tile may start anywhere.
typedef struct {
  Floats *totals;    // [room], of the weights, by lane.
  Floats *sums;      // [room, size / LANES], of the weighted values.
  float *best;       // [room], the highest score so far.
  uint32_t *queries; // [size / 2, room], two values a word.
} Head;

typedef struct {
  Packed keys[MAX_HEAD / 2][KEYS];
  Packed values[MAX_HEAD][KEYS / 2]; // Two keys' values alternate, as AMX wants them.
} Block;

// Takes in a block for `count` queries from `first` on, which fit in one tile.
static inline void absorb_tile(Head head, int room, int first, int count, int group,
                               const Block *block, const Floats (*bias)[GROUPS],
                               float scale, int size) {
  Floats products[KEYS]; // A lane for each query.
  Packed weights[TILE_ROWS];
  int width = size / LANES;
  order_memory();
  _tile_zero(0);
  _tile_zero(1);
  for (int s = 0; s < size / STEP; s++) {
    _tile_loadd(2, head.queries + s * TILE_ROWS * room + first, 4 * room);
    _tile_loadd(3, block->keys[s], 64);
    _tile_dpbf16ps(0, 3, 2);
    _tile_loadd(3, block->keys[s] + TILE_ROWS, 64);
    _tile_dpbf16ps(1, 3, 2);
  }
  _tile_stored(0, products, 64);
  _tile_stored(1, products + TILE_ROWS, 64);
  order_memory();

  for (int lane = 0; lane < count; lane++) {
    int q = first + lane;
    Packed column = (Packed)(lane_numbers() * LANES + lane);
    Floats scores[GROUPS];
    for (int g = 0; g < GROUPS; g++)
      scores[g] = _mm512_i32gather_ps(column, products + g * LANES, 4) * scale + bias[q / group][g];
    Floats highest = _mm512_max_ps(scores[0], scores[1]);
    if (any_above(highest, head.best[q]))
      raise_best(head.best + q, greatest(highest), head.totals + q, head.sums + q * width, width);
    for (int g = 0; g < GROUPS; g++)
      head.totals[q] += scores[g] = power_of_two(scores[g] - head.best[q]);
    weights[lane] = (Packed)_mm512_cvtne2ps_pbh(scores[1], scores[0]);
  }
  for (int lane = count; lane < TILE_ROWS; lane++) // Their sums stay as they are.
    weights[lane] = (Packed){};

  order_memory();
  _tile_loadd(4, weights, 64);
  Floats *sums = head.sums + first * width;
  for (int d = 0; d < width; d += 2) {
    _tile_loadd(6, sums + d, 4 * size);
    _tile_loadd(7, sums + d + 1, 4 * size);
    _tile_loadd(5, block->values[d], 64);
    _tile_dpbf16ps(6, 4, 5);
    _tile_loadd(3, block->values[d + 1], 64);
    _tile_dpbf16ps(7, 4, 3);
    _tile_stored(6, sums + d, 4 * size);
    _tile_stored(7, sums + d + 1, 4 * size);
  }
  order_memory();
}

static int attend_with_amx(Attention a) {
  int group = a.heads / a.kv_heads, size = a.size, width = size / LANES;
  int count = a.queries * group, room = (count / TILE_ROWS + 2) * TILE_ROWS;
  int height = count < TILE_ROWS ? count : TILE_ROWS;
  size_t head_bytes = room * (sizeof(Floats) * (1 + width) + sizeof(float) + 2 * size);
  char *memory = aligned_alloc(sizeof(Floats), head_bytes * a.kv_heads);
  if (!memory)
    return 1;
  Head heads[a.kv_heads];

#pragma omp parallel num_threads(a.threads) if (a.threads > 1)
  {
    int first = a.kv_heads * omp_get_thread_num() / omp_get_num_threads();
    int end = a.kv_heads * (omp_get_thread_num() + 1) / omp_get_num_threads();
    for (int kv_head = first; kv_head < end; kv_head++) {
      Head *head = heads + kv_head;
      head->totals = memset(memory + head_bytes * kv_head, 0, head_bytes);
      head->sums = head->totals + room;
      head->best = (float *)(head->sums + room * width);
      head->queries = (uint32_t *)(head->best + room);
      for (int q = 0; q < count; q++) {
        const uint16_t *query = query_of(&a, q / group, kv_head * group + q % group);
        head->best[q] = LOWEST;
        for (int pair = 0; pair < size / 2; pair++)
          memcpy(head->queries + pair * room + q, query + 2 * pair, 4);
      }
    }

    configure_tiles(1 << 4 | 1 << 6 | 1 << 7, height);
    Block block;
    Floats bias[MAX_QUERIES][GROUPS];
    for (int t = 0; t < a.keys; t += KEYS) {
      read_mask(&a, t, bias);
      int sharing = t < a.common ? a.queries : 1;
      for (int kv_head = first; kv_head < end; kv_head++)
        for (int from = 0; from < a.queries; from += sharing) {
          for (int j = 0; j < KEYS; j += 2) {
            const uint16_t *even = fetch(&a, from, t + j, kv_head);
            const uint16_t *odd = fetch(&a, from, t + j + 1, kv_head);
            for (int s = 0; s < size / STEP; s++, even += STEP, odd += STEP) {
              block.keys[s][j] = _mm512_loadu_si512(even);
              block.keys[s][j + 1] = _mm512_loadu_si512(odd);
              Packed one = _mm512_loadu_si512(even + size), two = _mm512_loadu_si512(odd + size);
              block.values[2 * s][j / 2] = _mm512_unpacklo_epi16(one, two);
              block.values[2 * s + 1][j / 2] = _mm512_unpackhi_epi16(one, two);
            }
          }
          for (int q = from * group, last = (from + sharing) * group; q < last; q += height)
            absorb_tile(heads[kv_head], room, q, last - q < height ? last - q : height, group,
                        &block, bias, a.scale, size);
        }
    }
    _tile_release();

    for (int kv_head = first; kv_head < end; kv_head++)
      for (int q = 0; q < count; q++) {
        Floats *sums = heads[kv_head].sums + q * width;
        float total = sum_of_lanes(heads[kv_head].totals[q]);
        uint16_t *output = output_of(&a, q / group, kv_head * group + q % group);
        // Packing puts the values back in the order that unpacking took them out of.
        for (int d = 0; d < width; d += 2) {
          Bits low = (Bits)(sums[d] / total) + 0x8000, high = (Bits)(sums[d + 1] / total) + 0x8000;
          _mm512_storeu_si512(output + d * LANES,
                              _mm512_packus_epi32((Packed)(low >> 16), (Packed)(high >> 16)));
        }
      }
  }
  free(memory);
  return 0;
}
