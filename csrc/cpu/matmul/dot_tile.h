// The register tiles of dot products: a few rows by a few outputs, with each sum along the lanes.

// AMD's processors, which alone have SSE4a, read fastest in one stream that is asked for a little way ahead. Intel's
// own prefetcher does best with several streams that lie in different pages.
#if defined(__SSE4A__)
enum { ONE_STREAM = true };
#else
enum { ONE_STREAM = false };
#endif

// With each step, a tile asks for as many of the next weights as it has outputs. Distances are in bytes.
typedef struct {
    uintptr_t at;
    int64_t apart, per_step, per_output;
} Lookahead;

typedef struct {
    Tile tile;
    int64_t begin, end;  // outputs, counted from the panel's first
    int64_t last;        // the input at which the last step starts
    bool adds;           // to what `out` holds
    bool is_only_tile;
    Lookahead ahead;
    Decoded *decoded;    // room for the panel, in the order in which tiles read it, or NULL
} DotTile;

enum { WIDEST = 4 };

// The outputs that a tile sums at once. That has no effect on any sum's order.
INLINE int dot_width(int rows) {
    // A few rows of bf16 pairs wait for memory whatever the width, and one output at a time is read as one stream.
    if (SCALING == UNSCALED && ONE_STREAM && LANE_VALUES == 2 && BITS == 16 && rows <= 4) return 1;
    // FP8's partial sums start afresh at each step, so one row needs few outputs to hide their latency.
    if (SCALING == BY_BLOCK && ONE_STREAM && rows == 1) return LANE_VALUES == 2 ? 1 : 2;
    if (rows == 1) return WIDEST;  // which gives enough sums to hide a multiply's latency
    if (SCALING == UNSCALED) return TILE_WIDTH;
    // Partial sums need registers too.
    return rows <= 2 && bytes_of(STEP) <= CACHE_LINE ? TILE_WIDTH : TILE_WIDTH / 2;
}

INLINE void sum_tile(const DotTile *t, int rows, bool is_decoded) {
    const Tile *tile = &t->tile;
    const int width = dot_width(rows);
    const int64_t depth = tile->depth, last = t->last;
    const char *x[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) x[r] = (const char *)tile->x[r] + packed_bytes(tile->first);
    const int64_t apart = t->ahead.apart, per_step = t->ahead.per_step;
    // On AMD's processors, weights that are read once can stay out of L3, which then keeps the caller's code and data.
    const bool is_passing = ONE_STREAM && !is_decoded && t->is_only_tile;
    const Decoded *decoded = t->decoded;
    for (int64_t output = t->begin; output < t->end; output += width) {
        Floats sums[TILE_ROWS][4];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int c = 0; c < 4; c++) sums[r][c] = splat(0);
        const char *w = tile->w + (output - t->begin) * tile->pitch;
        uintptr_t ahead = t->ahead.at + output * t->ahead.per_output;
        for (int64_t k = 0, packed = 0; k < depth; k += STEP, packed += packed_bytes(STEP), ahead += per_step) {
            UNROLL for (int c = 0; c < width; c++) {
                UNROLL for (int line = 0; line < bytes_of(STEP); line += CACHE_LINE) {
                    if (is_passing) __builtin_prefetch((const void *)(ahead + c * apart + line), 0, 0);
                    else prefetch(ahead + c * apart + line, rows);
                }
            }
            const int64_t input = SCALING == BY_GROUP ? least(k, last) : k;
            const char *steps[TILE_ROWS];
            UNROLL for (int r = 0; r < rows; r++) steps[r] = x[r] + packed;
            dot_step(tile, rows, width, steps, is_decoded ? (const char *)decoded : w + bytes_of(input), is_decoded, output, input, sums);
            if (is_decoded) decoded += width;
        }

        // Four vectors are summed at once, so a narrow tile takes several rows together.
        UNROLL for (int r = 0; r < rows; r += 4 / width) {
            Floats four[4];
            UNROLL for (int i = 0; i < 4; i++) four[i] = sums[least(r + i / width, rows - 1)][i % width];
            const Four totals = sum_lanes(four[0], four[1], four[2], four[3]);
            UNROLL for (int i = 0; i < 4; i += width) {
                if (r + i / width == rows) break;
                float *out = row_at(tile->out, r + i / width) + output;
                Four total = {0};
                if (t->adds) memcpy(&total, out, width * sizeof(float));
                total += (Four){totals[i], totals[(i + 1) % 4], totals[(i + 2) % 4], totals[(i + 3) % 4]};
                memcpy(out, &total, width * sizeof(float));
            }
        }
    }
}

INLINE void dot_tile(const DotTile *t, int rows) { sum_tile(t, rows, false); }
DEFINE_HEIGHTS(DOT_TILES, dot_tile, const DotTile)

// Each tile would decode the same weights again, so from DECODE_ONCE_ROWS on they are decoded once, into memory. The
// sums are the same either way. That does not pay if they come out as fp32, which is as slow to read back as to decode.
#if defined(FIXED_POINT)
enum { DECODES_ONCE = true };
#else
enum { DECODES_ONCE = LANE_VALUES == 2 && BITS == 8 };
#endif
enum { DECODE_ONCE_ROWS = 24 };
_Static_assert(DECODE_ONCE_ROWS >= (TILE_ROWS - 1) * (TILE_ROWS - 2), "`tile_height` must give only its two largest heights");

static void decode_tile(const DotTile *t) {
    const Tile *tile = &t->tile;
    const int width = dot_width(TILE_ROWS);
    const int64_t depth = tile->depth, last = t->last;
    Decoded *to = t->decoded + t->begin * (depth / STEP);
    for (int64_t output = t->begin; output < t->end; output += width) {
        const char *w = tile->w + (output - t->begin) * tile->pitch;
        for (int64_t k = 0; k < depth; k += STEP) {
            const int64_t input = SCALING == BY_GROUP ? least(k, last) : k;
            UNROLL for (int c = 0; c < width; c++) *to++ = decode_step(tile, w + c * tile->pitch + bytes_of(input), output + c, input);
        }
    }
}

static void decoded_tile(const DotTile *t, int64_t rows) {
    if (rows == TILE_ROWS) sum_tile(t, TILE_ROWS, true);
    else sum_tile(t, TILE_ROWS - 1, true);
}
