// router_logits: a grouped GEMM of one group, whose result stays in fp32.

int moe_router_logits(const RouterLogitsArgs *args, const Team *team) {
    const int64_t bounds[2] = {0, args->x.shape[0]};
    const Tensor offsets = {(uintptr_t)bounds, INT64, {2}, {1}};
    return moe_grouped_gemm(&(GroupedGemmArgs){.rows = args->x, .offsets = offsets, .out = args->out, .linear = args->linear}, team);
}
