// Reading and writing strided tensors of any dtype as fp32.

// Row-wise loops work on this many values at a time, on the stack.
enum { PIECE = 256, CACHE_LINE = 64 };

// Evenly spaced elements. `step` is in bytes.
typedef struct {
    char *at;
    int64_t step;
    Dtype dtype;
} Span;

// Rows of fp32.
typedef struct {
    float *data;
    int64_t pitch;
} Rows;

INLINE float *row_at(Rows rows, int64_t row) { return rows.data + row * rows.pitch; }
INLINE Span span_of_floats(float *row) { return (Span){(char *)row, sizeof *row, FLOAT32}; }

// Row `row` of a matrix, from `column` on.
INLINE Span span_of(const Tensor *t, int64_t row, int64_t column) {
    int64_t size = size_of(t->dtype);
    return (Span){(char *)t->address + (row * t->stride[0] + column * t->stride[1]) * size, t->stride[1] * size, t->dtype};
}

INLINE Span skip(Span span, int64_t count) { return (Span){span.at + count * span.step, span.step, span.dtype}; }

static void copy_strided(char *to, int64_t to_step, const char *from, int64_t from_step, int64_t size, int64_t count) {
    if (to_step == size && from_step == size) memcpy(to, from, count * size);
    else if (size == 1) for (int64_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, 1);
    else if (size == 2) for (int64_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, 2);
    else for (int64_t i = 0; i < count; i++) memcpy(to + i * to_step, from + i * from_step, 4);
}

// Fills `to` with zeros up to the next whole vector, so that no loop needs a scalar tail.
static void read_floats(float *to, Span from, int64_t count) {
    int64_t size = size_of(from.dtype), i = 0;
#define WHOLE_VECTORS(dtype) \
    case dtype: for (; i + LANES <= count; i += LANES) store(to + i, load_as(dtype, from.at + i * size_of(dtype))); break;
    if (from.step == size) {
        switch (from.dtype) {
            WHOLE_VECTORS(BFLOAT16) WHOLE_VECTORS(FLOAT16) WHOLE_VECTORS(FLOAT32)
            WHOLE_VECTORS(UINT8) WHOLE_VECTORS(FLOAT8_E4M3FN) WHOLE_VECTORS(E8M0)
            default: break;
        }
    }
    for (; i < count; i += LANES) {
        char gathered[sizeof(Floats)] = {0};
        copy_strided(gathered, size, from.at + i * from.step, from.step, size, least(LANES, count - i));
        store(to + i, load_as(from.dtype, gathered));
    }
}

// Reads `from` up to the next whole vector.
static void write_floats(Span to, const float *from, int64_t count) {
    if (to.dtype == FLOAT32) {
        copy_strided(to.at, to.step, (const char *)from, 4, 4, count);
        return;
    }
    for (int64_t i = 0; i < count; i += LANES) {
        Halves halves = to.dtype == BFLOAT16 ? to_bfloat16(load(from + i)) : to_float16(load(from + i));
        if (to.step == 2 && i + LANES <= count) memcpy(to.at + i * 2, &halves, sizeof halves);
        else copy_strided(to.at + i * to.step, to.step, (const char *)&halves, 2, 2, least(LANES, count - i));
    }
}

static float float_at(const Tensor *t, int64_t row, int64_t column) {
    Span span = span_of(t, row, column);
    if (t->dtype == FLOAT64) {
        double value;
        memcpy(&value, span.at, sizeof value);
        return (float)value;
    }
    float values[LANES];
    read_floats(values, span, 1);
    return values[0];
}

static int64_t index_at(const Tensor *t, int64_t row, int64_t column) {
    int32_t narrow;
    int64_t wide;
    if (t->dtype == INT32) return memcpy(&narrow, span_of(t, row, column).at, sizeof narrow), narrow;
    return memcpy(&wide, span_of(t, row, column).at, sizeof wide), wide;
}

// Zeroes rows of a contiguous matrix.
static void zero_rows(const Tensor *t, int64_t begin, int64_t end) {
    if (begin < end) memset(span_of(t, begin, 0).at, 0, (end - begin) * t->shape[1] * size_of(t->dtype));
}

// sum += factor * x, up to the next whole vector.
static void add_scaled(float *sum, const float *x, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES) store(sum + i, multiply_add(splat(factor), load(x + i), load(sum + i)));
}
