// The library's interface. cffi parses this file too, so it holds no preprocessor lines.
//
// Each op returns 0, or -1 if it ran out of memory. Shapes and dtypes are already checked. The values in
// tensors are not, so ops stay in bounds whatever those are.

typedef enum { BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT8, UINT8, INT32, INT64, FLOAT8_E4M3FN, E8M0 } Dtype;
typedef enum { SILU, GELU, GELU_TANH, CLAMPED_SILU, LIMITED_SILU, CAPPED_SILU, RELU2 } ActivationKind;
typedef enum { AT_OUTPUT, AT_ACTIVATION, AT_INPUT } WeightAt;
typedef enum { SOFTMAX, SIGMOID, SQRTSOFTPLUS } Scoring;
typedef enum { KEEP_WEIGHTS, DIVIDE_BY_SUM_PLUS_EPS, DIVIDE_BY_CLAMPED_SUM } Renormalize;

// An absent tensor has address 0. Strides are in elements, and may be zero or negative. `_function.py` packs this too.
typedef struct {
    uintptr_t address;
    Dtype dtype;
    int64_t shape[3], stride[3];
} Tensor;

// The threads for one call. `gomp_parallel` is that function in the framework's OpenMP runtime, or 0.
typedef struct {
    int threads;
    uintptr_t gomp_parallel;
} Team;

typedef struct {
    ActivationKind kind;
    float alpha, limit;
    int interleaved;
} Activation;

// A stack of matrices. `data` and `group_scale` are indexed [expert, output, input], whatever their layout.
typedef struct {
    uintptr_t matmul;  // what `moe_matmul` returns in the build of matmul.c for this format
    int64_t inputs;
    Tensor data;
    Tensor group_scale, zero;   // for each group of inputs, or for each block of FP8
    Tensor output_scale, bias;  // [expert, output]; a scale that has no second axis serves all outputs
    int power_of_two_scales;
} Linear;

typedef struct {
    Tensor scores, choice, replay_ids, weights, ids;
    int64_t n_group, topk_group;
    int top2;
    Renormalize renormalize;
    float eps, scale;
} SelectArgs;

typedef struct {
    Tensor x, ids, rows, offsets, row_of;
    int64_t alignment;
} PermuteArgs;

typedef struct {
    Tensor rows, offsets, out;
    Linear linear;
} GroupedGemmArgs;

typedef struct {
    Tensor x, row_scale, out;
    Activation activation;
} SwigluArgs;

typedef struct {
    Tensor rows, row_of, weights, out;
} UnpermuteArgs;

typedef struct {
    Tensor x, routing_weights, ids, out;
    Linear gate_up, down;
    Activation activation;
    WeightAt weight_at;
    Tensor addend;  // fp32 rows that the tokens' sums start from, if it is present
    Tensor x_scale, expert_map;  // optional; with `x_scale`, `x` is FP8
    Tensor counts;               // for masked_experts, in place of the routing
} ExpertsArgs, MaskedExpertsArgs;

typedef struct {
    Tensor x, out;
    Linear linear;
} RouterLogitsArgs;

// The tensors within `select`, `routed` and `shared` are left out. A `gate` or `shared` that is absent is all zeros.
// With `scores` and `choice`, which are as in SelectArgs, the router has already run.
typedef struct {
    Tensor x, selection_bias, scores, choice, replay_ids, ids, out;
    Linear router, gate;
    Scoring scoring;
    int64_t top_k;
    SelectArgs select;
    ExpertsArgs routed, shared;
} LayerArgs;

int moe_select(const SelectArgs *args, const Team *team);
int moe_permute(const PermuteArgs *args, const Team *team);
int moe_grouped_gemm(const GroupedGemmArgs *args, const Team *team);
int moe_swiglu(const SwigluArgs *args, const Team *team);
int moe_unpermute(const UnpermuteArgs *args, const Team *team);
int moe_experts(const ExpertsArgs *args, const Team *team);
int moe_masked_experts(const MaskedExpertsArgs *args, const Team *team);
int moe_router_logits(const RouterLogitsArgs *args, const Team *team);
int moe_layer(const LayerArgs *args, const Team *team);

// The instruction set that this build uses, and whether matmul.c can be built for it with PAIRS, FIXED_POINT and AMX.
const char *moe_instruction_set(void);
int moe_multiplies_pairs(void);
int moe_multiplies_bytes(void);
int moe_multiplies_tiles(void);

// This alone comes from matmul.c, which is built separately for each weight format.
uintptr_t moe_matmul(void);
