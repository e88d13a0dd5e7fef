// The kernel for a matrix whose inputs are contiguous: each sum is a dot product along the lanes.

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
    Lookahead ahead;
} DotTile;

enum { WIDEST = 4 };

// The outputs that a tile sums at once. That has no effect on any sum's order.
INLINE int dot_width(int rows) {
    // A few rows of bf16 pairs wait for memory whatever the width, and one output at a time is read as one stream.
    if (SCALING == UNSCALED && ONE_STREAM && LANE_VALUES == 2 && BITS == 16 && rows <= 4) return 1;
    if (rows == 1) return WIDEST;  // which gives enough sums to hide a multiply's latency
    if (SCALING == UNSCALED) return TILE_WIDTH;
    // Partial sums need registers too.
    return rows <= 2 && bytes_of(STEP) <= CACHE_LINE ? TILE_WIDTH : TILE_WIDTH / 2;
}

INLINE void dot_tile(const DotTile *t, int rows) {
    const Tile *tile = &t->tile;
    const int width = dot_width(rows);
    const int64_t depth = tile->depth, last = t->last;
    const char *x[TILE_ROWS];
    UNROLL for (int r = 0; r < rows; r++) x[r] = (const char *)tile->x[r] + packed_bytes(tile->first);
    const int64_t apart = t->ahead.apart, per_step = t->ahead.per_step;
    for (int64_t output = t->begin; output < t->end; output += width) {
        Floats sums[TILE_ROWS][4];
        UNROLL for (int r = 0; r < rows; r++)
            UNROLL for (int c = 0; c < 4; c++) sums[r][c] = splat(0);
        const char *w = tile->w + (output - t->begin) * tile->pitch;
        uintptr_t ahead = t->ahead.at + output * t->ahead.per_output;
        for (int64_t k = 0, packed = 0; k < depth; k += STEP, packed += packed_bytes(STEP), ahead += per_step) {
            UNROLL for (int c = 0; c < width; c++)
                UNROLL for (int line = 0; line < bytes_of(STEP); line += CACHE_LINE) prefetch(ahead + c * apart + line, rows);
            const int64_t input = SCALING == BY_GROUP ? least(k, last) : k;
            const char *steps[TILE_ROWS];
            UNROLL for (int r = 0; r < rows; r++) steps[r] = x[r] + packed;
            dot_step(tile, rows, width, steps, w + bytes_of(input), output, input, sums);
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

DEFINE_HEIGHTS(DOT_TILES, dot_tile, const DotTile)

// One tile of rows reads each weight once, so its panel only sets how far it looks ahead.
static int64_t thin_panel(const Matrix *w) {
    int64_t panel = 4;
    while (panel < FP8_BLOCK && 2 * panel * bytes_of(w->inputs) <= (ONE_STREAM ? 8 << 10 : 32 << 10)) panel *= 2;
    return panel;
}

// The scales of a panel are few, so they are asked for all at once. It must be inlined: GCC drops a call of a
// function that only prefetches.
INLINE void prefetch_groups(const Matrix *w, const Grid *g, int64_t output, int64_t outputs) {
    if (SCALING != BY_GROUP || !g->at || g->output_step != w->groups * size_of(g->dtype)) return;
    const uintptr_t first = (uintptr_t)element_at(g, output, 0);
    for (int64_t i = 0; i < outputs * g->output_step; i += CACHE_LINE) __builtin_prefetch((const void *)(first + i), 0, 3);
}

// One tile of rows by one panel of outputs, `depth` inputs deep.
static void multiply_extent(DotTile *t, const Matrix *w, const Extent *e) {
    Tile *tile = &t->tile;
    char spare[WIDEST * DOT_DEPTH * BITS / 8];
    tile->x = e->x;
    tile->first = e->first;
    tile->depth = round_up(e->depth, STEP);
    find_scales(&tile->scales, w, e);
    const int64_t length = steps_back(w->inputs) ? e->depth : tile->depth;
    t->last = length - STEP;
    const bool in_place = w->data.input_step == ELEMENT_BYTES && e->depth == length;
    for (t->begin = 0; t->begin < e->end - e->begin; t->begin = t->end) {
        // Whole tiles go first, so that only a ragged one is copied.
        const int64_t left = e->end - e->begin - t->begin, room = in_place ? left : WIDEST * DOT_DEPTH / tile->depth;
        const int64_t count = left < WIDEST ? left : least(left, room) / WIDEST * WIDEST;
        t->end = t->begin + round_up(count, WIDEST);
        aim(tile, spare, weight_at(w, e->begin + t->begin, e->first), w->data.input_step, w->data.output_step, count, e->depth,
            t->end - t->begin, length);
        DOT_TILES[e->rows](t);
    }
}

INLINE int64_t extent_depth(int64_t inputs, int64_t left) {
    // The last extent needs a whole step to go back into.
    if (steps_back(inputs)) return left <= DOT_DEPTH ? left : left < DOT_DEPTH + STEP ? DOT_DEPTH - STEP : DOT_DEPTH;
    // A ragged end is an extent of its own, so that only it is copied.
    return left < STEP ? left : least(DOT_DEPTH, left - left % STEP);
}

// The part of the next panel that falls to an extent, whose rows are tile `index` of `tiles`.
INLINE Lookahead look_ahead(const char *next, int64_t pitch, bool abutting, int64_t panel, const Extent *e, int index, int tiles) {
    const int width = dot_width(e->rows), share = (int)bytes_of(e->depth) / tiles;
    const int64_t start = bytes_of(e->first) + index * share;
    if (ONE_STREAM && abutting)
        return (Lookahead){(uintptr_t)next + start * panel, bytes_of(STEP), (width * (int)bytes_of(STEP) + tiles - 1) / tiles, share};
    return (Lookahead){(uintptr_t)next + start, panel / width * pitch, ((int)bytes_of(STEP) + tiles - 1) / tiles, pitch / width};
}

static void multiply_panels(const Product *p, bool adds) {
    const Matrix *w = &p->w;
    const int64_t tiles = divide_up(p->rows, TILE_ROWS), panel = tiles == 1 ? thin_panel(w) : DOT_PANEL;
    const bool abutting = w->data.output_step == bytes_of(w->inputs);
    DotTile t;
    start_scales(&t.tile.scales, w);
    Extent e;
    for (e.begin = p->begin; e.begin < p->end; e.begin = e.end) {
        e.end = least((e.begin | (panel - 1)) + 1, p->end);  // a power of two, so no panel straddles two blocks of FP8
        // What follows the last panel may be another thread's, so that panel asks for itself.
        const Matrix *next = e.end == p->end && p->next ? p->next : w;
        const int64_t next_output = next != w ? 0 : e.end < p->end ? e.end : e.begin;
        prefetch_groups(next, &next->scale, next_output, panel);
        prefetch_groups(next, &next->zero, next_output, panel);
        for (int64_t row = 0, index = 0; row < p->rows; row += e.rows, index++) {
            e.rows = tile_height(p->rows - row);
            e.x = p->x + row;
            t.tile.out = (Rows){row_at(p->out, row) + e.begin, p->out.pitch};
            for (e.first = 0; e.first < w->inputs; e.first += e.depth) {
                e.depth = extent_depth(w->inputs, w->inputs - e.first);
                t.adds = adds || e.first;
                t.ahead = look_ahead(weight_at(next, next_output, 0), w->data.output_step, abutting, panel, &e, index, tiles);
                multiply_extent(&t, w, &e);
            }
        }
    }
}

static void multiply_by_dots(const Product *p) {
    multiply_panels(p, false);
    for (int64_t row = 0; row < p->rows;) {
        // Neighbours that have remainders share a tile.
        const float *x[TILE_ROWS];
        Product rest = {p->w, p->begin, p->end, NULL, x, 0, {row_at(p->out, row), p->out.pitch}};
        while (rest.rows < TILE_ROWS && row < p->rows && (x[rest.rows] = remainder_of(p->x[row++], p->w.inputs))) rest.rows++;
        if (rest.rows) multiply_panels(&rest, true);
    }
}
