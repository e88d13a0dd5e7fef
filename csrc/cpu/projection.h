// One projection of many experts' rows, shared among threads.
//
// Rows are sorted by expert and handled a wave at a time, so scratch memory stays small and in cache at
// any batch size. A wave is a list of blocks, each holding rows of one expert.

enum {
    BLOCK_ROWS = 96,          // few enough to stay in L2, and enough that arithmetic hides the weights' trip
    WAVE_BYTES = 4 << 20,     // the scratch that a wave aims for
    WAVE_BYTES_MOST = 64 << 20,
};

typedef struct {
    int64_t expert, first, rows;  // `first` counts from the start of the wave
} Block;

typedef struct {
    const int64_t *offsets;  // [experts + 1], ascending
    int64_t experts, capacity;
    Block *blocks;
    int64_t count, first, rows, expert;  // the present wave: its blocks, its rows, and the expert it ended in
} Wave;

// Room for waves of up to `rows` rows, each of which needs `floats` of scratch.
static Wave allocate_wave(Scratch *scratch, const int64_t *offsets, int64_t experts, int64_t rows, int64_t floats) {
    int64_t bytes = floats * sizeof(float);
    int64_t capacity = least(most(WAVE_BYTES / bytes, BLOCK_ROWS), WAVE_BYTES_MOST / bytes);
    capacity = most(1, least(capacity, rows));
    return (Wave){.offsets = offsets, .experts = experts, .capacity = capacity, .blocks = allocate(scratch, capacity, sizeof(Block))};
}

static void rewind_waves(Wave *wave) {
    wave->first = wave->offsets[0];
    wave->rows = wave->expert = 0;
}

static bool next_wave(Wave *wave) {
    wave->first += wave->rows;
    wave->rows = wave->count = 0;
    while (wave->expert < wave->experts) {
        int64_t left = wave->offsets[wave->expert + 1] - wave->first - wave->rows;
        if (!left) {
            wave->expert++;
            continue;
        }
        int64_t rows = divide_up(left, divide_up(left, least(BLOCK_ROWS, wave->capacity)));
        if (wave->rows + rows > wave->capacity) break;
        wave->blocks[wave->count++] = (Block){wave->expert, wave->rows, rows};
        wave->rows += rows;
    }
    return wave->rows > 0;
}

// out[r] = (x[r] times its expert's matrix) * scale * row_factors[r] + bias, for each row of a wave.
typedef struct {
    const Tensor *weights, *bias, *scale;
    bool in_out;
    const float *const *x;
    const float *row_factors;  // may be NULL
    Rows out;
    const Wave *wave;
} Projection;

static Matrix matrix_of(const Projection *p, int64_t expert) {
    const Tensor *t = p->weights;
    int in = p->in_out ? 1 : 2, out = p->in_out ? 2 : 1;
    int64_t size = size_of(t->dtype);
    return (Matrix){span_of(t, expert, 0).at, t->dtype, t->shape[in], t->shape[out], t->stride[in] * size, t->stride[out] * size};
}

static void scale_and_add_bias(const Projection *p, const Block *block, int64_t begin, int64_t end) {
    float scale[PIECE], bias[PIECE];
    for (; begin < end; begin += PIECE) {
        int64_t count = least(PIECE, end - begin);
        if (p->scale->address) read_floats(scale, span_of(p->scale, block->expert, begin), count);
        if (p->bias->address) read_floats(bias, span_of(p->bias, block->expert, begin), count);
        for (int64_t row = block->first; row < block->first + block->rows; row++) {
            float *out = row_at(p->out, row) + begin;
            for (int64_t i = 0; i < count; i += LANES) {
                Floats value = load(out + i);
                if (p->scale->address) value *= load(scale + i);
                if (p->row_factors) value *= p->row_factors[row];
                if (p->bias->address) value += load(bias + i);
                store(out + i, value);
            }
        }
    }
}

// Threads claim each block's outputs in units.
typedef struct {
    const Projection *projection;
    int64_t width;
} Units;

static void project_units(const void *context, int64_t begin, int64_t end) {
    const Units *units = context;
    const Projection *p = units->projection;
    const Matrix shape = matrix_of(p, 0);
    const int64_t unit = units->width, per_block = divide_up(shape.outputs, unit);
    while (begin < end) {
        const Block *block = &p->wave->blocks[begin / per_block];
        int64_t first = begin % per_block, count = least(per_block - first, end - begin);
        begin += count;
        Product product = {
            .w = matrix_of(p, block->expert),
            .begin = first * unit,
            .end = least((first + count) * unit, shape.outputs),
            .next = begin < end ? matrix_of(p, block[1].expert).at : NULL,
            .x = p->x + block->first,
            .rows = block->rows,
            .out = {row_at(p->out, block->first), p->out.pitch},
        };
        if (takes_dots(&shape)) multiply_by_dots(&product);
        else multiply_by_outer_products(&product);
        // Whole vectors are read from these rows, and stale memory there could be slow subnormals.
        if (product.end == shape.outputs)
            for (int64_t row = 0; row < block->rows; row++) memset(row_at(product.out, row) + product.end, 0, sizeof(Floats));
        if (p->scale->address || p->bias->address || p->row_factors) scale_and_add_bias(p, block, product.begin, product.end);
    }
}

static void project(const Team *team, const Projection *p) {
    const Matrix shape = matrix_of(p, 0);
    int64_t width = DOT_PANEL;
    if (!takes_dots(&shape)) {
        // A unit's width is the length of its runs of memory, so it is as wide as keeps every thread busy.
        width = p->wave->rows <= TILE_ROWS * p->wave->count ? THIN_OUTER_STRIP : OUTER_STRIP;
        while (width > 128 && p->wave->count * divide_up(shape.outputs, width) < 4 * team->threads) width /= 2;
    }
    int64_t count = p->wave->count * divide_up(shape.outputs, width);
    parallel_for(team, count, least(width, shape.outputs) * shape.inputs, project_units, &(Units){p, width});
}
