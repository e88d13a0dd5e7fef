// Weights that only need widening: bf16, fp16, fp32, and int8 with a scale for each output. DENSE is their dtype.

#define SCALING UNSCALED
enum { BITS = DENSE == FLOAT32 ? 32 : DENSE == INT8 ? 8 : 16, STEP = CACHE_LINE * 8 / BITS };

INLINE Operand decode(const char *at, int v, Floats zero) { return load_operand_as(DENSE, at + v * OPERAND_VALUES * BITS / 8); }
