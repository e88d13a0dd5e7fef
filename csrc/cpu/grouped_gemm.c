// grouped_gemm: pack a wave of rows, project it, and narrow the result.

typedef struct {
    const GroupedGemmArgs *args;
    Wave wave;
    Rows in, out;
} GroupedGemm;

static void pack_rows(const void *context, int64_t begin, int64_t end) {
    const GroupedGemm *g = context;
    for (int64_t row = begin; row < end; row++)
        pack_row(&g->args->linear, row_at(g->in, row), span_of(&g->args->rows, g->wave.first + row, 0), 1);
}

static void narrow_rows(const void *context, int64_t begin, int64_t end) {
    const GroupedGemm *g = context;
    for (int64_t row = begin; row < end; row++)
        write_floats(span_of(&g->args->out, g->wave.first + row, 0), row_at(g->out, row), g->args->out.shape[1]);
}

int moe_grouped_gemm(const GroupedGemmArgs *args, const Team *team) {
    const int64_t experts = args->linear.data.shape[0], rows = args->rows.shape[0];
    const int64_t inputs = packed_width(&args->linear), outputs = args->out.shape[1];
    Scratch scratch = {0};
    int64_t *offsets = allocate(&scratch, experts + 1, sizeof *offsets);
    GroupedGemm g = {.args = args, .wave = allocate_wave(&scratch, team, offsets, experts, rows, pitch_for(inputs) + pitch_for(outputs))};
    g.in = allocate_rows(&scratch, g.wave.capacity, inputs);
    g.out = allocate_rows(&scratch, g.wave.capacity, outputs);
    const float **x = allocate(&scratch, g.wave.capacity, sizeof *x);
    if (scratch.failed) return release(&scratch);

    for (int64_t e = 0; e <= experts; e++) offsets[e] = least(rows, most(e ? offsets[e - 1] : 0, index_at(&args->offsets, e, 0)));
    zero_rows(&args->out, 0, offsets[0]);
    zero_rows(&args->out, offsets[experts], rows);

    for (int64_t row = 0; row < g.wave.capacity; row++) x[row] = row_at(g.in, row);
    const Projection projection = {&args->linear, x, NULL, g.out, &g.wave};
    for (rewind_waves(&g.wave); next_wave(&g.wave);) {
        parallel_for(team, g.wave.rows, inputs * PACK_COST, pack_rows, &g);
        project(team, &projection);
        parallel_for(team, g.wave.rows, outputs, narrow_rows, &g);
    }
    return release(&scratch);
}
