// experts: both projections, the activation and the weighted sum.
//
// A token's slots are added in the order of their experts, which no other token affects.

// Long batches are cut into chunks of tokens whose fp32 inputs, sums and slots fit in this.
enum { CHUNK_BYTES = 96 << 20 };

typedef struct {
    int32_t token;  // within the chunk
    float weight;
} Slot;

typedef struct {
    const ExpertsArgs *args;
    int64_t experts, hidden, packed_hidden, intermediate, top_k;
    // A routing weight on the input usually multiplies the product instead, so a token is packed once for all its
    // slots. It cannot pass through our rounding to FP8, so then each slot's row is packed.
    bool packs_slots;

    // The present chunk.
    int64_t first_token, tokens;
    Rows x, sums;
    int32_t *ids;
    int64_t *offsets;
    Slot *slots;  // sorted by expert

    // The present wave, a row per slot.
    Wave wave;
    const float **x_rows, **activated_rows;
    float *factors;
    Rows gate_up, activated, down;
} Experts;

// Packs one row of `x`. If `scales` is not empty the row is FP8, and `spare` is room for its values.
static void pack_input(const Linear *gate_up, float *to, Span x, Span scales, float *spare) {
    const Matmul *matmul = matmul_of(gate_up);
    if (!scales.at) {
        pack_row(gate_up, to, x, 1);
    } else if (matmul->pack_fp8) {
        matmul->pack_fp8(to, x, scales, gate_up->inputs);
    } else {
        read_floats(spare, x, gate_up->inputs);
        for (int64_t first = 0; first < gate_up->inputs; first += FP8_BLOCK) {
            float scale[LANES];
            read_floats(scale, skip(scales, first / FP8_BLOCK), 1);
            for (int64_t i = first; i < least(first + FP8_BLOCK, gate_up->inputs); i += LANES) store(spare + i, load(spare + i) * scale[0]);
        }
        pack_row(gate_up, to, span_of_floats(spare), 1);
    }
}

static void start_tokens(const void *context, int64_t begin, int64_t end) {
    const Experts *e = context;
    for (int64_t token = begin; token < end; token++) {
        const Span x = span_of(&e->args->x, e->first_token + token, 0);
        const Span scales = e->args->x_scale.address ? span_of(&e->args->x_scale, e->first_token + token, 0) : (Span){0};
        if (!e->packs_slots) pack_input(&e->args->gate_up, row_at(e->x, token), x, scales, row_at(e->sums, token));
        memset(row_at(e->sums, token), 0, e->sums.pitch * sizeof(float));
        if (e->args->addend.address) read_floats(row_at(e->sums, token), span_of(&e->args->addend, e->first_token + token, 0), e->hidden);
    }
}

static void finish_tokens(const void *context, int64_t begin, int64_t end) {
    const Experts *e = context;
    for (int64_t token = begin; token < end; token++)
        write_floats(span_of(&e->args->out, e->first_token + token, 0), row_at(e->sums, token), e->hidden);
}

static void sort_slots(Experts *e) {
    count_ids(&e->args->ids, &e->args->expert_map, e->first_token, e->tokens, e->experts, e->ids, e->offsets);
    // Each count becomes its expert's end, and filling backwards moves that to its start.
    for (int64_t expert = 1; expert <= e->experts; expert++) e->offsets[expert] += e->offsets[expert - 1];
    for (int64_t token = e->tokens; token--;) {
        for (int64_t k = e->top_k; k--;) {
            int32_t id = e->ids[token * e->top_k + k];
            if (id >= 0) e->slots[--e->offsets[id]] = (Slot){token, float_at(&e->args->routing_weights, e->first_token + token, k)};
        }
    }
}

// Into the rows of `down`, which are free until the second projection.
static void pack_slots(const void *context, int64_t begin, int64_t end) {
    const Experts *e = context;
    for (int64_t row = begin; row < end; row++) {
        Span x = span_of(&e->args->x, e->first_token + e->slots[e->wave.first + row].token, 0);
        pack_row(&e->args->gate_up, row_at(e->down, row), x, e->factors[row]);
    }
}

static void activate_slots(const void *context, int64_t begin, int64_t end) {
    const Experts *e = context;
    for (int64_t row = begin; row < end; row++) {
        Span gate_up = span_of_floats(row_at(e->gate_up, row));
        activate_row(&e->args->activation, gate_up, e->intermediate, e->args->weight_at == AT_ACTIVATION ? e->factors[row] : 1, gate_up);
        pack_row(&e->args->down, row_at(e->activated, row), gate_up, 1);
    }
}

// Threads share the columns, since several of a wave's rows may belong to one token.
enum { SUM_COLUMNS = 128 };

