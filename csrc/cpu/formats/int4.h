// int4: a code less its group's zero point. That is 8, unless ZERO_POINTS is defined.

#if defined(ZERO_POINTS)
enum { HAS_ZERO = true };
#else
enum { HAS_ZERO = false };
#endif

#if defined(FIXED_POINT)

#define SCALING BY_GROUP
enum { BITS = 4, STEP = 16 * LANES, LEVEL_OFFSET = HAS_ZERO ? 1 : 8 };  // a zero point multiplies the offset
static const float LEVEL_UNIT = 1;

INLINE Bytes offset_levels(Bytes codes) { return codes; }

#else

#if defined(ZERO_POINTS)
static const float LEVELS[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
#else
static const float LEVELS[16] = {-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7};
#endif

#include "nibbles.h"

INLINE Operand decode(const char *at, int v, Floats zero) {
    return HAS_ZERO ? (Operand)((Floats)levels_of(at, v) - zero) : levels_of(at, v);
}

#endif
