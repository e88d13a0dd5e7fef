// Widens each dtype to vectors of fp32, and narrows those to the 16-bit floats.

INLINE int64_t size_of(Dtype dtype) {
    if (dtype == BFLOAT16 || dtype == FLOAT16) return 2;
    if (dtype == FLOAT32 || dtype == INT32) return 4;
    return dtype == FLOAT64 || dtype == INT64 ? 8 : 1;
}

INLINE Halves load_halves(const void *from) {
    Halves x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE Floats load_bfloat16(const void *from) {
    // On x86, one shuffle does the work of a widening and a shift, which leaves more room for multiplies.
#if defined(USE_AVX512) && defined(__AVX512VBMI__)
    const Bits into_high_halves = (Bits){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x02020000 + 0x01000000;
    __m512i halves = _mm512_castsi256_si512((__m256i)load_halves(from));
    return (Floats)_mm512_maskz_permutexvar_epi8(0xCCCCCCCCCCCCCCCC, (__m512i)into_high_halves, halves);
#elif defined(USE_AVX512)
    return (Floats)((Bits)_mm512_cvtepu16_epi32((__m256i)load_halves(from)) << 16);
#elif defined(USE_AVX2)
    const Bits into_high_halves = (Bits){0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    __m256i halves = _mm256_broadcastsi128_si256((__m128i)load_halves(from));
    return (Floats)_mm256_shuffle_epi8(halves, (__m256i)into_high_halves);
#elif defined(USE_NEON)
    return (Floats)vshll_n_u16((uint16x4_t)load_halves(from), 16);
#else
    return (Floats)(__builtin_convertvector(load_halves(from), Bits) << 16);
#endif
}

INLINE Floats load_float16(const void *from) {
#if defined(USE_AVX512)
    return _mm512_cvtph_ps((__m256i)load_halves(from));
#elif defined(USE_AVX2)
    return _mm256_cvtph_ps((__m128i)load_halves(from));
#elif defined(USE_NEON)
    return vcvt_f32_f16((float16x4_t)load_halves(from));
#else
    Bits half = __builtin_convertvector(load_halves(from), Bits);
    Ints size = (Ints)(half & 0x7fff);
    Floats x = (Floats)((size << 13) + ((127 - 15) << 23));
    x = pick(size < 0x0400, to_floats(size) * 0x1p-24f, x);  // subnormal
    x = pick(size >= 0x7c00, (Floats)(size << 13 | 0x7f800000), x);                // infinite or NaN
    return (Floats)((Bits)x | (half & 0x8000) << 16);
#endif
}

// Signed bytes, one to a lane.
INLINE Ints load_bytes(const void *from) {
#if defined(USE_AVX512)
    return (Ints)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
#elif defined(USE_AVX2)
    return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64(from));
#elif defined(USE_NEON)
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes))));
#else
    const int8_t *bytes = from;
    return (Ints){bytes[0], bytes[1], bytes[2], bytes[3]};
#endif
}

INLINE Floats load_int8(const void *from) { return to_floats(load_bytes(from)); }
INLINE Floats load_uint8(const void *from) { return to_floats(load_bytes(from) & 0xff); }

// 2^(byte - 127). The least of these is subnormal, and 255 is NaN.
INLINE Floats load_e8m0(const void *from) {
    Bits exponent = (Bits)load_bytes(from) & 0xff;
    return (Floats)(exponent << 23 | ((Bits)((exponent == 0) | (exponent == 0xff)) & 1 << 22));
}

// One or two vectors of e4m3 numbers, divided by 256. As fp16, a byte's bits moved up by seven have just that value,
// even if it is subnormal. The exponent's top bit is then to be cleared, or set for NaN, whose seven ones carry into it.
INLINE void load_e4m3_over_256(const void *from, int vectors, Floats out[2]) {
#if defined(USE_AVX512)
    Words bytes = (Words)_mm512_cvtepi8_epi16(vectors == 2 ? _mm256_loadu_si256(from) : _mm256_castsi128_si256(_mm_loadu_si128(from)));
#elif defined(USE_AVX2)
    Words bytes = (Words)_mm256_cvtepi8_epi16(vectors == 2 ? _mm_loadu_si128(from) : _mm_loadl_epi64(from));
#else
    int8_t __attribute__((vector_size(2 * LANES))) narrow = {0};
    memcpy(&narrow, from, vectors * LANES);
    Words bytes = __builtin_convertvector(narrow, Words);
#endif
    Words moved = bytes << 7, halves = moved ^ ((moved + 0x80) & 0x4000);
#if defined(USE_AVX512)  // GCC would copy the halves through memory
    out[0] = _mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)halves));
    out[1] = _mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)halves, 1));
#else
    out[0] = load_float16(&halves);
    out[1] = load_float16((const char *)&halves + sizeof(Halves));
#endif
}

INLINE Floats load_e4m3(const void *from) {
    Floats both[2];
    load_e4m3_over_256(from, 1, both);
    return both[0] * 256.0f;
}

INLINE Floats load_as(Dtype dtype, const void *from) {
    switch (dtype) {
    case BFLOAT16: return load_bfloat16(from);
    case FLOAT16: return load_float16(from);
    case INT8: return load_int8(from);
    case UINT8: return load_uint8(from);
    case FLOAT8_E4M3FN: return load_e4m3(from);
    case E8M0: return load_e8m0(from);
    default: return load(from);
    }
}

// Both narrowings round to nearest, with ties to even.
INLINE Halves to_bfloat16(Floats x) {
    Bits bits = (Bits)x, rounded = bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_convertvector((Bits)pick(x == x, (Floats)rounded, splat(NAN)) >> 16, Halves);
}

INLINE Halves to_float16(Floats x) {
#if defined(USE_AVX512)
    return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(USE_AVX2)
    return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(USE_NEON)
    return (Halves)vcvt_f16_f32(x);
#else
    Floats size = at_most(magnitude(x), 65536.0f);  // which becomes infinity
    Bits normal = ((Bits)size - ((127 - 15) << 23) + 0xfff + ((Bits)size >> 13 & 1)) >> 13;
    Bits subnormal = (Bits)(size + 0.5f) - (Bits)splat(0.5f);  // fp32's step at 0.5 is fp16's smallest
    Bits half = (Bits)pick(size < 0x1p-14f, (Floats)subnormal, (Floats)normal);
    half = (Bits)pick(x == x, (Floats)half, (Floats)((Bits){0} + 0x7e00));
    return __builtin_convertvector(half | ((Bits)x >> 16 & 0x8000), Halves);
#endif
}
