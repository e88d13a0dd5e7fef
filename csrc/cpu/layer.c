// layer: logits, scores, selection, and the shared and routed experts, a chunk of tokens at a time.
//
// The shared expert's weighted output stays in fp32, and is the first term of each token's sum.

INLINE float finite_or_lowest(float x) { return x > -FLT_MAX ? (x < FLT_MAX ? x : FLT_MAX) : -FLT_MAX; }

// In fp64, which costs little beside a token's experts and leaves one rounding.
static double score_of(Scoring scoring, double logit, double largest) {
    if (scoring == SOFTMAX) return exp(logit - largest);
    if (scoring == SIGMOID) return 1 / (1 + exp(-logit));
    return sqrt(fmax(logit, 0) + log1p(exp(-fabs(logit))));
}

// `logits` become the values to choose by.
typedef struct {
    const LayerArgs *args;
    Tensor logits, scores;
    const float *bias;
} Scores;

static void score_tokens(const void *context, int64_t begin, int64_t end) {
    const Scores *s = context;
    const Scoring scoring = s->args->scoring;
    const int64_t experts = s->logits.shape[1];
    for (int64_t token = begin; token < end; token++) {
        float *logits = (float *)span_of(&s->logits, token, 0).at, *scores = (float *)span_of(&s->scores, token, 0).at;
        double largest = -FLT_MAX, sum = 0;
        for (int64_t e = 0; e < experts; e++) largest = fmax(largest, logits[e] = finite_or_lowest(logits[e]));
        for (int64_t e = 0; e < experts; e++) sum += scores[e] = score_of(scoring, logits[e], largest);
        if (scoring == SOFTMAX)
            for (int64_t e = 0; e < experts; e++) scores[e] /= sum;
        // Otherwise the logits decide, even where their scores round to the same number.
        if (s->bias || s->args->select.n_group > 1)
            for (int64_t e = 0; e < experts; e++) logits[e] = finite_or_lowest(scores[e] + (s->bias ? s->bias[e] : 0));
    }
}

static Tensor allocate_matrix(Scratch *scratch, Dtype dtype, int64_t rows, int64_t columns) {
    return (Tensor){(uintptr_t)allocate(scratch, rows * columns, size_of(dtype)), dtype, {rows, columns}, {columns, 1}};
}

// Some rows of a matrix, which may be absent.
static Tensor rows_of(Tensor matrix, int64_t first, int64_t count) {
    if (matrix.address) matrix.address = (uintptr_t)span_of(&matrix, first, 0).at;
    matrix.shape[0] = count;
    return matrix;
}

// A chunk's rows of the caller's matrix if there is one, and otherwise of the scratch for it.
static Tensor given_or(Tensor given, int64_t first, Tensor scratch, int64_t count) {
    return given.address ? rows_of(given, first, count) : rows_of(scratch, 0, count);
}

// What one chunk's stages hand to each other.
typedef struct {
    Tensor logits, scores, weights, ids, gates, shared;
    float *bias;
} Stages;

static int route_chunk(const LayerArgs *a, const Stages *s, SelectArgs *select, int64_t first, Tensor x, const Team *team) {
    const int64_t count = x.shape[0];
    *select = a->select;
    select->scores = given_or(a->scores, first, s->scores, count);
    select->choice = given_or(a->choice, first, s->logits, count);
    select->weights = rows_of(s->weights, 0, count);
    select->replay_ids = rows_of(a->replay_ids, first, count);
    select->ids = given_or(a->ids, first, s->ids, count);
    if (!a->scores.address) {
        if (moe_router_logits(&(RouterLogitsArgs){x, select->choice, a->router}, team)) return -1;
        parallel_for(team, count, 32 * s->logits.shape[1], score_tokens, &(Scores){a, select->choice, select->scores, s->bias});
    }
    return moe_select(select, team);
}

static int run_shared(const LayerArgs *a, const Stages *s, Tensor x, const Team *team) {
    static const int32_t ONLY_ID = 0;
    ExpertsArgs shared = a->shared;
    shared.x = x;
    shared.ids = (Tensor){(uintptr_t)&ONLY_ID, INT32, {x.shape[0], 1}};
    shared.routing_weights = rows_of(s->gates, 0, x.shape[0]);
    shared.out = rows_of(s->shared, 0, x.shape[0]);
    float *gates = (float *)s->gates.address;
    if (a->gate.matmul && moe_router_logits(&(RouterLogitsArgs){x, shared.routing_weights, a->gate}, team)) return -1;
    for (int64_t token = 0; token < x.shape[0]; token++)
        gates[token] = a->gate.matmul ? score_of(SIGMOID, finite_or_lowest(gates[token]), 0) : 1;
    return moe_experts(&shared, team);
}

int moe_layer(const LayerArgs *args, const Team *team) {
    const int64_t tokens = args->x.shape[0], hidden = args->x.shape[1], experts = args->router.data.shape[1];
    const bool has_shared = args->shared.down.matmul;
    const int64_t token_bytes = (2 * experts + 2 * args->top_k + 1 + has_shared * hidden) * sizeof(float);
    const int64_t chunk = divide_up(tokens, divide_up(tokens, CHUNK_BYTES / token_bytes));

    Scratch scratch = {0};
    Stages s = {0};
    s.logits = allocate_matrix(&scratch, FLOAT32, chunk, experts);
    s.scores = allocate_matrix(&scratch, FLOAT32, chunk, experts);
    s.weights = allocate_matrix(&scratch, FLOAT32, chunk, args->top_k);
    s.ids = allocate_matrix(&scratch, INT32, chunk, args->top_k);
    s.gates = allocate_matrix(&scratch, FLOAT32, chunk, 1);
    if (has_shared) s.shared = allocate_matrix(&scratch, FLOAT32, chunk, hidden);
    if (args->selection_bias.address) s.bias = allocate_rows(&scratch, 1, experts).data;
    if (s.bias) read_floats(s.bias, span_of(&args->selection_bias, 0, 0), experts);

    for (int64_t first = 0; first < tokens && !scratch.failed; first += chunk) {
        const Tensor x = rows_of(args->x, first, least(chunk, tokens - first));
        SelectArgs select;
        scratch.failed = route_chunk(args, &s, &select, first, x, team) || (has_shared && run_shared(args, &s, x, team));
        ExpertsArgs routed = args->routed;
        routed.x = x;
        routed.routing_weights = select.weights;
        routed.ids = select.ids;
        routed.addend = s.shared;
        routed.out = rows_of(args->out, first, x.shape[0]);
        scratch.failed = scratch.failed || moe_experts(&routed, team);
    }
    return release(&scratch);
}
