// Multiplies rows by one expert's matrix, which is read in place and decoded as it is used.
//
// It is built when a weight format is first used, so a process compiles only the formats that it has. The
// build defines one of the macros below, and PAIRS to multiply pairs of bf16 values instead of fp32 ones, or
// FIXED_POINT to multiply 4-bit weights in integers. AMX goes with PAIRS, for the formats that have no groups.
//
// There is a kernel for each way that the matrix can lie in memory. In both, the order of an output's sum
// depends only on the matrix's shape, so its bits do not depend on the other rows or on the thread count.

#include "common.h"

#include "matmul/bytes.h"
#include "matmul/operand.h"

// Where a format's scales apply. One that serves a whole output is left to the caller.
#define UNSCALED 0
#define BY_GROUP 1  // each output has its own, for each group of inputs
#define BY_BLOCK 2  // a block of outputs shares one, and the rows are FP8 with scales of their own

// A format's header defines:
//   SCALING             one of the above
//   BITS                the size of a weight
//   STEP                the inputs that are decoded together, a whole number of operands
//   decode(at, v, zero) operand `v` of the step at `at`, unscaled
// Operands hold the inputs in order, except that a format scaled by group also defines:
//   HAS_ZERO            whether `zero` holds each lane's zero point
//   first_input(v)      the input of operand `v`'s first value; each further value is VECTORS inputs later
// That is the order in which shifts take a vector of packed weights apart. It keeps each lane within one group.
// With FIXED_POINT, a format has these in place of `decode` and `first_input`:
//   offset_levels(codes) bytes of 0 to 24, each of which is a weight over LEVEL_UNIT, plus LEVEL_OFFSET
#if defined(DENSE)
#include "formats/dense.h"
#elif defined(FP8)
#include "formats/fp8.h"
#elif defined(INT8_GROUPED)
#include "formats/int8_grouped.h"
#elif defined(INT4)
#include "formats/int4.h"
#elif defined(FP4)
#include "formats/fp4.h"
#endif

#include "matmul/scales.h"
#include "matmul/tile.h"

// Each arithmetic packs rows in its own way, and defines these for the weights at `w`, which start at `output` and
// `input` of the tile:
//   decode_step  one step of one output, as a `Decoded`
//   dot_step     adds to `sums` one step of the packed rows `x` times the weights, which are as stored or a `Decoded`
//                for each output
#if defined(FIXED_POINT)
#include "matmul/fixed_point.h"
#else
#include "matmul/floating_point.h"
#endif

#if defined(AMX)
#include "matmul/amx.h"
#else
#include "matmul/dot_tile.h"
#include "matmul/dot_products.h"
#define gather NULL
#endif

#if SCALING == BY_GROUP
static bool takes_dots(const Matrix *w) { return true; }
static void multiply(const Product *p) { multiply_by_dots(p); }
#else
#include "matmul/outer_products.h"

static bool takes_dots(const Matrix *w) { return llabs(w->data.input_step) <= llabs(w->data.output_step); }
static void multiply(const Product *p) { (takes_dots(&p->w) ? multiply_by_dots : multiply_by_outer_products)(p); }
#endif

#include "matmul/fp8_rows.h"

uintptr_t moe_matmul(void) {
    static const Matmul matmul = {packed_width, pack, gather, multiply, takes_dots, SCALING == BY_BLOCK, pack_fp8};
    return (uintptr_t)&matmul;
}
