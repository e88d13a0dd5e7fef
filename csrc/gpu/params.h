// Each kernel's one argument. The host reads this file with cffi, so it is plain C with no preprocessor lines, and
// fills the fields by name. A field that it leaves out is zero. T is the activations' type, and strides count elements.

// Small arrays carry their dtype at run time, so that it does not multiply the kernels to compile.
enum FloatDtype { FLOAT32, BFLOAT16, FLOAT16, FLOAT64 };
struct Floats { const void* data; enum FloatDtype dtype; };
struct Indices { const void* data; int item_size; };

enum Divisor { KEEP_WEIGHTS, DIVIDE_BY_SUM_PLUS_EPS, DIVIDE_BY_CLAMPED_SUM };

struct RouteParams {
  const void* logits;
  const float* choice;
  long long stride;  // of both
  const void* bias;
  struct Indices replay_ids;
  float* weights;
  int* ids;
  int tokens;
  enum Divisor divisor;
  float eps, scale;
};

struct RouterGemmParams {
  const T* x;
  long long x_stride;
  const void* weight;
  long long weight_stride;
  struct Floats bias;  // optional
  float* parts;        // [PARTS, tokens, EXPERTS]. A single part is the logits, with the bias.
  float* logits;
  int tokens;
};

// The slots of a token are the shared expert's pieces, and then its TOP_K experts.
struct LayerRouterParams {
  struct RouterGemmParams gemm;
  struct RouteParams route;  // its `ids`, if given, receive the logical ids, and `weights` is not used
  const void* shared_gate;  // [INPUTS]
  int* slot_ids;
  float* slot_weights;
  int* shared_ids;  // for a shared expert that is not in the slots
  float* shared_weights;
  unsigned long long* flags;  // one for each block
  const char* prefetch;       // weights that no routing is needed for
  int prefetch_bytes;         // by each block
};

// Outputs that are null are not written.
struct SortParams {
  struct Indices ids;     // [slots]; for schedule_offsets the offsets, and for schedule_counts the counts
  struct Indices expert_map;
  struct Floats weights;  // [slots]
  int* block_counts;      // [blocks, EXPERTS], from count_slots, if that ran
  int* row_of;            // [slots], -1 where skipped
  int* slot_of_row;       // -1 for padding
  float* row_weights;
  int* offsets;           // [EXPERTS + 1]
  struct Schedule* schedule;
  int slots;              // for schedule_offsets the rows, and for schedule_counts the capacity
  int slots_per_warp;     // a multiple of WARP_SIZE
  int alignment, tile_rows;
};

struct PermuteParams {
  const T* x;
  long long x_stride;
  const int* slot_of_row;
  const int* bounds;  // gather_rows: the rows in use. zero_unused_rows: the first in use, and the end.
  T* rows;
  long long row_count;
};

struct SwigluParams {
  const T* x;
  long long x_stride;
  struct Floats row_scale;  // optional
  T* out;
  long long row_count;
};

struct UnpermuteParams {
  const T* rows;
  long long row_stride;
  struct Indices indices;  // each slot's row, or with BY_SLOT its expert
  struct Indices expert_map;
  struct Floats weights;
  const T* addend;  // with HAS_ADDEND: each sum's first term
  T* out;
  int index_limit;  // a slot whose index is not below it is skipped
  int tokens;
  int discard;  // the rows are scratch in whole aligned lines, and no row has two readers
};

// For the kernels that bring a GEMM's input into the form that its weights need.
struct StageInputParams {
  const T* x;
  long long x_stride;
  struct Floats weights;
  char* out;
  float* scales;  // [rows, ceil(WIDTH / 128)]
  long long row_count;    // that the grid covers
  struct Indices counts;  // with MASKED: each expert has `capacity` rows, of which the first so many are live,
  int capacity;           // and the grid covers `rows_at_once` of them
  int rows_at_once;
};

// A stack of expert matrices. linear.cuh says what each kind of scale multiplies.
struct Stack {
  const void* data;
  const void* scales;  // of blocks or of groups
  const unsigned char* zeros;
  const void* output_scales;
  struct Floats biases;
};

struct Linear { struct Stack routed, shared; };

struct GemvParams {
  struct Linear linear;
  const T* input;  // [tokens, INPUTS] in the first launch, and [slots, INPUTS] in the second
  long long input_stride;
  struct Indices ids, expert_map;
  struct Floats routing_weights;
  const T* addend;  // with HAS_ADDEND: one more term of each token's sum
  T* output;  // [slots, CHANNELS] in the first launch, and [tokens, CHANNELS] in the second
};

struct GemmParams {
  struct Linear linear;
  const char* input;
  const float* input_scales;  // FP8 only: [input rows, ceil(INPUTS / 128)]
  const int* slot_of_row;     // in a layer, the routing slot behind each sorted row
  const float* row_weights;   // each sorted row's routing weight, if it applies here
  struct Schedule* schedule;
  char* output;               // [rows, CHANNELS]
  float* output_scales;       // a layer's first FP8 GEMM quantises its result for the second
  unsigned input_row_bytes;   // from one row to the next
};
