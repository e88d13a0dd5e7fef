// Multiplies 4-bit weights by bf16 rows in integers, since one instruction takes four times as many bytes as floats.
//
// Each run of 16 inputs is rounded to 16-bit multiples of a power of two, which is exact for every bf16 value down
// to 1/128 of the run's largest. The high and the low bytes are multiplied separately, and a lane sums one run exactly.
// Where outliers make that rounding coarser than bf16's own, what it left over is multiplied in a second pass.

enum { RUN = 16 };

// A step of a packed row. Byte b of a lane of vector v is input `input_in_run(v, b)` of the lane's run.
typedef struct {
    Bits high[4], low[4];  // signed
    Floats unit;
    Floats correction;  // what the weights' offset adds to each run's product, negated
} FixedStep;

INLINE int input_in_run(int v, int byte) { return v / 2 * 8 + 2 * byte + v % 2; }

INLINE int64_t packed_bytes(int64_t inputs) { return (uint64_t)inputs / STEP * sizeof(FixedStep); }

// A packed row is its steps, room for those of its remainder, and a flag that says whether it has one.
INLINE int64_t remainder_start(int64_t inputs) { return packed_bytes(round_up(inputs, STEP)) / sizeof(float); }
static int64_t packed_width(int64_t inputs) { return 2 * remainder_start(inputs) + 1; }

INLINE const float *remainder_of(const float *row, int64_t inputs) {
    return row[2 * remainder_start(inputs)] ? row + remainder_start(inputs) : NULL;
}

// Vector i of `runs` gets input i of each lane's run.
static void read_runs(Floats runs[RUN], Span from, int64_t first, int64_t inputs, float factor) {
    float values[STEP + LANES], transposed[RUN][LANES];
    const int64_t count = least(STEP, inputs - first);
    if (count < STEP) memset(values, 0, sizeof values);
    read_floats(values + (steps_back(inputs) ? STEP - count : 0), skip(from, first), count);
    for (int lane = 0; lane < LANES; lane++) {
        const float *run = values + first_of_lane(lane);
        UNROLL for (int i = 0; i < RUN; i++) transposed[i][lane] = run[i];
    }
    for (int i = 0; i < RUN; i++) runs[i] = load(transposed[i]) * factor;
}

INLINE Ints larger(Ints a, Ints b) { return (Ints)pick(a > b, (Floats)a, (Floats)b); }

// Leaves in `runs` what the rounding lost. A run that is not finite gets NaN as its unit.
static void round_runs(char *to, Floats runs[RUN]) {
    Ints largest = (Ints)splat(0x1p-110f);  // keeps the unit normal
    for (int i = 0; i < RUN; i++) largest = larger((Ints)magnitude(runs[i]), largest);
    // The margin keeps the high byte below 128 after the low one has borrowed from it.
    const Bits exponent = ((Bits)largest + 0x20000) >> 23;
    const Floats unit = (Floats)((exponent - 14) << 23), inverse = (Floats)((254 + 14 - exponent) << 23);
    FixedStep step = {.unit = pick(largest < 0x7f800000, unit * LEVEL_UNIT, splat(NAN))};
    Floats total = splat(0);
    for (int v = 0; v < 4; v++) {
        UNROLL for (int byte = 0; byte < 4; byte++) {
            Floats *x = &runs[input_in_run(v, byte)];
            // Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits.
            const Floats shifted = multiply_add(*x, inverse, splat(0x1.8p23f)), count = shifted - 0x1.8p23f;
            step.low[v] |= ((Bits)shifted & 0xff) << 8 * byte;
            step.high[v] |= (((Bits)shifted + 0x80) >> 8 & 0xff) << 8 * byte;
            total += count;
            *x = multiply_add(-count, unit, *x);
        }
    }
    step.correction = total * -(float)LEVEL_OFFSET * step.unit;
    memcpy(to, &step, sizeof step);
}

// The sums that say whether a row needs its remainder.
typedef struct {
    int64_t nonzero, exponents;
    double lost;
} Rounding;

static void add_sizes(Rounding *r, const Floats runs[RUN]) {
    Ints nonzero = {0}, exponents = {0};
    for (int i = 0; i < RUN; i++) {
        nonzero -= runs[i] != 0.0f;
        exponents += (Ints)magnitude(runs[i]) >> 23;
    }
    for (int lane = 0; lane < LANES; lane++) r->nonzero += nonzero[lane], r->exponents += exponents[lane];
}

// A run's losses are about equal, so its largest stands for them all. Their squares could overflow fp32.
static void add_losses(Rounding *r, const Floats lost[RUN]) {
    Ints largest = {0};
    for (int i = 0; i < RUN; i++) largest = larger((Ints)magnitude(lost[i]), largest);
    for (int lane = 0; lane < LANES; lane++) r->lost += RUN * (double)((Floats)largest)[lane] * ((Floats)largest)[lane];
}

