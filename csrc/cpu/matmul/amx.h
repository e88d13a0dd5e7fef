// The kernel for a matrix whose inputs are contiguous, on Intel's AMX. It serves every batch size, so that a row's
// bits do not depend on the others.
//
// One operand of AMX is plain rows of bf16, which the weights already are. The other has a column for each token, so
// `gather` transposes the rows. The sums come out with a vector for each output, and are transposed back.

enum {
    AMX_STEP = 32,                                     // inputs in a tile
    AMX_DEPTH = SCALING == BY_BLOCK ? FP8_BLOCK : 512,  // inputs that are summed in the tiles
    AMX_AHEAD = 512,                                   // how far each output's weights are asked for in advance, in bytes
};
_Static_assert(DOT_PANEL == 2 * LANES && (int)GATHERED_ROWS == LANES, "a panel is two tiles, and a tile is square");

static void transpose(Floats v[LANES]) {
    const Bits low = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    UNROLL for (int round = 0; round < 4; round++) {
        Floats zipped[LANES];
        UNROLL for (int i = 0; i < LANES; i++)
            zipped[i] = _mm512_permutex2var_ps(v[i / 2], (__m512i)(low + i % 2 * 8), v[i / 2 + LANES / 2]);
        UNROLL for (int i = 0; i < LANES; i++) v[i] = zipped[i];
    }
}

// The columns are only as many as the rows. A tile's others then hold what follows, and their sums are never used.
static void gather(float *to, const float *const *x, int64_t rows, int64_t inputs) {
    if (rows == 1) return;  // it is its own column
    for (int64_t pair = 0; 2 * pair < inputs; pair += LANES) {
        Floats v[LANES];
        for (int r = 0; r < LANES; r++) v[r] = load(x[least(r, rows - 1)] + pair);
        transpose(v);
        for (int i = 0; i < LANES; i++) store(to + (pair + i) * rows, v[i]);
    }
}

// A panel of outputs, and the inputs that it has reached.
typedef struct {
    const Product *p;
    int64_t begin, outputs, first, depth;
    const char *next;  // the weights of the panel that follows
    const char *w;     // as bf16, in place or decoded
    int64_t pitch;
    int pass, passes;  // over these weights, each of which asks for its share of the coming ones
} AmxPanel;

// The line to ask for while `output` of the panel is at `input`.
INLINE uintptr_t coming_line(const AmxPanel *a, int64_t output, int64_t input) {
    const int64_t done = bytes_of(a->first + input), length = bytes_of(a->p->w.inputs), pitch = a->p->w.data.output_step;
    const uintptr_t here = (uintptr_t)weight_at(&a->p->w, a->begin, 0), next = (uintptr_t)a->next;
    return (done + AMX_AHEAD < length ? here : next - length) + done + AMX_AHEAD + output * pitch;
}

static void decode_panel(AmxPanel *a, Operand to[DOT_PANEL][AMX_DEPTH / AMX_STEP]) {
    const Matrix *w = &a->p->w;
    const int64_t depth = round_up(a->depth, STEP), share = DOT_PANEL / a->passes;
    if (a->outputs < DOT_PANEL) memset(to, 0, DOT_PANEL * sizeof *to);
    for (int64_t output = 0, asked = 0, due = 0; output < a->outputs; output++) {
        if ((due -= share) < 0) {
            for (int64_t k = 0; k < depth; k += CACHE_LINE / ELEMENT_BYTES) prefetch(coming_line(a, asked, k), LANES);
            asked++, due += DOT_PANEL;
        }
        char spare[AMX_DEPTH * ELEMENT_BYTES];
        Tile tile;
        aim(&tile, spare, weight_at(w, a->begin + output, a->first), w->data.input_step, 0, 1, a->depth, 1, depth);
        for (int64_t k = 0; k < depth; k += STEP) {
            Operand step[VECTORS];
            UNROLL for (int v = 0; v < VECTORS; v++) step[v] = decode(tile.w + bytes_of(k), v, splat(0));
            UNROLL for (int v = 0; v < VECTORS; v++) to[output][k / AMX_STEP + v] = step[v];
        }
    }
    a->w = (const char *)to;
    a->pitch = sizeof *to;
    a->pass++;
}

// Each column's scale times the weights'.
INLINE Floats column_scales(const AmxPanel *a, int64_t row) {
    if (SCALING == UNSCALED) return splat(1);
    const Matrix *w = &a->p->w;
    const int64_t block = a->first / FP8_BLOCK;
    float scale = 1, of_rows[LANES] = {0};
    if (w->scale.at) memcpy(&scale, element_at(&w->scale, a->begin / FP8_BLOCK, block), sizeof scale);
    for (int64_t r = 0; r < least(LANES, a->p->rows - row); r++) of_rows[r] = a->p->x[row + r][row_scales_start(w->inputs) + block];
    return load(of_rows) * scale;
}

