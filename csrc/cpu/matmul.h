// Multiplies fp32 rows by one expert's matrix, which is read in place in its own dtype.
//
// There is a kernel for each way that the matrix can lie in memory. In both, the order of an output's sum
// depends only on the matrix's shape, so its bits do not depend on the other rows or on the thread count.

enum {
    TILE_ROWS = 6,
    TILE_WIDTH = REGISTERS == 32 ? 4 : 2,  // vectors of weights, so that 6 x TILE_WIDTH sums stay in registers

    // Inputs contiguous: each sum is a dot product along the lanes.
    DOT_DEPTH = 1024,  // inputs per tile, so that its rows stay in L1
    DOT_PANEL = 32,    // outputs that stay in L2 while every row passes over them

    // Outputs contiguous: each lane is an output, and inputs are broadcast.
    OUTER_DEPTH = 32,
    OUTER_WIDTH = TILE_WIDTH * LANES,
    OUTER_STRIP = 512,        // outputs whose sums stay in L2 while the inputs pass over them
    THIN_OUTER_STRIP = 2048,  // the same for one tile of rows
};

// Steps are in bytes.
typedef struct {
    const char *at;
    Dtype dtype;
    int64_t inputs, outputs, input_step, output_step;
} Matrix;

INLINE bool takes_dots(const Matrix *w) { return llabs(w->input_step) <= llabs(w->output_step); }

INLINE const char *weight_at(const Matrix *w, int64_t input, int64_t output) {
    return w->at + input * w->input_step + output * w->output_step;
}

// Asks for the weights that come next at the pace at which the present ones are used up, which keeps memory
// busy during the arithmetic however many rows there are. It walks their four quarters abreast, since the
// hardware's own prefetcher does best with several streams that lie in different pages.
typedef struct {
    uintptr_t run;
    int64_t pitch, quarter, width, column;  // in bytes
    int64_t period, wait;                   // in steps of a tile
} Lookahead;

// The weights are `runs` contiguous runs of `length`, and the present ones serve `rows` rows.
INLINE Lookahead look_ahead(const char *start, int64_t pitch, int64_t runs, int64_t length, Dtype dtype, int64_t rows) {
    int64_t period = divide_up(rows, TILE_ROWS) * 4 * CACHE_LINE / (TILE_WIDTH * LANES * size_of(dtype));
    return (Lookahead){(uintptr_t)start, pitch, runs / 4 * pitch, length * size_of(dtype), 0, period, 1};
}

INLINE void prefetch(Lookahead *ahead, bool into_l1) {
    UNROLL for (int i = 0; i < 4; i++) {
        const void *line = (const void *)(ahead->run + i * ahead->quarter + ahead->column);
        if (into_l1) __builtin_prefetch(line, 0, 3);
        else __builtin_prefetch(line, 0, 2);
    }
    ahead->column += CACHE_LINE;
    if (ahead->column >= ahead->width) {
        ahead->column = 0;
        ahead->run += ahead->pitch;
    }
}

// A tile adds to `out` the product of inputs [first, first + depth) of `x` and the weights at `w`.
typedef struct {
    const float *const *x;
    int64_t first, depth;
    const char *w;
    int64_t pitch;  // bytes between the contiguous runs of `w`
    Rows out;
    Lookahead ahead;
} Tile;

