// The ops as one translation unit, which compiles fastest. Each part uses only those above it.
// They multiply by weights through a build of matmul.c, which each `Linear` names.

#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

#include "common.h"

#include "scratch.h"
#include "threads.h"
#include "activation.h"
#include "waves.h"
#include "projection.h"

#include "select.c"
#include "permute.c"
#include "swiglu.c"
#include "grouped_gemm.c"
#include "experts.c"
#include "router_logits.c"
#include "layer.c"

const char *moe_instruction_set(void) { return INSTRUCTION_SET; }

int moe_multiplies_pairs(void) {
#if defined(USE_AVX512_BF16)
    return true;
#else
    return false;
#endif
}
