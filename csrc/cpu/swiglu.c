// swiglu, with any of the activations.

static void activate_rows(const void *context, int64_t begin, int64_t end) {
    const SwigluArgs *a = context;
    for (int64_t row = begin; row < end; row++) {
        float factor = a->row_scale.address ? float_at(&a->row_scale, row, 0) : 1;
        activate_row(&a->activation, span_of(&a->x, row, 0), a->out.shape[1], factor, span_of(&a->out, row, 0));
    }
}

int moe_swiglu(const SwigluArgs *args, const Team *team) {
    parallel_for(team, args->x.shape[0], args->x.shape[1], activate_rows, args);
    return 0;
}
