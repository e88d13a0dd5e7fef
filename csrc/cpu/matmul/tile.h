// What the two kinds of register tile share: their arguments, their prefetching, and their ragged edges.

enum { TILE_WIDTH = REGISTERS == 32 ? 4 : 2 };  // vectors of weights, so that 6 x TILE_WIDTH sums stay in registers

INLINE int64_t bytes_of(int64_t weights) { return BITS < 8 ? weights >> 1 : weights * (BITS / 8); }

// A packed format's elements are its bytes.
enum { ELEMENT_BYTES = BITS < 8 ? 1 : BITS / 8 };

INLINE const char *weight_at(const Matrix *w, int64_t output, int64_t input) {
    return element_at(&w->data, output, bytes_of(input) / ELEMENT_BYTES);
}

// Tiles ask for the weights that come next at the pace at which the present ones are used up, which keeps memory
// busy during the arithmetic however many rows there are.
INLINE void prefetch(uintptr_t address, int rows) {
#if defined(FIXED_POINT) && defined(USE_AVX512) && !defined(__SSE4A__)
    const bool into_l1 = false;  // that is slower on Intel's
#else
    const bool into_l1 = rows <= 4;  // a thin tile leaves room there
#endif
    if (into_l1) __builtin_prefetch((const void *)address, 0, 3);
    else __builtin_prefetch((const void *)address, 0, 2);
}

// A tile adds to `out` the product of inputs [first, first + depth) of `x` and the weights at `w`.
typedef struct {
    const float *const *x;
    int64_t first, depth;
    const char *w;
    int64_t pitch;  // bytes between the contiguous runs of `w`
    Rows out;
    Scales scales;
} Tile;

// Where steps do not divide the inputs, the last one goes back to end with them, and the rows are zero where it
// repeats the one before. That spares a copy of each output's ragged end, but only finite weights can be repeated.
INLINE bool steps_back(int64_t inputs) { return SCALING == BY_GROUP && inputs >= STEP; }

// Defines KERNELS[rows], each of which is `tile` with a constant height.
#define DEFINE_HEIGHT(tile, Type, rows) static void tile##_##rows(Type *t) { tile(t, rows); }
#define DEFINE_HEIGHTS(KERNELS, tile, Type)                                                \
    DEFINE_HEIGHT(tile, Type, 1) DEFINE_HEIGHT(tile, Type, 2) DEFINE_HEIGHT(tile, Type, 3) \
    DEFINE_HEIGHT(tile, Type, 4) DEFINE_HEIGHT(tile, Type, 5) DEFINE_HEIGHT(tile, Type, 6) \
    static void (*const KERNELS[TILE_ROWS + 1])(Type *) = {NULL, tile##_1, tile##_2, tile##_3, tile##_4, tile##_5, tile##_6};

// Rows are shared evenly among the tiles, since a thin tile does the least with each weight that it loads.
INLINE int64_t tile_height(int64_t rows_left) { return divide_up(rows_left, divide_up(rows_left, TILE_ROWS)); }

// Points `tile` at `count` runs of `length` weights, whose elements are `step` bytes apart. If they do not fill
// the tile, or are not contiguous, they go through `spare` and are padded with zeros.
INLINE void aim(Tile *tile, char *spare, const char *first, int64_t step, int64_t pitch, int64_t count, int64_t length,
                int64_t full_count, int64_t full_length) {
    tile->w = first;
    tile->pitch = pitch;
    if (step == ELEMENT_BYTES && count == full_count && length == full_length) return;
    tile->pitch = bytes_of(full_length);
    tile->w = memset(spare, 0, full_count * tile->pitch);
    for (int64_t i = 0; i < count; i++)
        copy_strided(spare + i * tile->pitch, ELEMENT_BYTES, first + i * pitch, step, ELEMENT_BYTES, bytes_of(length) / ELEMENT_BYTES);
}