static void add_slots(const void *context, int64_t begin, int64_t end) {
    const Experts *e = context;
    int64_t first = begin * SUM_COLUMNS, count = least(end * SUM_COLUMNS, e->hidden) - first;
    for (int64_t row = 0; row < e->wave.rows; row++) {
        float *sum = row_at(e->sums, e->slots[e->wave.first + row].token);
        add_scaled(sum + first, row_at(e->down, row) + first, e->args->weight_at == AT_OUTPUT ? e->factors[row] : 1, count);
    }
}

// From the wave's `x_rows` to the rows of `down`.
static void apply_experts(const Experts *e, const Team *team) {
    const ExpertsArgs *a = e->args;
    for (int64_t row = 0; row < e->wave.rows; row++) e->activated_rows[row] = row_at(e->activated, row);
    const float *input_factors = a->weight_at == AT_INPUT && !e->packs_slots ? e->factors : NULL;
    project(team, &(Projection){&a->gate_up, e->x_rows, input_factors, e->gate_up, &e->wave});
    parallel_for(team, e->wave.rows, 2 * e->intermediate * PACK_COST, activate_slots, e);
    project(team, &(Projection){&a->down, e->activated_rows, NULL, e->down, &e->wave});
}

static void run_wave(Experts *e, const Team *team) {
    for (int64_t row = 0; row < e->wave.rows; row++) {
        Slot slot = e->slots[e->wave.first + row];
        e->x_rows[row] = e->packs_slots ? row_at(e->down, row) : row_at(e->x, slot.token);
        e->factors[row] = slot.weight;
    }
    if (e->packs_slots) parallel_for(team, e->wave.rows, e->hidden * PACK_COST, pack_slots, e);
    apply_experts(e, team);
    parallel_for(team, divide_up(e->hidden, SUM_COLUMNS), e->wave.rows * SUM_COLUMNS, add_slots, e);
}

static Experts start_experts(const ExpertsArgs *args, Scratch *scratch) {
    Experts e = {.args = args, .experts = args->down.data.shape[0], .hidden = args->gate_up.inputs, .intermediate = args->down.inputs};
    e.packed_hidden = packed_width(&args->gate_up);
    e.offsets = allocate(scratch, e.experts + 1, sizeof *e.offsets);
    return e;
}

// Room to take `rows` rows through their experts, a wave at a time.
static void allocate_waves(Experts *e, Scratch *scratch, const Team *team, int64_t rows) {
    const int64_t projected = e->args->gate_up.data.shape[1], packed_intermediate = packed_width(&e->args->down);
    const int64_t row_floats = pitch_for(projected) + pitch_for(packed_intermediate) + pitch_for(e->packed_hidden);
    e->wave = allocate_wave(scratch, team, e->offsets, e->experts, rows, row_floats);
    e->x_rows = allocate(scratch, e->wave.capacity, sizeof *e->x_rows);
    e->activated_rows = allocate(scratch, e->wave.capacity, sizeof *e->activated_rows);
    e->factors = allocate(scratch, e->wave.capacity, sizeof *e->factors);
    e->gate_up = allocate_rows(scratch, e->wave.capacity, projected);
    e->activated = allocate_rows(scratch, e->wave.capacity, packed_intermediate);
    e->down = allocate_rows(scratch, e->wave.capacity, e->packed_hidden);
}

int moe_experts(const ExpertsArgs *args, const Team *team) {
    Scratch scratch = {0};
    Experts e = start_experts(args, &scratch);
    const int64_t tokens = args->x.shape[0], hidden = e.hidden, top_k = e.top_k = args->ids.shape[1];
    const int64_t token_bytes = (pitch_for(e.packed_hidden) + pitch_for(hidden)) * sizeof(float) + top_k * (sizeof(int32_t) + sizeof(Slot));
    const int64_t chunk = divide_up(tokens, divide_up(tokens, CHUNK_BYTES / token_bytes));

    e.packs_slots = args->weight_at == AT_INPUT && matmul_of(&args->gate_up)->rounds_rows_to_fp8 && !args->x_scale.address;
    e.x = allocate_rows(&scratch, e.packs_slots ? 0 : chunk, e.packed_hidden);
    e.sums = allocate_rows(&scratch, chunk, hidden);
    e.ids = allocate(&scratch, chunk * top_k, sizeof *e.ids);
    e.slots = allocate(&scratch, chunk * top_k, sizeof *e.slots);
    allocate_waves(&e, &scratch, team, chunk * top_k);
    if (scratch.failed) return release(&scratch);

    for (e.first_token = 0; e.first_token < tokens; e.first_token += chunk) {
        e.tokens = least(chunk, tokens - e.first_token);
        parallel_for(team, e.tokens, hidden * PACK_COST, start_tokens, &e);
        sort_slots(&e);
        for (rewind_waves(&e.wave); next_wave(&e.wave);) run_wave(&e, team);
        parallel_for(team, e.tokens, hidden, finish_tokens, &e);
    }
    return release(&scratch);
}
