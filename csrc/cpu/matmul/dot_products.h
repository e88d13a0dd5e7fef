// The kernel for a matrix whose inputs are contiguous. It takes a panel of outputs at a time through the tiles of rows.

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

// Gives `kernel` an extent's weights as they are stored.
static void run_on_extent(void (*kernel)(const DotTile *), DotTile *t, const Matrix *w, const Extent *e) {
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
        kernel(t);
    }
}

// One tile of rows by one panel of outputs, `depth` inputs deep.
INLINE void multiply_extent(DotTile *t, const Matrix *w, const Extent *e) {
    if (!DECODES_ONCE || !t->decoded) return run_on_extent(DOT_TILES[e->rows], t, w, e);
    // Decoding has set the rest of the tile.
    t->tile.x = e->x;
    t->begin = 0;
    find_scales(&t->tile.scales, w, e);
    decoded_tile(t, e->rows);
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

static void multiply_panels(const Product *p, bool adds, Decoded *decoded) {
    const Matrix *w = &p->w;
    const int64_t tiles = divide_up(p->rows, TILE_ROWS), panel = tiles == 1 ? thin_panel(w) : DOT_PANEL;
    const bool abutting = w->data.output_step == bytes_of(w->inputs);
    DotTile t;
    t.decoded = decoded;
    t.is_only_tile = tiles == 1;
    start_scales(&t.tile.scales, w);
    Extent e;
    for (e.begin = p->begin; e.begin < p->end; e.begin = e.end) {
        e.end = least((e.begin | (panel - 1)) + 1, p->end);  // a power of two, so no panel straddles two blocks of FP8
        // What follows the last panel may be another thread's, so that panel asks for itself.
        const Matrix *next = e.end == p->end && p->next ? p->next : w;
        const int64_t next_output = next != w ? 0 : e.end < p->end ? e.end : e.begin;
        prefetch_groups(next, &next->scale, next_output, panel);
        prefetch_groups(next, &next->zero, next_output, panel);
        for (e.first = 0; e.first < w->inputs; e.first += e.depth) {
            e.depth = extent_depth(w->inputs, w->inputs - e.first);
            e.x = p->x;
            e.rows = 0;
            t.adds = adds || e.first;
            if (DECODES_ONCE && decoded) run_on_extent(decode_tile, &t, w, &e);
            for (int64_t row = 0, index = 0; row < p->rows; row += e.rows, index++) {
                e.rows = tile_height(p->rows - row);
                e.x = p->x + row;
                t.tile.out = (Rows){row_at(p->out, row) + e.begin, p->out.pitch};
                t.ahead = look_ahead(weight_at(next, next_output, 0), w->data.output_step, abutting, panel, &e, index, tiles);
                multiply_extent(&t, w, &e);
            }
        }
    }
}

static void multiply_by_dots(const Product *p) {
    // Without the memory, the tiles decode for themselves.
    Scratch scratch = {0};
    const bool is_tall = DECODES_ONCE && p->rows >= DECODE_ONCE_ROWS;
    multiply_panels(p, false, is_tall ? allocate(&scratch, DOT_PANEL * DOT_DEPTH / STEP, sizeof(Decoded)) : NULL);
    release(&scratch);
    for (int64_t row = 0; row < p->rows;) {
        // Neighbours that have remainders share a tile.
        const float *x[TILE_ROWS];
        Product rest = {p->w, p->begin, p->end, NULL, x, 0, {row_at(p->out, row), p->out.pitch}};
        while (rest.rows < TILE_ROWS && row < p->rows && (x[rest.rows] = remainder_of(p->x[row++], p->w.inputs))) rest.rows++;
        if (rest.rows) multiply_panels(&rest, true, NULL);
    }
}
