// The whole library as one translation unit, which compiles fastest. Each part uses only those above it.

#include <fenv.h>
#include <float.h>
#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"

#include "vector.h"
#include "tensor.h"
#include "threads.h"
#include "activation.h"
#include "matmul.h"
#include "projection.h"

#include "select.c"
#include "permute.c"
#include "swiglu.c"
#include "grouped_gemm.c"
#include "experts.c"

const char *moe_instruction_set(void) { return INSTRUCTION_SET; }
