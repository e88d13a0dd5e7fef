// fp8_block, fp8_channel and fp8_tensor: e4m3 weights, by rows that are rounded to e4m3 too. bf16 holds both exactly.

#define SCALING BY_BLOCK
enum { BITS = 8, STEP = 8 * LANES };

#if defined(PAIRS) && defined(USE_AVX512)

static const float DECODED_SCALE = 1;

// The low and the high bytes of the 128 magnitudes as bf16.
static Bytes low_bytes[2], high_bytes[2];

__attribute__((constructor)) static void fill_tables(void) {
    for (int code = 0; code < 128; code++) {
        const uint8_t codes[LANES] = {code};
        Bits value = (Bits)load_e4m3(codes);
        low_bytes[code / 64][code % 64] = value[0] >> 16;
        high_bytes[code / 64][code % 64] = value[0] >> 24;
    }
}

INLINE Operand decode(const char *at, int v, Floats zero) {
    // Unpacking works within each 16 bytes, so runs of eight are first dealt out to where it will look for them.
    __m512i codes = _mm512_permutexvar_epi64(_mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7), _mm512_loadu_si512(at + v / 2 * 64));
    __m512i low = _mm512_permutex2var_epi8((__m512i)low_bytes[0], codes, (__m512i)low_bytes[1]);
    __m512i high = _mm512_permutex2var_epi8((__m512i)high_bytes[0], codes, (__m512i)high_bytes[1]);
    high |= codes & _mm512_set1_epi8(-128);
    return (Operand)(v % 2 ? _mm512_unpackhi_epi8(low, high) : _mm512_unpacklo_epi8(low, high));
}

#else

// What a decoded weight is to be multiplied by.
static const float DECODED_SCALE = 256;

// Reads only the two vectors' worth of codes that hold operand `v`.
INLINE Operand decode_narrowly(const char *at, int v) {
    Floats both[2];
    load_e4m3_over_256(at + v * LANE_VALUES / 2 * 2 * LANES, 2, both);
    return to_operand(both + v * LANE_VALUES % 2);
}

INLINE Operand decode(const char *at, int v, Floats zero) {
#if defined(USE_AVX2)
    // The fp16 numbers of `load_e4m3_over_256` in fewer instructions. Only the low nine bits of a pair survive the shift.
    // Shifting codes straight into fp32 is quicker, but the smallest become subnormal, which is slow and may be flushed.
    const Bytes codes = (Bytes)load(at + v / 4 * sizeof(Bytes)), sizes = codes & 0x7f;
    const __m256i low = (__m256i)(sizes | (Bytes)(sizes == 0x7f)), sign = (__m256i)((Words)codes >> 7);
    const __m256i halves = (__m256i)((Words)(v % 2 ? _mm256_unpackhi_epi8(low, sign) : _mm256_unpacklo_epi8(low, sign)) << 7);
    return (Operand)_mm256_cvtph_ps(v / 2 % 2 ? _mm256_extracti128_si256(halves, 1) : _mm256_castsi256_si128(halves));
#else
    return decode_narrowly(at, v);
#endif
}

#endif

// The nearest e4m3 numbers, with ties to even. Adding 1.5 * 2^23 times a number's last place pushes out the bits below it.
INLINE Floats round_to_e4m3(Floats x) {
    x = at_least(at_most(x, 448.0f), -448.0f);
    Floats addend = at_least((Floats)((Bits)x & 0x7f800000), 0x1p-6f) * 0x1.8p20f;
    return (x + addend) - addend;
}

// Rounds one block of a row in place, and returns its scale.
static float quantize_block(float values[FP8_BLOCK], bool power_of_two_scale) {
    Floats largest = splat(1e-10f);  // keeps the scale of a block of zeros invertible
    for (int i = 0; i < FP8_BLOCK; i += LANES) {
        Floats size = magnitude(load(values + i));
        largest = pick(size > largest, size, largest);
    }
    float maximum = 0;
    for (int i = 0; i < LANES; i++) maximum = largest[i] > maximum ? largest[i] : maximum;
    Floats scale = splat(maximum / 448.0f);
    if (power_of_two_scale) scale = (Floats)(((Bits)scale + 0x007fffff) & 0x7f800000);
    for (int i = 0; i < FP8_BLOCK; i += LANES) store(values + i, round_to_e4m3(load(values + i) / scale));
    return scale[0];
}
