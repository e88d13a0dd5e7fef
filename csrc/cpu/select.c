// The selection step of route: grouped top-k, then the chosen scores, renormalised and scaled.
//
// `scores` and `choice` are contiguous fp32, and `choice` is finite.

enum { MAX_TOP_K = 1024 };

typedef struct {
    float value;
    int32_t index;
} Candidate;

// The best candidates so far, best first. They must be offered in order of index, so that ties keep the lower.
typedef struct {
    Candidate *best;
    int64_t count, room;
} Ranking;

INLINE void offer(Ranking *r, float value, int32_t index) {
    if (r->count == r->room && !(value > r->best[r->room - 1].value)) return;
    int64_t place = r->count < r->room ? r->count++ : r->room - 1;
    for (; place > 0 && value > r->best[place - 1].value; place--) r->best[place] = r->best[place - 1];
    r->best[place] = (Candidate){value, index};
}

static float group_score(const float *choice, int64_t size, bool top2) {
    float first = choice[0], second = -INFINITY;
    for (int64_t i = 1; i < size; i++) {
        float lower = choice[i] < first ? choice[i] : first;
        first = choice[i] > first ? choice[i] : first;
        second = lower > second ? lower : second;
    }
    return top2 && size > 1 ? first + second : first;
}

// `groups` has room for topk_group candidates, and `kept` for n_group flags.
static void choose_ids(const SelectArgs *a, int64_t token, Candidate *groups, bool *kept, int32_t *ids) {
    const float *choice = (const float *)span_of(&a->choice, token, 0).at;
    const int64_t size = a->choice.shape[1] / a->n_group;
    memset(kept, a->topk_group == a->n_group, a->n_group);
    if (a->topk_group < a->n_group) {
        Ranking ranking = {groups, 0, a->topk_group};
        for (int64_t g = 0; g < a->n_group; g++) offer(&ranking, group_score(choice + g * size, size, a->top2), g);
        for (int64_t i = 0; i < ranking.count; i++) kept[groups[i].index] = true;
    }
    Candidate best[MAX_TOP_K];
    Ranking ranking = {best, 0, a->ids.shape[1]};
    for (int64_t g = 0; g < a->n_group; g++)
        if (kept[g])
            for (int64_t expert = g * size; expert < (g + 1) * size; expert++) offer(&ranking, choice[expert], expert);
    for (int64_t k = 0; k < ranking.count; k++) ids[k] = best[k].index;
}

static void weigh_ids(const SelectArgs *a, int64_t token, const int32_t *ids) {
    const float *scores = (const float *)span_of(&a->scores, token, 0).at;
    float *weights = (float *)span_of(&a->weights, token, 0).at;
    const int64_t top_k = a->ids.shape[1];
    double sum = 0;  // a thousand fp32 additions in a row would lose too much
    for (int64_t k = 0; k < top_k; k++) sum += weights[k] = ids[k] >= 0 && ids[k] < a->scores.shape[1] ? scores[ids[k]] : 0;
    float divisor = 1;
    if (a->renormalize == DIVIDE_BY_SUM_PLUS_EPS) divisor = (float)sum + a->eps;
    if (a->renormalize == DIVIDE_BY_CLAMPED_SUM) divisor = (float)sum < a->eps ? a->eps : (float)sum;
    for (int64_t k = 0; k < top_k; k++) weights[k] = (divisor != 0 ? weights[k] / divisor : 0) * a->scale;
}

typedef struct {
    const SelectArgs *args;
    _Atomic int *status;
} Selection;

static void select_tokens(const void *context, int64_t begin, int64_t end) {
    const Selection *s = context;
    const SelectArgs *a = s->args;
    Scratch scratch = {0};
    Candidate *groups = allocate(&scratch, a->topk_group, sizeof *groups);
    bool *kept = allocate(&scratch, a->n_group, sizeof *kept);
    for (int64_t token = begin; token < end && !scratch.failed; token++) {
        int32_t *ids = (int32_t *)span_of(&a->ids, token, 0).at;
        if (a->replay_ids.address) {
            // Saturate, so that a huge id cannot wrap into range.
            for (int64_t k = 0; k < a->ids.shape[1]; k++)
                ids[k] = most(INT32_MIN, least(INT32_MAX, index_at(&a->replay_ids, token, k)));
        } else {
            choose_ids(a, token, groups, kept, ids);
        }
        weigh_ids(a, token, ids);
    }
    if (release(&scratch)) *s->status = -1;
}

int moe_select(const SelectArgs *args, const Team *team) {
    _Atomic int status = 0;
    // Comparing a value, with its unpredictable branch, costs several times what copying one does.
    parallel_for(team, args->ids.shape[0], 8 * args->scores.shape[1], select_tokens, &(Selection){args, &status});
    return status;
}
