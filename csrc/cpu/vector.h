// Vectors of fp32, and the choice of an instruction set for them.
//
// The library is built with -ffp-contract=off, so a product is fused only through `multiply_add`. Two
// copies of a loop therefore round alike, however the compiler treats each.

#if defined(__AVX512F__) && defined(__AVX512BW__)
#include <immintrin.h>
#define USE_AVX512
#if defined(__AVX512BF16__) && defined(__AVX512VBMI__)
#define USE_AVX512_BF16
#define INSTRUCTION_SET "avx512_bf16"
#if defined(__AMX_TILE__) && defined(__AMX_BF16__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#define USE_AMX
#endif
#else
#define INSTRUCTION_SET "avx512"
#endif
enum { LANES = 16, REGISTERS = 32 };
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define USE_AVX2
#if defined(__AVXVNNI__)
#define INSTRUCTION_SET "avx2_vnni"
#else
#define INSTRUCTION_SET "avx2"
#endif
enum { LANES = 8, REGISTERS = 16 };
#elif defined(__aarch64__) && defined(__ARM_NEON)
#include <arm_neon.h>
#define USE_NEON
#if defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC) && defined(__ARM_FEATURE_DOTPROD)
#define USE_NEON_BF16
#define INSTRUCTION_SET "neon_bf16"
#else
#define INSTRUCTION_SET "neon"
#endif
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
typedef uint16_t Words __attribute__((vector_size(LANES * 4)));
typedef uint8_t Bytes __attribute__((vector_size(LANES * 4)));
typedef float Four __attribute__((vector_size(16)));

INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

INLINE Floats splat(float value) { return value - (Floats){0}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats magnitude(Floats x) { return (Floats)((Bits)x & 0x7fffffff); }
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

// Lane i is table[index[i]]. The table has LANES entries.
INLINE Floats look_up(const float *table, Ints index) {
#if defined(USE_AVX512)
    return _mm512_permutexvar_ps((__m512i)index, load(table));
#elif defined(USE_AVX2)
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(table), (__m256i)index);
#elif defined(USE_NEON)
    return (Floats)vqtbl1q_u8((Bytes)load(table), (Bytes)(index * 0x04040404 + 0x03020100));
#else
    return (Floats){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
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
