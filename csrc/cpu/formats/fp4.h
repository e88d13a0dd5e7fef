// mxfp4 and nvfp4: e2m1 codes, with an e8m0 scale for each 32 inputs or an e4m3 one for each 16.

enum { HAS_ZERO = false };

#if defined(FIXED_POINT)

#define SCALING BY_GROUP
enum { BITS = 4, STEP = 16 * LANES, LEVEL_OFFSET = 12 };
static const float LEVEL_UNIT = 0.5f;

INLINE Bytes offset_levels(Bytes codes) {
    static const uint8_t TABLE[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return shuffle(in_each_16_bytes(TABLE), codes);
}

#else

static const float LEVELS[16] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.0f, -0.5f, -1, -1.5f, -2, -3, -4, -6};

#include "nibbles.h"

INLINE Operand decode(const char *at, int v, Floats zero) { return levels_of(at, v); }

#endif
