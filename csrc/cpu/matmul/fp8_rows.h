// Packs a row that comes as FP8. It keeps the caller's codes and scales, which rounding its values again need not.

#if SCALING == BY_BLOCK
static void pack_fp8(float *to, Span codes, Span scales, int64_t inputs) {
    for (int64_t first = 0; first < inputs; first += FP8_BLOCK) {
        float values[FP8_BLOCK] = {0}, scale[LANES];
        read_floats(values, skip(codes, first), least(FP8_BLOCK, inputs - first));
        read_floats(scale, skip(scales, first / FP8_BLOCK), 1);
        to[row_scales_start(inputs) + first / FP8_BLOCK] = scale[0] * DECODED_SCALE;
        for (int i = 0; i < FP8_BLOCK; i += OPERAND_VALUES)
            store((char *)to + (first + i) * VALUE_BYTES, (Floats)load_operand_as(FLOAT32, values + i));
    }
}
#else
#define pack_fp8 NULL
#endif
