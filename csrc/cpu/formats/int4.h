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

#if defined(PAIRS) && defined(ZERO_POINTS)

// bf16 has no subtraction, so the zero point moves the index into a table of -16 to 15.
static Operand differences;

__attribute__((constructor)) static void fill_differences(void) { differences = to_operand((Floats[]){load(LEVELS) - 16, load(LEVELS)}); }

INLINE Operand decode(const char *at, int v, Floats zero) {
    // Adding 2^23 leaves an integer in a lane's lowest byte, and the shuffle copies that to the other three.
    const __m512i lowest_bytes = _mm512_set4_epi32(0x0c0c0c0c, 0x08080808, 0x04040404, 0);
    Bits shift = (Bits)_mm512_shuffle_epi8((__m512i)(0x1p23f + 16 - zero), lowest_bytes);
    Bits index = ((Bits)load(at) >> v % 2 * 4 & 0x0f0f0f0f) + shift;
    return (Operand)_mm512_permutexvar_epi16((__m512i)(index >> v / 2 * 8), (__m512i)differences);
}

#else

INLINE Operand decode(const char *at, int v, Floats zero) {
    return HAS_ZERO ? (Operand)((Floats)levels_of(at, v) - zero) : levels_of(at, v);
}

#endif
#endif