// Whether the root mean square loss may be above 2^-8 of the geometric mean of the values, which outliers hardly move.
static bool lost_too_much(const Rounding *r) {
    return r->nonzero && r->lost > ldexp(r->nonzero, 2 * (r->exponents / r->nonzero - 127 - 8));
}

static void pack(float *to, Span from, int64_t inputs, float factor, bool power_of_two_scales) {
    Floats runs[RUN];
    Rounding rounding = {0};
    for (int64_t first = 0; first < inputs; first += STEP) {
        read_runs(runs, from, first, inputs, factor);
        add_sizes(&rounding, runs);
        round_runs((char *)to + packed_bytes(first), runs);
        add_losses(&rounding, runs);
    }
    const bool has_remainder = lost_too_much(&rounding);
    to[2 * remainder_start(inputs)] = has_remainder;
    for (int64_t first = 0; has_remainder && first < inputs; first += STEP) {
        char *step = (char *)(to + remainder_start(inputs)) + packed_bytes(first);
        read_runs(runs, from, first, inputs, factor);
        round_runs(step, runs);
        round_runs(step, runs);
    }
}

typedef struct {
    Bytes vectors[4];
} Decoded;

INLINE Decoded decode_step(const Tile *tile, const char *w, int64_t output, int64_t input) {
    const Floats first = load(w), second = load(w + sizeof(Bits));
    Decoded step;
    UNROLL for (int v = 0; v < 4; v++) step.vectors[v] = offset_levels((Bytes)(every_other_lane(first, second, v / 2) >> v % 2 * 4) & 15);
    return step;
}

INLINE Decoded weights_of(const Tile *tile, const char *w, bool is_decoded, int c, int64_t output, int64_t input) {
    return is_decoded ? ((const Decoded *)w)[c] : decode_step(tile, w + c * tile->pitch, output + c, input);
}

// Vectors 0 to 3 are the high bytes, and 4 to 7 the low ones.
INLINE Bytes bytes_of_row(const char *step, int v) {
    return (Bytes)load(step + (v < 4 ? offsetof(FixedStep, high) : offsetof(FixedStep, low)) + v % 4 * sizeof(Bits));
}

// `products` is each lane's sum of its run's weights times its inputs. That is below 2^24, so fp32 holds it exactly.
INLINE Floats add_runs(Floats sum, Ints products, const char *step, Floats scale, Floats zero) {
    const Floats unit = load(step + offsetof(FixedStep, unit)), correction = load(step + offsetof(FixedStep, correction));
    return multiply_add(multiply_add(to_floats(products), unit, HAS_ZERO ? correction * zero : correction), scale, sum);
}

INLINE void dot_step(const Tile *tile, int rows, int width, const char *const x[], const char *w, bool is_decoded,
                     int64_t output, int64_t input, Floats sums[][4]) {
#if defined(SUMS_FOUR_BYTES)
    // Each product is a chain of eight instructions. The processor overlaps few of those, so they advance together.
    Decoded weights[4];
    Ints products[TILE_ROWS][4];
    UNROLL for (int c = 0; c < width; c++) weights[c] = weights_of(tile, w, is_decoded, c, output, input);
    UNROLL for (int v = 0; v < 8; v++) {
        UNROLL for (int r = 0; r < rows; r++) {
            const Bytes inputs = bytes_of_row(x[r], v);
            UNROLL for (int c = 0; c < width; c++) {
                const Ints sum = v == 0 ? (Ints){0} : v == 4 ? (Ints)((Bits)products[r][c] << 8) : products[r][c];
                products[r][c] = add_byte_products(sum, weights[c].vectors[v % 4], inputs);
            }
        }
    }
    Floats scale[4], zero[4];
    UNROLL for (int c = 0; c < width; c++) {
        scale[c] = scale_of(&tile->scales, 0, output + c, input);
        zero[c] = zero_of(&tile->scales, output + c, input);
    }
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int c = 0; c < width; c++) sums[r][c] = add_runs(sums[r][c], products[r][c], x[r], scale[c], zero[c]);
#else
    UNROLL for (int c = 0; c < width; c++) {
        const Decoded weights = weights_of(tile, w, is_decoded, c, output, input);
        const Floats scale = scale_of(&tile->scales, 0, output + c, input), zero = zero_of(&tile->scales, output + c, input);
        UNROLL for (int r = 0; r < rows; r++) {
            // Weights are at most 24, so eight products fit in 16 bits.
            Words highs = {0}, lows = {0};
            UNROLL for (int v = 0; v < 4; v++) {
                highs += pairs_of_byte_products(weights.vectors[v], bytes_of_row(x[r], v));
                lows += pairs_of_byte_products(weights.vectors[v], bytes_of_row(x[r], 4 + v));
            }
            sums[r][c] = add_runs(sums[r][c], sum_pairs_times(highs, 256) + sum_pairs_times(lows, 1), x[r], scale, zero);
        }
    }
#endif
}