INLINE void multiply_tile(Tile *tile, bool dots, Dtype dtype, int rows) {
    const float *x[TILE_ROWS];
    Floats sums[TILE_ROWS][4];
    UNROLL for (int r = 0; r < rows; r++) {
        x[r] = tile->x[r] + tile->first;
        UNROLL for (int c = 0; c < 4; c++) sums[r][c] = splat(0);
    }
    const char *w = tile->w;
    const int64_t depth = tile->depth, vector = LANES * size_of(dtype);
    const int64_t across = dots ? tile->pitch : vector, along = dots ? vector : tile->pitch;
    int64_t wait = tile->ahead.wait;
    for (int64_t k = 0; k < depth; k += dots ? LANES : 1, w += along) {
        if (!--wait) {
            prefetch(&tile->ahead, rows <= 4);  // a thin tile leaves room in L1
            wait = tile->ahead.period;
        }
        Floats weights[TILE_WIDTH];
        UNROLL for (int c = 0; c < TILE_WIDTH; c++) weights[c] = load_as(dtype, w + c * across);
        UNROLL for (int r = 0; r < rows; r++) {
            Floats input = dots ? load(x[r] + k) : splat(x[r][k]);
            UNROLL for (int c = 0; c < TILE_WIDTH; c++) sums[r][c] = multiply_add(input, weights[c], sums[r][c]);
        }
    }
    tile->ahead.wait = wait;

    const Rows outs = tile->out;
    const bool adds = tile->first > 0;
    UNROLL for (int r = 0; r < rows; r++) {
        float *out = row_at(outs, r);
        if (dots) {
            Four before = {0};
            if (adds) memcpy(&before, out, TILE_WIDTH * sizeof(float));
            Four total = before + sum_lanes(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
            memcpy(out, &total, TILE_WIDTH * sizeof(float));
        } else {
            UNROLL for (int c = 0; c < TILE_WIDTH; c++)
                store(out + c * LANES, adds ? load(out + c * LANES) + sums[r][c] : sums[r][c]);
        }
    }
}

typedef void TileKernel(Tile *tile);

#define EACH_HEIGHT(F, ...) F(__VA_ARGS__, 1) F(__VA_ARGS__, 2) F(__VA_ARGS__, 3) F(__VA_ARGS__, 4) F(__VA_ARGS__, 5) F(__VA_ARGS__, 6)
#define EACH_DTYPE(F, dots) \
    EACH_HEIGHT(F, dots, BFLOAT16) EACH_HEIGHT(F, dots, FLOAT16) EACH_HEIGHT(F, dots, FLOAT32) EACH_HEIGHT(F, dots, INT8)
#define DEFINE_TILE(dots, dtype, rows) \
    static void tile_##dots##_##dtype##_##rows(Tile *tile) { multiply_tile(tile, dots, dtype, rows); }
#define LIST_TILE(dots, dtype, rows) [dots][dtype][rows] = tile_##dots##_##dtype##_##rows,

EACH_DTYPE(DEFINE_TILE, 0)
EACH_DTYPE(DEFINE_TILE, 1)
static TileKernel *const TILE_KERNELS[2][INT8 + 1][TILE_ROWS + 1] = {EACH_DTYPE(LIST_TILE, 0) EACH_DTYPE(LIST_TILE, 1)};

// Outputs [begin, end) of `x` times `w`. `next` is where the weights after these start, if known.
typedef struct {
    Matrix w;
    int64_t begin, end;
    const char *next;
    const float *const *x;  // each is zero from its end to the next whole vector
    int64_t rows;
    Rows out;
} Product;

// Rows are shared evenly among the tiles, since a thin tile does the least with each weight that it loads.
INLINE int64_t tile_height(int64_t rows_left) { return divide_up(rows_left, divide_up(rows_left, TILE_ROWS)); }

// Points `tile` at `count` runs of `length` weights, `step` bytes apart within a run. If they do not fill
// the tile, or are not contiguous, they go through `spare` and are padded with zeros.
INLINE void aim(Tile *tile, char *spare, Span first, int64_t pitch, int64_t count, int64_t length, int64_t full_count,
                int64_t full_length) {
    int64_t size = size_of(first.dtype);
    tile->w = first.at;
    tile->pitch = pitch;
    if (first.step == size && count == full_count && length == full_length) return;
    tile->w = memset(spare, 0, full_count * full_length * size);
    tile->pitch = full_length * size;
    for (int64_t i = 0; i < count; i++) copy_strided(spare + i * tile->pitch, size, first.at + i * pitch, first.step, size, length);
}

static void multiply_by_dots(const Product *p) {
    const Matrix *w = &p->w;
    char spare[TILE_WIDTH * DOT_DEPTH * sizeof(float)];
    // One tile of rows reads each weight once, so its panel only sets how far it looks ahead.
    const int64_t thin_panel = w->inputs * size_of(w->dtype) <= 4096 ? 16 : 4;
    const int64_t panel = p->rows <= TILE_ROWS ? thin_panel : DOT_PANEL;
    Tile tile;
    for (int64_t begin = p->begin; begin < p->end; begin += panel) {
        int64_t end = least(begin + panel, p->end);
        const char *next = end < p->end ? weight_at(w, 0, end) : p->next ? p->next : weight_at(w, 0, begin);
        tile.ahead = look_ahead(next, w->output_step, panel, w->inputs, w->dtype, p->rows);
        for (int64_t row = 0, height; row < p->rows; row += height) {
            height = tile_height(p->rows - row);
            tile.x = p->x + row;
            for (tile.first = 0; tile.first < w->inputs; tile.first += tile.depth) {
                // A ragged end is a tile of its own, so that only it is copied.
                int64_t left = w->inputs - tile.first, length = left < LANES ? left : least(DOT_DEPTH, left - left % LANES);
                tile.depth = round_up(length, LANES);
                for (int64_t output = begin; output < end; output += TILE_WIDTH) {
                    Span first = {(char *)weight_at(w, tile.first, output), w->input_step, w->dtype};
                    aim(&tile, spare, first, w->output_step, least(TILE_WIDTH, end - output), length, TILE_WIDTH, tile.depth);
                    tile.out = (Rows){row_at(p->out, row) + output, p->out.pitch};
                    TILE_KERNELS[true][w->dtype][height](&tile);
                }
            }
        }
    }
}

static void multiply_by_outer_products(const Product *p) {
    const Matrix *w = &p->w;
    char spare[OUTER_DEPTH * OUTER_WIDTH * sizeof(float)];
    const int64_t strip = p->rows <= TILE_ROWS ? THIN_OUTER_STRIP : OUTER_STRIP;
    Tile tile;
    for (int64_t begin = p->begin; begin < p->end; begin += strip) {
        int64_t end = least(begin + strip, p->end);
        for (tile.first = 0; tile.first < w->inputs; tile.first += OUTER_DEPTH) {
            tile.depth = least(OUTER_DEPTH, w->inputs - tile.first);
            const char *next = tile.first + tile.depth < w->inputs ? weight_at(w, tile.first + tile.depth, begin)
                               : end < p->end                      ? weight_at(w, 0, end)
                               : p->next                           ? p->next
                                                                   : weight_at(w, tile.first, begin);
            tile.ahead = look_ahead(next, w->input_step, OUTER_DEPTH, end - begin, w->dtype, p->rows);
            for (int64_t row = 0, height; row < p->rows; row += height) {
                height = tile_height(p->rows - row);
                tile.x = p->x + row;
                for (int64_t output = begin; output < end; output += OUTER_WIDTH) {
                    Span first = {(char *)weight_at(w, tile.first, output), w->output_step, w->dtype};
                    aim(&tile, spare, first, w->input_step, tile.depth, least(OUTER_WIDTH, end - output), tile.depth, OUTER_WIDTH);
                    tile.out = (Rows){row_at(p->out, row) + output, p->out.pitch};
                    TILE_KERNELS[false][w->dtype][height](&tile);
                }
            }
        }
    }
}
