// Multiplies operands of fp32 or bf16: how a row is packed into them, and one step of a dot product.

enum { VECTORS = STEP / OPERAND_VALUES };

INLINE int64_t packed_bytes(int64_t inputs) { return inputs * VALUE_BYTES; }

// A packed row is padded with zeros to whole blocks. The scales of FP8 rows follow, one to a block.
static int64_t packed_width(int64_t inputs) { return row_scales_start(inputs) + divide_up(inputs, FP8_BLOCK); }

INLINE const float *remainder_of(const float *row, int64_t inputs) { return NULL; }

// Lines a row up with the format's decoded weights. A dot product does not care about order, so it is the rows that
// are shuffled and never the weights.
static void pack(float *to, Span from, int64_t inputs, float factor, bool power_of_two_scales) {
    for (int64_t first = 0; first < inputs; first += FP8_BLOCK) {
        float values[FP8_BLOCK];
        const int64_t count = least(FP8_BLOCK, inputs - first);
        if (count < FP8_BLOCK) memset(values, 0, sizeof values);
        read_floats(values, skip(from, first), count);
        if (factor != 1)
            for (int64_t i = 0; i < count; i += LANES) store(values + i, load(values + i) * factor);
        const float *ordered = values;
#if SCALING == BY_BLOCK
        to[row_scales_start(inputs) + first / FP8_BLOCK] = quantize_block(values, power_of_two_scales) * DECODED_SCALE;
#elif SCALING == BY_GROUP
        const int64_t ragged = count % STEP;
        if (ragged && steps_back(inputs)) {
            float *last = values + count - ragged;
            memmove(last + STEP - ragged, last, ragged * sizeof(float));
            memset(last, 0, (STEP - ragged) * sizeof(float));
        }
        float transposed[FP8_BLOCK];
        for (int step = 0; step < FP8_BLOCK; step += STEP)
            for (int i = 0; i < OPERAND_VALUES; i++)
                UNROLL for (int v = 0; v < VECTORS; v++) transposed[step + v * OPERAND_VALUES + i] = values[step + first_input(v) + i * VECTORS];
        ordered = transposed;
#endif
        for (int i = 0; i < FP8_BLOCK; i += OPERAND_VALUES)
            store((char *)to + (first + i) * VALUE_BYTES, (Floats)load_operand_as(FLOAT32, ordered + i));
    }
}

typedef struct {
    Operand vectors[VECTORS];
} Decoded;

INLINE Decoded decode_step(const Tile *tile, const char *w, int64_t output, int64_t input) {
    const Floats zero = zero_of(&tile->scales, output, input);
    Decoded step;
    UNROLL for (int v = 0; v < VECTORS; v++) step.vectors[v] = decode(w, v, zero);
    return step;
}

INLINE void dot_step(const Tile *tile, int rows, int width, const char *const x[], const char *w, bool is_decoded,
                     int64_t output, int64_t input, Floats sums[][4]) {
    Floats partial[TILE_ROWS][4];
    UNROLL for (int r = 0; r < rows; r++)
        UNROLL for (int c = 0; c < width; c++) partial[r][c] = SCALING == UNSCALED ? sums[r][c] : splat(0);
    Floats zero[4];
    UNROLL for (int c = 0; c < width; c++) zero[c] = zero_of(&tile->scales, output + c, input);
    UNROLL for (int v = 0; v < VECTORS; v++) {
        Operand weights[4];
        UNROLL for (int c = 0; c < width; c++)
            weights[c] = is_decoded ? ((const Decoded *)w)[c].vectors[v] : decode(w + c * tile->pitch, v, zero[c]);
        UNROLL for (int r = 0; r < rows; r++) {
            Operand inputs = load_operand(x[r] + v * sizeof(Operand));
            UNROLL for (int c = 0; c < width; c++) partial[r][c] = accumulate(inputs, weights[c], partial[r][c]);
        }
    }
    UNROLL for (int c = 0; c < width; c++)
        UNROLL for (int r = 0; r < rows; r++)
            sums[r][c] = SCALING == UNSCALED ? partial[r][c] : multiply_add(partial[r][c], scale_of(&tile->scales, r, output + c, input), sums[r][c]);
}
