// permute and unpermute.

// Copies some tokens' ids to `copy`, with -1 for a skipped slot, and counts them in `counts` [experts + 1].
// Later steps read the copy, so they stay in bounds even if another thread changes the ids meanwhile.
// If `map` is present, each id stands for its entry there.
static void count_ids(const Tensor *ids, const Tensor *map, int64_t first_token, int64_t tokens, int64_t experts, int32_t *copy, int64_t *counts) {
    memset(counts, 0, (experts + 1) * sizeof *counts);
    for (int64_t token = first_token; token < first_token + tokens; token++) {
        for (int64_t k = 0; k < ids->shape[1]; k++) {
            int64_t id = index_at(ids, token, k);
            if (map->address) id = id >= 0 && id < map->shape[0] ? index_at(map, id, 0) : -1;
            bool used = id >= 0 && id < experts;
            *copy++ = used ? id : -1;
            if (used) counts[id]++;
        }
    }
}

static void scatter_tokens(const void *context, int64_t begin, int64_t end) {
    const PermuteArgs *a = context;
    const int64_t size = size_of(a->x.dtype);
    for (int64_t token = begin; token < end; token++) {
        Span x = span_of(&a->x, token, 0);
        for (int64_t k = 0; k < a->ids.shape[1]; k++) {
            int64_t row = index_at(&a->row_of, token, k);
            if (row >= 0) copy_strided(span_of(&a->rows, row, 0).at, size, x.at, x.step, size, a->x.shape[1]);
        }
    }
}

int moe_permute(const PermuteArgs *args, const Team *team) {
    const int64_t tokens = args->ids.shape[0], top_k = args->ids.shape[1], experts = args->offsets.shape[0] - 1;
    int32_t *offsets = (int32_t *)args->offsets.address, *row_of = (int32_t *)args->row_of.address;
    Scratch scratch = {0};
    int64_t *next_row = allocate(&scratch, experts + 1, sizeof *next_row);
    if (scratch.failed) return release(&scratch);

    count_ids(&args->ids, &(Tensor){0}, 0, tokens, experts, row_of, next_row);
    offsets[0] = 0;
    for (int64_t expert = 0; expert < experts; expert++) {
        int64_t end = offsets[expert] + next_row[expert];
        next_row[expert] = offsets[expert];
        offsets[expert + 1] = round_up(end, args->alignment);
        zero_rows(&args->rows, end, offsets[expert + 1]);
    }
    zero_rows(&args->rows, offsets[experts], args->rows.shape[0]);
    for (int64_t slot = 0; slot < tokens * top_k; slot++)
        if (row_of[slot] >= 0) row_of[slot] = next_row[row_of[slot]]++;
    parallel_for(team, tokens, top_k * args->x.shape[1], scatter_tokens, args);
    return release(&scratch);
}

static void gather_tokens(const void *context, int64_t begin, int64_t end) {
    const UnpermuteArgs *a = context;
    enum { WIDTH = 8 * PIECE };  // rows lie far apart, so read long runs of each
    float sum[WIDTH], values[WIDTH];
    for (int64_t token = begin; token < end; token++) {
        for (int64_t first = 0; first < a->out.shape[1]; first += WIDTH) {
            int64_t count = least(WIDTH, a->out.shape[1] - first);
            memset(sum, 0, round_up(count, LANES) * sizeof(float));
            for (int64_t k = 0; k < a->row_of.shape[1]; k++) {
                int64_t row = index_at(&a->row_of, token, k);
                if (row < 0 || row >= a->rows.shape[0]) continue;
                read_floats(values, span_of(&a->rows, row, first), count);
                add_scaled(sum, values, a->weights.address ? float_at(&a->weights, token, k) : 1, count);
            }
            write_floats(span_of(&a->out, token, first), sum, count);
        }
    }
}

int moe_unpermute(const UnpermuteArgs *args, const Team *team) {
    parallel_for(team, args->out.shape[0], args->row_of.shape[1] * args->out.shape[1], gather_tokens, args);
    return 0;
}
