// mxfp4 and nvfp4: e2m1 codes, with an e8m0 scale for each 32 inputs or an e4m3 one for each 16.

static const float LEVELS[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

#include "nibbles.h"

enum { HAS_ZERO = false };

INLINE Operand decode(const char *at, int v, Floats zero) { return levels_of(at, v); }
