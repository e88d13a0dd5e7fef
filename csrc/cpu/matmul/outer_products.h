// The kernel for a matrix whose outputs are contiguous: each lane is an output, and inputs are broadcast.

enum { OUTER_DEPTH = 32 * LANE_VALUES, OUTER_WIDTH = TILE_WIDTH * LANES };

// The next weights: OUTER_DEPTH runs of `width` bytes, `pitch` apart. A line of four of them is asked for
// whenever the tiles have read `period` bytes.
typedef struct {
    uintptr_t at;
    int64_t pitch, width, period, column, wait;
} Quarters;

typedef struct {
    Tile tile;
    Quarters ahead;
} OuterTile;

// Vector `c` of outputs, for the input at `w`, and with PAIRS for the next one too.
INLINE Operand outer_weights(const char *w, int64_t pitch, int c) {
#if defined(PAIRS)
    return interleave(decode(w, c / 2, splat(0)), decode(w + pitch, c / 2, splat(0)), c % 2);
#elif defined(FP8)
    return decode_narrowly(w, c);  // on AVX2, `decode` loads more codes than this tile is wide
#else
    return decode(w, c, splat(0));
#endif
}

INLINE void prefetch_quarters(Quarters *ahead, int rows) {
    UNROLL for (int i = 0; i < 4; i++) prefetch(ahead->at + i * (OUTER_DEPTH / 4) * ahead->pitch + ahead->column, rows);
    ahead->column += CACHE_LINE;
    if (ahead->column >= ahead->width) {
        ahead->column = 0;
        ahead->at += ahead->pitch;
    }
}

INLINE void outer_tile(OuterTile *t, int rows) {
    const Tile *tile = &t->tile;
    const char *x[TILE_ROWS];
    Floats sums[TILE_ROWS][TILE_WIDTH];
    UNROLL for (int r = 0; r < rows; r++) {
        x[r] = (const char *)tile->x[r] + packed_bytes(tile->first);
        UNROLL for (int c = 0; c < TILE_WIDTH; c++) sums[r][c] = splat(0);
    }
    const char *w = tile->w;
    const int64_t depth = tile->depth, pitch = tile->pitch;
    int64_t wait = t->ahead.wait;
    for (int64_t k = 0; k < depth; k += LANE_VALUES, w += LANE_VALUES * pitch) {
        if ((wait -= bytes_of(LANE_VALUES * OUTER_WIDTH)) < 0) {
            prefetch_quarters(&t->ahead, rows);
            wait += t->ahead.period;
        }
        Operand weights[TILE_WIDTH];
        UNROLL for (int c = 0; c < TILE_WIDTH; c++) weights[c] = outer_weights(w, pitch, c);
        UNROLL for (int r = 0; r < rows; r++) {
            Operand inputs = broadcast_lane(x[r] + k * VALUE_BYTES);
            UNROLL for (int c = 0; c < TILE_WIDTH; c++) sums[r][c] = accumulate(inputs, weights[c], sums[r][c]);
        }
    }
    t->ahead.wait = wait;

    const Rows outs = tile->out;
    const bool adds = tile->first > 0;
    UNROLL for (int r = 0; r < rows; r++) {
        UNROLL for (int c = 0; c < TILE_WIDTH; c++) {
            float *out = row_at(outs, r) + c * LANES;
            Floats sum = SCALING == UNSCALED ? sums[r][c] : sums[r][c] * scale_of(&tile->scales, r, 0, 0);
            store(out, adds ? load(out) + sum : sum);
        }
    }
}

DEFINE_HEIGHTS(OUTER_TILES, outer_tile, OuterTile)

static void multiply_by_outer_products(const Product *p) {
    const Matrix *w = &p->w;
    char spare[OUTER_DEPTH * OUTER_WIDTH * BITS / 8];
    const int64_t strip = p->rows <= TILE_ROWS ? THIN_OUTER_STRIP : OUTER_STRIP;
    OuterTile t;
    Tile *tile = &t.tile;
    for (int64_t begin = p->begin; begin < p->end; begin += strip) {
        const int64_t end = least(begin + strip, p->end);
        for (tile->first = 0; tile->first < w->inputs; tile->first += OUTER_DEPTH) {
            const int64_t depth = least(OUTER_DEPTH, w->inputs - tile->first);
            tile->depth = round_up(depth, LANE_VALUES);
            const char *next = tile->first + depth < w->inputs ? weight_at(w, begin, tile->first + depth)
                               : end < p->end                 ? weight_at(w, end, 0)
                               : p->next                      ? p->next->data.at
                                                              : weight_at(w, begin, tile->first);
            t.ahead = (Quarters){(uintptr_t)next, w->data.input_step, bytes_of(end - begin), divide_up(p->rows, TILE_ROWS) * 4 * CACHE_LINE};
            for (int64_t row = 0, height; row < p->rows; row += height) {
                height = tile_height(p->rows - row);
                tile->x = p->x + row;
                for (int64_t output = begin; output < end; output += OUTER_WIDTH) {
                    const int64_t width = least(OUTER_WIDTH, end - output);
                    if (output % FP8_BLOCK == 0) find_scales(&tile->scales, w, &(Extent){tile->x, height, output, output + width, tile->first, depth});
                    aim(tile, spare, weight_at(w, output, tile->first), w->data.output_step, w->data.input_step, depth, width, tile->depth, OUTER_WIDTH);
                    tile->out = (Rows){row_at(p->out, row) + output, p->out.pitch};
                    OUTER_TILES[height](&t);
                }
            }
        }
    }
}
