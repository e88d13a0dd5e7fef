// Turns a row into operands that line up with the format's decoded weights. A dot product does not care about
// order, so it is the rows that are shuffled and never the weights.

// Where steps do not divide the inputs, the last one goes back to end with them, and the rows are zero where it
// repeats the one before. That spares a copy of each output's ragged end, but only finite weights can be repeated.
INLINE bool steps_back(int64_t inputs) { return SCALING == BY_GROUP && inputs >= STEP; }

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
