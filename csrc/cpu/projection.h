// One projection of a wave's rows, shared among threads.

// out[r] = (x[r] times its expert's matrix) * scale * row_factors[r] + bias, for each row of a wave.
typedef struct {
    const Linear *linear;
    const float *const *x;     // each from `pack_row`
    const float *row_factors;  // may be NULL
    Rows out;
    const Wave *wave;
} Projection;

INLINE const Matmul *matmul_of(const Linear *linear) { return (const Matmul *)linear->matmul; }

static Grid grid_of(const Tensor *t, int64_t expert) {
    int64_t size = size_of(t->dtype);
    return (Grid){t->address ? span_of(t, expert, 0).at : NULL, t->dtype, t->stride[1] * size, t->stride[2] * size};
}

static Matrix matrix_of(const Linear *linear, int64_t expert) {
    return (Matrix){
        .data = grid_of(&linear->data, expert),
        .scale = grid_of(&linear->group_scale, expert),
        .zero = grid_of(&linear->zero, expert),
        .inputs = linear->inputs,
        .outputs = linear->data.shape[1],
        .groups = linear->group_scale.shape[2],
    };
}

static int64_t packed_width(const Linear *linear) { return matmul_of(linear)->packed_width(linear->inputs); }

// Packing or activating a value takes about as long as reading this many weights.
enum { PACK_COST = 16 };

// Makes `to` a row that the projection can read, of `from` times `factor`.
static void pack_row(const Linear *linear, float *to, Span from, float factor) {
    matmul_of(linear)->pack(to, from, linear->inputs, factor, linear->power_of_two_scales);
}

static void scale_and_add_bias(const Projection *p, const Block *block, int64_t begin, int64_t end) {
    const Tensor *scales = &p->linear->output_scale, *biases = &p->linear->bias;
    if (!scales->address && !biases->address && !p->row_factors) return;
    float scale[PIECE], bias[PIECE];
    for (; begin < end; begin += PIECE) {
        int64_t count = least(PIECE, end - begin);
        if (scales->address) read_floats(scale, span_of(scales, block->expert, begin), count);
        if (biases->address) read_floats(bias, span_of(biases, block->expert, begin), count);
        for (int64_t row = block->first; row < block->first + block->rows; row++) {
            float *out = row_at(p->out, row) + begin;
            for (int64_t i = 0; i < count; i += LANES) {
                Floats value = load(out + i);
                if (scales->address) value *= load(scale + i);
                if (p->row_factors) value *= p->row_factors[row];
                if (biases->address) value += load(bias + i);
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
    const Matrix shape = matrix_of(p->linear, 0);
    const int64_t unit = units->width, per_block = divide_up(shape.outputs, unit);
    while (begin < end) {
        const Block *block = &p->wave->blocks[begin / per_block];
        int64_t first = begin % per_block, count = least(per_block - first, end - begin);
        begin += count;
        const Matrix next = matrix_of(p->linear, block[begin < end].expert);
        Product product = {
            .w = matrix_of(p->linear, block->expert),
            .begin = first * unit,
            .end = least((first + count) * unit, shape.outputs),
            .next = begin < end ? &next : NULL,
            .x = p->x + block->first,
            .rows = block->rows,
            .out = {row_at(p->out, block->first), p->out.pitch},
            .gathered = {row_at(p->wave->gathered, block->first), p->wave->gathered.pitch},
        };
        matmul_of(p->linear)->multiply(&product);
        // Whole vectors are read from these rows, and stale memory there could be slow subnormals.
        if (product.end == shape.outputs)
            for (int64_t row = 0; row < block->rows; row++) memset(row_at(product.out, row) + product.end, 0, sizeof(Floats));
        scale_and_add_bias(p, block, product.begin, product.end);
    }
}

enum { GATHERS_PER_BLOCK = BLOCK_ROWS / GATHERED_ROWS };

static void gather_rows(const void *context, int64_t begin, int64_t end) {
    const Projection *p = context;
    for (int64_t i = begin; i < end; i++) {
        const Block *block = &p->wave->blocks[i / GATHERS_PER_BLOCK];
        const int64_t first = block->first + i % GATHERS_PER_BLOCK * GATHERED_ROWS, left = block->first + block->rows - first;
        if (left > 0) matmul_of(p->linear)->gather(row_at(p->wave->gathered, first), p->x + first, least(left, GATHERED_ROWS), p->linear->inputs);
    }
}

static void project(const Team *team, const Projection *p) {
    const Matrix shape = matrix_of(p->linear, 0);
    int64_t width = DOT_PANEL;
    if (!matmul_of(p->linear)->takes_dots(&shape)) {
        // A unit's width is the length of its runs of memory, so it is as wide as keeps every thread busy.
        width = p->wave->rows <= TILE_ROWS * p->wave->count ? THIN_OUTER_STRIP : OUTER_STRIP;
        while (width > 128 && p->wave->count * divide_up(shape.outputs, width) < 4 * team->threads) width /= 2;
    } else if (matmul_of(p->linear)->gather && p->wave->rows > p->wave->count) {
        parallel_for(team, p->wave->count * GATHERS_PER_BLOCK, 4 * shape.inputs, gather_rows, p);
    }
    int64_t count = p->wave->count * divide_up(shape.outputs, width);
    parallel_for(team, count, least(width, shape.outputs) * shape.inputs, project_units, &(Units){p, width});
}