// Adds to `sums` the panel times one or two tiles of rows. Tiles 0 to 3 are sums, 4 and 5 weights, and 6 and 7 rows.
INLINE void amx_pass(AmxPanel *a, int64_t row, int tiles, Floats sums[][DOT_PANEL]) {
    const Product *p = a->p;
    const float *x[2];
    int64_t columns[2];
    Floats scales[2], products[2][DOT_PANEL] __attribute__((aligned(CACHE_LINE)));
    UNROLL for (int t = 0; t < tiles; t++) {
        columns[t] = least(LANES, p->rows - row - t * LANES);
        x[t] = (columns[t] == 1 ? p->x[row + t * LANES] : row_at(p->gathered, row + t * LANES)) + a->first / 2 * columns[t];
        scales[t] = column_scales(a, row + t * LANES);
    }
    const int64_t from = a->pass * DOT_PANEL / a->passes, to = ++a->pass * DOT_PANEL / a->passes;
    __asm__ volatile("" ::: "memory");  // GCC does not know that loading a tile reads memory
    _tile_zero(0);
    _tile_zero(1);
    if (tiles == 2) {
        _tile_zero(2);
        _tile_zero(3);
    }
    for (int64_t k = 0; k < a->depth; k += AMX_STEP) {
        _tile_loadd(6, x[0] + k / 2 * columns[0], columns[0] * 4);
        _tile_loadd(4, a->w + 2 * k, a->pitch);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(5, a->w + 2 * k + LANES * a->pitch, a->pitch);
        _tile_dpbf16ps(1, 5, 6);
        if (tiles == 2) {
            _tile_loadd(7, x[1] + k / 2 * columns[1], columns[1] * 4);
            _tile_dpbf16ps(2, 4, 7);
            _tile_dpbf16ps(3, 5, 7);
        }
        if (bytes_of(k) % CACHE_LINE) continue;
        for (int64_t output = from; output < to; output++) prefetch(coming_line(a, output, k), LANES);
    }
    _tile_stored(0, products[0], sizeof(Floats));
    _tile_stored(1, products[0] + LANES, sizeof(Floats));
    if (tiles == 2) {
        _tile_stored(2, products[1], sizeof(Floats));
        _tile_stored(3, products[1] + LANES, sizeof(Floats));
    }
    UNROLL for (int t = 0; t < tiles; t++)
        for (int c = 0; c < DOT_PANEL; c++) sums[t][c] = multiply_add(products[t][c], scales[t], a->first ? sums[t][c] : splat(0));
}

static void multiply_by_dots(const Product *p) {
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } SHAPES = {1, {0}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&SHAPES);
    const Matrix *w = &p->w;
    Operand decoded[DOT_PANEL][AMX_DEPTH / AMX_STEP];
    Floats sums[BLOCK_ROWS / LANES][DOT_PANEL];
    AmxPanel a = {.p = p};
    for (a.begin = p->begin; a.begin < p->end; a.begin += DOT_PANEL) {
        a.outputs = least(DOT_PANEL, p->end - a.begin);
        // What follows the last panel may be another thread's, so that panel asks for itself.
        a.next = a.begin + DOT_PANEL < p->end ? weight_at(w, a.begin + DOT_PANEL, 0) : p->next ? p->next->data.at : weight_at(w, a.begin, 0);
        for (a.first = 0; a.first < w->inputs; a.first += AMX_DEPTH) {
            a.depth = least(AMX_DEPTH, w->inputs - a.first);
            const bool in_place = BITS == 16 && w->data.input_step == 2 && a.outputs == DOT_PANEL && a.depth % AMX_STEP == 0;
            a.w = weight_at(w, a.begin, a.first);
            a.pitch = w->data.output_step;
            a.pass = 0;
            a.passes = divide_up(p->rows, 2 * LANES) + !in_place;
            if (!in_place) decode_panel(&a, decoded);
            for (int64_t row = 0; row < p->rows; row += 2 * LANES) {
                if (p->rows - row > LANES) amx_pass(&a, row, 2, sums + row / LANES);
                else amx_pass(&a, row, 1, sums + row / LANES);
            }
        }
        for (int64_t row = 0; row < p->rows; row += LANES) {
            for (int64_t output = 0; output < a.outputs; output += LANES) {
                Floats *square = sums[row / LANES] + output;
                transpose(square);
                for (int64_t r = 0; r < least(LANES, p->rows - row); r++) store(row_at(p->out, row + r) + a.begin + output, square[r]);
            }
        }
    }
    _tile_release();  // which makes the thread cheaper to switch, and leaves other libraries a clean state
}
