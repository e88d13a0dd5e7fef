// Looks 4-bit codes up in LEVELS, a table of 16 values that bf16 holds exactly. A byte's low nibble comes first.
// A step is one vector of codes, eight to a lane.

#define SCALING BY_GROUP
enum { BITS = 4, STEP = 8 * LANES };

#if defined(USE_AVX512)

INLINE int first_input(int v) { return v; }

INLINE Operand levels_of(const char *at, int v) {
    return (Operand)_mm512_permutexvar_ps((__m512i)((Bits)load(at) >> 4 * v), load(LEVELS));
}

#elif defined(USE_AVX2) || defined(USE_NEON)

// These can look up only bytes, and only within each 16 of them. So the two bytes of each bf16 are found separately.
#if defined(USE_AVX2)
INLINE Bits zip(Bytes a, Bytes b, int half) {
    return (Bits)(half ? _mm256_unpackhi_epi8((__m256i)a, (__m256i)b) : _mm256_unpacklo_epi8((__m256i)a, (__m256i)b));
}
#else
INLINE Bits zip(Bytes a, Bytes b, int half) { return (Bits)(half ? vzip2q_u8(a, b) : vzip1q_u8(a, b)); }
#endif

// `before_zip` moves each byte to the place from which zipping brings it back to its own lane.
static Bytes low_bytes, high_bytes, before_zip;

__attribute__((constructor)) static void fill_tables(void) {
    for (int i = 0; i < 4 * LANES; i++) {
        Bits level = (Bits)splat(LEVELS[i % 16]);
        low_bytes[i] = level[0] >> 16;
        high_bytes[i] = level[0] >> 24;
        before_zip[i] = i % 8 / 2 * 4 + i % 16 / 8 * 2 + i % 2;
    }
}

// All the low nibbles come first, which needs fewer registers.
INLINE int first_input(int v) { return v % 4 * 2 + v / 4; }

INLINE Operand levels_of(const char *at, int v) {
    Bytes codes = (Bytes)((Bits)shuffle((Bytes)load(at), before_zip) >> v / 4 * 4) & 15;
    Bits pairs = zip(shuffle(low_bytes, codes), shuffle(high_bytes, codes), v / 2 % 2);
    return v % 2 ? pairs & 0xffff0000 : pairs << 16;
}

#else

INLINE int first_input(int v) { return v; }

INLINE Operand levels_of(const char *at, int v) {
    Floats levels;
    UNROLL for (int i = 0; i < LANES; i++) levels[i] = LEVELS[(uint8_t)at[4 * i + v / 2] >> v % 2 * 4 & 15];
    return (Operand)levels;
}

#endif
