// masked_experts: the waves of experts.c over rows that are already sorted. A dead row is neither read nor written.

// Row `row` of expert `expert`, in a tensor [E, capacity, columns].
static Span span_in_stack(const Tensor *t, int64_t expert, int64_t row) {
    if (!t->address) return (Span){0};
    Span span = span_of(t, expert, row);
    span.step = t->stride[2] * size_of(t->dtype);
    return span;
}

// The present wave's row `row`, which belongs to `experts_of_rows[row]`.
typedef struct {
    Experts experts;
    int32_t *experts_of_rows;
} MaskedExperts;

static Span live_row(const MaskedExperts *m, const Tensor *t, int64_t row) {
    const int64_t expert = m->experts_of_rows[row];
    return span_in_stack(t, expert, m->experts.wave.first + row - m->experts.offsets[expert]);
}

static void pack_live_rows(const void *context, int64_t begin, int64_t end) {
    const MaskedExperts *m = context;
    const Experts *e = &m->experts;
    for (int64_t row = begin; row < end; row++)
        pack_input(&e->args->gate_up, row_at(e->x, row), live_row(m, &e->args->x, row), live_row(m, &e->args->x_scale, row), row_at(e->down, row));
}

static void write_live_rows(const void *context, int64_t begin, int64_t end) {
    const MaskedExperts *m = context;
    const Experts *e = &m->experts;
    for (int64_t row = begin; row < end; row++) write_floats(live_row(m, &e->args->out, row), row_at(e->down, row), e->hidden);
}

int moe_masked_experts(const MaskedExpertsArgs *args, const Team *team) {
    const int64_t capacity = args->x.shape[1];
    Scratch scratch = {0};
    MaskedExperts m = {start_experts(args, &scratch)};
    Experts *e = &m.experts;
    if (scratch.failed) return release(&scratch);

    // Each count is read once, so rows stay in bounds even if another thread changes it meanwhile.
    e->offsets[0] = 0;
    for (int64_t expert = 0; expert < e->experts; expert++)
        e->offsets[expert + 1] = e->offsets[expert] + least(capacity, most(0, index_at(&args->counts, expert, 0)));
    allocate_waves(e, &scratch, team, e->offsets[e->experts]);
    e->x = allocate_rows(&scratch, e->wave.capacity, e->packed_hidden);
    m.experts_of_rows = allocate(&scratch, e->wave.capacity, sizeof *m.experts_of_rows);
    if (scratch.failed) return release(&scratch);

    for (int64_t row = 0; row < e->wave.capacity; row++) e->x_rows[row] = row_at(e->x, row);
    for (rewind_waves(&e->wave); next_wave(&e->wave);) {
        for (const Block *block = e->wave.blocks; block < e->wave.blocks + e->wave.count; block++)
            for (int64_t row = 0; row < block->rows; row++) m.experts_of_rows[block->first + row] = block->expert;
        parallel_for(team, e->wave.rows, e->hidden * PACK_COST, pack_live_rows, &m);
        apply_experts(e, team);
        parallel_for(team, e->wave.rows, e->hidden, write_live_rows, &m);
    }
    return release(&scratch);
}
