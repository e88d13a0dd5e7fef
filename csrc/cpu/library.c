// The ops as one translation unit, which compiles fastest. Each part uses only those above it.
// They multiply by weights through a build of matmul.c, which each `Linear` names.

#include <fenv.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

#include "common.h"

#include "threads.h"
#include "activation.h"
#include "waves.h"
#include "projection.h"

#include "select.c"
#include "permute.c"
#include "swiglu.c"
#include "grouped_gemm.c"
#include "experts.c"
#include "masked_experts.c"
#include "router_logits.c"
#include "layer.c"

const char *moe_instruction_set(void) { return moe_multiplies_tiles() ? "amx" : INSTRUCTION_SET; }

int moe_multiplies_pairs(void) {
#if defined(USE_AVX512_BF16) || defined(USE_NEON_BF16)
    return true;
#else
    return false;
#endif
}

int moe_multiplies_bytes(void) {
#if defined(USE_AVX512) || defined(USE_AVX2) || defined(USE_NEON) && defined(__ARM_FEATURE_DOTPROD)
    return true;
#else
    return false;
#endif
}

int moe_multiplies_tiles(void) {
#if defined(USE_AMX)
    // Linux lets a process use the tiles only once it has asked, and a sandbox may refuse.
    enum { ARCH_REQ_XCOMP_PERM = 0x1023, XFEATURE_XTILEDATA = 18 };
    return syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA) == 0;
#else
    return false;
#endif
}
