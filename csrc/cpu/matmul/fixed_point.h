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

// Each lane's sum of its run's weights times its inputs. It is below 2^24, so fp32 holds it exactly.
INLINE Ints multiply_runs(const Bytes weights[4], const char *step) {
    const char *high = step + offsetof(FixedStep, high), *low = step + offsetof(FixedStep, low);
#if defined(SUMS_FOUR_BYTES)
    Ints sum = {0};
    UNROLL for (int v = 0; v < 4; v++) sum = add_byte_products(sum, weights[v], (Bytes)load(high + v * sizeof(Bits)));
    sum = (Ints)((Bits)sum << 8);
    UNROLL for (int v = 0; v < 4; v++) sum = add_byte_products(sum, weights[v], (Bytes)load(low + v * sizeof(Bits)));
    return sum;
#else
    // Weights are at most 24, so eight products fit in 16 bits.
    Words highs = {0}, lows = {0};
    UNROLL for (int v = 0; v < 4; v++) {
        highs += pairs_of_byte_products(weights[v], (Bytes)load(high + v * sizeof(Bits)));
        lows += pairs_of_byte_products(weights[v], (Bytes)load(low + v * sizeof(Bits)));
    }
    return sum_pairs_times(highs, 256) + sum_pairs_times(lows, 1);
#endif
}

INLINE void dot_step(const Tile *tile, int rows, int width, const char *const x[], const char *w, int64_t output, int64_t input,
                     Floats sums[][4]) {
    UNROLL for (int c = 0; c < width; c++) {
        const char *at = w + c * tile->pitch;
        Bytes weights[4];
        UNROLL for (int v = 0; v < 4; v++)
            weights[v] = offset_levels((Bytes)(every_other_lane(load(at), load(at + sizeof(Bits)), v / 2) >> v % 2 * 4) & 15);
        const Floats scale = scale_of(&tile->scales, 0, output + c, input), zero = zero_of(&tile->scales, output + c, input);
        UNROLL for (int r = 0; r < rows; r++) {
            const Floats unit = load(x[r] + offsetof(FixedStep, unit)), correction = load(x[r] + offsetof(FixedStep, correction));
            const Floats product = multiply_add(to_floats(multiply_runs(weights, x[r])), unit, HAS_ZERO ? correction * zero : correction);
            sums[r][c] = multiply_add(product, scale, sums[r][c]);
        }
    }
}
