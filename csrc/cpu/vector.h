// Vectors of fp32, and their conversions. This is the only file that knows instruction sets.
//
// The library is built with -ffp-contract=off, so a product is fused only through `multiply_add`. Two
// copies of a loop therefore round alike, however the compiler treats each.

#if defined(__AVX512F__) && defined(__AVX512BW__)
#include <immintrin.h>
#define USE_AVX512
#define INSTRUCTION_SET "avx512"
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define USE_AVX2
#define INSTRUCTION_SET "avx2"
enum { LANES = 8, REGISTERS = 16 };
#elif defined(__aarch64__) && defined(__ARM_NEON)
#include <arm_neon.h>
#define USE_NEON
#define INSTRUCTION_SET "neon"
enum { LANES = 4, REGISTERS = 32 };
#else
#define INSTRUCTION_SET "portable"
enum { LANES = 4, REGISTERS = 16 };
#endif

#define INLINE static inline __attribute__((always_inline))
#if defined(__clang__)
#define UNROLL _Pragma("unroll")
#else
#define UNROLL _Pragma("GCC unroll 16")
#endif

typedef float Floats __attribute__((vector_size(LANES * 4)));
typedef int32_t Ints __attribute__((vector_size(LANES * 4)));
typedef uint32_t Bits __attribute__((vector_size(LANES * 4)));
typedef uint16_t Halves __attribute__((vector_size(LANES * 2)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));
typedef float Four __attribute__((vector_size(16)));

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Floats pick(Ints mask, Floats yes, Floats no) { return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no)); }

// Both keep a NaN in `x`.
INLINE Floats at_most(Floats x, float limit) { return pick(x > limit, splat(limit), x); }
INLINE Floats at_least(Floats x, float limit) { return pick(x < limit, splat(limit), x); }

INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(USE_AVX512)
    return _mm512_fmadd_ps(a, b, c);
#elif defined(USE_AVX2)
    return _mm256_fmadd_ps(a, b, c);
#elif defined(USE_NEON)
    return vfmaq_f32(c, a, b);
#else
    return a * b + c;
#endif
}

// Loads and stores need no alignment.
INLINE Floats load(const void *from) {
    Floats x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE void store(void *to, Floats x) { memcpy(to, &x, sizeof x); }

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
    x = pick(size < 0x0400, __builtin_convertvector(size, Floats) * 0x1p-24f, x);  // subnormal
    x = pick(size >= 0x7c00, (Floats)(size << 13 | 0x7f800000), x);                // infinite or NaN
    return (Floats)((Bits)x | (half & 0x8000) << 16);
#endif
}

INLINE Floats load_int8(const void *from) {
#if defined(USE_AVX512)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128(from)));
#elif defined(USE_AVX2)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64(from)));
#elif defined(USE_NEON)
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes)))));
#else
    Bytes bytes;
    memcpy(&bytes, from, sizeof bytes);
    return __builtin_convertvector(__builtin_convertvector(bytes, Ints), Floats);
#endif
}

INLINE Floats load_as(Dtype dtype, const void *from) {
    if (dtype == BFLOAT16) return load_bfloat16(from);
    if (dtype == FLOAT16) return load_float16(from);
    return dtype == INT8 ? load_int8(from) : load(from);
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
    Floats size = at_most((Floats)((Bits)x & 0x7fffffff), 65536.0f);  // which becomes infinity
    Bits normal = ((Bits)size - ((127 - 15) << 23) + 0xfff + ((Bits)size >> 13 & 1)) >> 13;
    Bits subnormal = (Bits)(size + 0.5f) - (Bits)splat(0.5f);  // fp32's step at 0.5 is fp16's smallest
    Bits half = (Bits)pick(size < 0x1p-14f, (Floats)subnormal, (Floats)normal);
    half = (Bits)pick(x == x, (Floats)half, (Floats)((Bits){0} + 0x7e00));
    return __builtin_convertvector(half | ((Bits)x >> 16 & 0x8000), Halves);
#endif
}

// The sum of the lanes of each of four vectors.
INLINE Four sum_lanes(Floats a, Floats b, Floats c, Floats d) {
#if defined(USE_AVX512)
    __m512d ab = (__m512d)(_mm512_unpacklo_ps(a, b) + _mm512_unpackhi_ps(a, b));
    __m512d cd = (__m512d)(_mm512_unpacklo_ps(c, d) + _mm512_unpackhi_ps(c, d));
    __m512 all = (__m512)_mm512_unpacklo_pd(ab, cd) + (__m512)_mm512_unpackhi_pd(ab, cd);
    __m256 half = _mm512_castps512_ps256(all) + (__m256)_mm512_extractf64x4_pd((__m512d)all, 1);
    return _mm256_castps256_ps128(half) + _mm256_extractf128_ps(half, 1);
#elif defined(USE_AVX2)
    __m256 all = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
    return _mm256_castps256_ps128(all) + _mm256_extractf128_ps(all, 1);
#elif defined(USE_NEON)
    return vpaddq_f32(vpaddq_f32(a, b), vpaddq_f32(c, d));
#else
    return ((Four){a[0], b[0], c[0], d[0]} + (Four){a[1], b[1], c[1], d[1]}) +
           ((Four){a[2], b[2], c[2], d[2]} + (Four){a[3], b[3], c[3], d[3]});
#endif
}

// A hint to the core that this thread is only waiting.
INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}
