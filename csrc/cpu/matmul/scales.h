// The scales of a tile, in fp32. They multiply each step's partial sums, so no weight is ever rounded.
//
// Each kind of scaling defines `Scales`, `find_scales` to ready them for a tile, and `scale_of` and `zero_of`
// for a row, an output and an input that count from the tile's first.

// Inputs per tile, so that its rows stay in L1.
#if defined(FIXED_POINT)
enum { DOT_DEPTH = 2048 };
#else
enum { DOT_DEPTH = 4096 / VALUE_BYTES };
#endif

// Where a packed row of FP8 keeps its scales.
INLINE int64_t row_scales_start(int64_t inputs) { return round_up(inputs, FP8_BLOCK); }

// Rows `x` by outputs [begin, end) and inputs [first, first + depth).
typedef struct {
    const float *const *x;
    int64_t rows, begin, end, first, depth;
} Extent;

#if SCALING == BY_GROUP

enum { SCALE_ROOM = 8192, LEAST_GROUP = 16, LARGEST_ZERO = 16 };
_Static_assert(DOT_PANEL * DOT_DEPTH / LEAST_GROUP <= SCALE_ROOM, "a panel's scales must fit, a tile's depth at a time");

// The first of the consecutive inputs that fall to a lane in each step.
INLINE int first_of_lane(int lane) {
#if defined(FIXED_POINT)
    lane = lane / 4 * 2 + lane % 2 + lane / 2 % 2 * LANES / 2;  // as `every_other_lane` leaves them
#endif
    return lane * (STEP / LANES);
}

typedef struct {
    Ints lane_groups;        // each lane's group, from the step's first
    int shift;               // from inputs to groups
    int64_t pitch, offset;   // of an output's scales, and of the tile's first among them
    int64_t begin, first;    // the output and the group that the buffers start with
    _Alignas(CACHE_LINE) float scale[SCALE_ROOM + 2 * LANES], zero[HAS_ZERO ? SCALE_ROOM + 2 * LANES : 1];
} Scales;

INLINE void start_scales(Scales *s, const Matrix *w) {
    s->shift = w->groups == 1 ? 62 : __builtin_ctzll(w->inputs / w->groups);
    s->begin = s->first = -1;
}

static void widen_groups(float *to, const Grid *g, int64_t begin, int64_t outputs, int64_t first, int64_t groups) {
    Span span = {(char *)element_at(g, begin, first), groups == 1 ? g->output_step : g->input_step, g->dtype};
    if (groups == 1 || g->output_step == groups * g->input_step) return read_floats(to, span, outputs * groups);
    for (int64_t i = 0; i < outputs; i++) read_floats(to + i * groups, (Span){span.at + i * g->output_step, span.step, span.dtype}, groups);
}

static void find_scales(Scales *s, const Matrix *w, const Extent *e) {
    const int64_t outputs = e->end - e->begin, padded = round_up(outputs, 4), first_group = e->first >> s->shift;
    // All of these outputs' groups if there is room, since they usually lie together.
    const bool all = padded * w->groups <= SCALE_ROOM;
    const int64_t first = all ? 0 : first_group;
    if (s->begin != e->begin || s->first != first) {
        s->begin = e->begin;
        s->first = first;
        s->pitch = all ? w->groups : least(DOT_DEPTH >> s->shift, w->groups - first);
        const int64_t count = outputs * s->pitch, slack = (padded - outputs) * s->pitch + LANES;
        widen_groups(s->scale, &w->scale, e->begin, outputs, first, s->pitch);
        memset(s->scale + count, 0, slack * sizeof(float));
        if (HAS_ZERO) {
            widen_groups(s->zero, &w->zero, e->begin, outputs, first, s->pitch);
            memset(s->zero + count, 0, slack * sizeof(float));
            // A zero point out of range must not pass for another.
            for (int64_t i = 0; i < count; i += LANES) store(s->scale + i, pick(load(s->zero + i) > (float)LARGEST_ZERO, splat(NAN), load(s->scale + i)));
        }
    }
    s->offset = first_group - first;
    // Lanes past the end of a very short row take the last group. Their sums are zero, but what follows it could be NaN.
    for (int i = 0; i < LANES; i++) s->lane_groups[i] = least(first_of_lane(i), e->depth - 1) >> s->shift;
}

INLINE Floats of_lanes(const Scales *s, const float *groups, int64_t output, int64_t input) {
    return look_up(groups + output * s->pitch + s->offset + (input >> s->shift), s->lane_groups);
}

INLINE Floats scale_of(const Scales *s, int row, int64_t output, int64_t input) { return of_lanes(s, s->scale, output, input); }
INLINE Floats zero_of(const Scales *s, int64_t output, int64_t input) { return HAS_ZERO ? of_lanes(s, s->zero, output, input) : splat(0); }

#else

// Each row's scale times the weights', for each block of inputs.
typedef struct {
    float products[TILE_ROWS][DOT_DEPTH / FP8_BLOCK];
} Scales;

INLINE void start_scales(Scales *s, const Matrix *w) {}

// The outputs lie within one block.
INLINE void find_scales(Scales *s, const Matrix *w, const Extent *e) {
    if (SCALING == UNSCALED) return;
    const int64_t first = e->first / FP8_BLOCK, start = row_scales_start(w->inputs);
    for (int64_t block = first; block * FP8_BLOCK < e->first + e->depth; block++) {
        float scale = 1;
        if (w->scale.at) memcpy(&scale, element_at(&w->scale, e->begin / FP8_BLOCK, block), sizeof scale);
        for (int64_t r = 0; r < e->rows; r++) s->products[r][block - first] = e->x[r][start + block] * scale;
    }
}

INLINE Floats scale_of(const Scales *s, int row, int64_t output, int64_t input) { return splat(s->products[row][(uint64_t)input / FP8_BLOCK]); }
INLINE Floats zero_of(const Scales *s, int64_t output, int64_t input) { return splat(0); }

#endif
