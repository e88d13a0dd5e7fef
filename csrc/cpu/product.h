// What the ops ask of matmul.c: to pack a row, and to multiply packed rows by one expert's matrix.

enum {
    TILE_ROWS = 6,
    GATHERED_ROWS = 16,
    BLOCK_ROWS = 96,          // the most in a product: they stay in L2, and their arithmetic hides the weights' trip
    DOT_PANEL = 32,           // outputs that stay in L2 while every row passes over them
    OUTER_STRIP = 512,        // outputs whose sums stay in L2 while the inputs pass over them
    THIN_OUTER_STRIP = 2048,  // the same for one tile of rows
    FP8_BLOCK = 128,
};

// Elements by output and input. Steps are in bytes, and `at` is NULL if there are none.
typedef struct {
    const char *at;
    Dtype dtype;
    int64_t output_step, input_step;
} Grid;

INLINE const char *element_at(const Grid *g, int64_t output, int64_t input) {
    return g->at + output * g->output_step + input * g->input_step;
}

typedef struct {
    Grid data, scale, zero;
    int64_t inputs, outputs, groups;
} Matrix;

// Outputs [begin, end) of `x` times `w`, where `begin` is a multiple of DOT_PANEL, or of FP8_BLOCK for outer products.
typedef struct {
    Matrix w;
    int64_t begin, end;
    const Matrix *next;  // whose first weights come after these, if that is known
    const float *const *x;
    int64_t rows;
    Rows out;
    Rows gathered;  // what `gather` made of each GATHERED_ROWS rows, at the first of them
} Product;

typedef struct {
    int64_t (*packed_width)(int64_t inputs);  // in floats
    void (*pack)(float *to, Span from, int64_t inputs, float factor, bool power_of_two_scales);
    void (*gather)(float *to, const float *const *x, int64_t rows, int64_t inputs);  // for dot products, or NULL
    void (*multiply)(const Product *product);
    bool (*takes_dots)(const Matrix *w);  // and not outer products
    bool rounds_rows_to_fp8;
    void (*pack_fp8)(float *to, Span codes, Span scales, int64_t inputs);  // if it does, or NULL
} Matmul;
