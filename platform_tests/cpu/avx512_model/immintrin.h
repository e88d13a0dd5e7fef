// Stands in for the compiler's header where the processor lacks AVX-512 or AMX. It has the intrinsics that those
// builds of the kernels use, in plain C, after the pseudocode in Intel's manuals.

#pragma once

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define VECTOR(name, type, bytes) typedef type name __attribute__((vector_size(bytes), may_alias))
VECTOR(__m128, float, 16);
VECTOR(__m256, float, 32);
VECTOR(__m512, float, 64);
VECTOR(__m256d, double, 32);
VECTOR(__m512d, double, 64);
VECTOR(__m128i, long long, 16);
VECTOR(__m256i, long long, 32);
VECTOR(__m512i, long long, 64);
VECTOR(__m512bh, short, 64);

typedef union {
    int8_t i8[64];
    uint8_t u8[64];
    int16_t i16[32];
    uint16_t u16[32];
    int32_t i32[16];
    uint32_t u32[16];
    uint64_t u64[8];
    float f32[16];
} Register;

// Defines a function whose result has `value` as element `i` of `field`. Each vector is seen through R().
#define R(vector) (*(const Register *)&(vector))
#define MODEL static __attribute__((noinline, unused, optimize("O2"), no_sanitize("alignment")))
#define EACH(Result, name, parameters, field, value)                            \
    MODEL Result name parameters {                                              \
        union { Register all; Result result; } r;                               \
        for (int i = 0; i < (int)(sizeof(Result) / sizeof r.all.field[0]); i++) \
            r.all.field[i] = value;                                             \
        return r.result;                                                        \
    }

// Moves. The upper half of a widening cast is undefined, so here it is rubbish.
EACH(__m128i, _mm_loadu_si128, (const void *p), u8, ((const uint8_t *)p)[i])
EACH(__m256i, _mm256_loadu_si256, (const void *p), u8, ((const uint8_t *)p)[i])
EACH(__m512i, _mm512_loadu_si512, (const void *p), u8, ((const uint8_t *)p)[i])
EACH(__m256i, _mm256_castsi128_si256, (__m128i a), u64, i < 2 ? a[i] : -1)
EACH(__m512i, _mm512_castsi256_si512, (__m256i a), u64, i < 4 ? a[i] : -1)
EACH(__m128, _mm256_extractf128_ps, (__m256 a, int half), f32, a[4 * half + i])
EACH(__m256i, _mm512_extracti64x4_epi64, (__m512i a, int half), u64, a[4 * half + i])
#define _mm512_extractf64x4_pd(a, half) (__m256d) _mm512_extracti64x4_epi64((__m512i)(a), half)
#define _mm256_castps256_ps128(a) _mm256_extractf128_ps(a, 0)
#define _mm512_castsi512_si256(a) _mm512_extracti64x4_epi64(a, 0)
#define _mm512_castps512_ps256(a) (__m256) _mm512_castsi512_si256((__m512i)(a))
#define _mm512_setr_epi64(...) ((__m512i){__VA_ARGS__})
EACH(__m512i, _mm512_set1_epi8, (char a), i8, a)
EACH(__m512i, _mm512_broadcast_i32x4, (__m128i a), u64, a[i % 2])

// Shuffles within each 16 bytes.
#define UNPACK(Type, name, field, count, half) \
    EACH(Type, name, (Type a, Type b), field, (i % 2 ? &R(b) : &R(a))->field[i / count * count + half * count / 2 + i % count / 2])
UNPACK(__m512i, _mm512_unpacklo_epi8, u8, 16, 0)
UNPACK(__m512i, _mm512_unpackhi_epi8, u8, 16, 1)
UNPACK(__m512, _mm512_unpacklo_ps, u32, 4, 0)
UNPACK(__m512, _mm512_unpackhi_ps, u32, 4, 1)
UNPACK(__m512d, _mm512_unpacklo_pd, u64, 2, 0)
UNPACK(__m512d, _mm512_unpackhi_pd, u64, 2, 1)
EACH(__m512i, _mm512_shuffle_epi8, (__m512i a, __m512i b), u8, R(b).i8[i] < 0 ? 0 : R(a).u8[i / 16 * 16 + R(b).u8[i] % 16])
EACH(__m512, _mm512_shuffle_ps, (__m512 a, __m512 b, int order), u32, (i % 4 < 2 ? &R(a) : &R(b))->u32[i / 4 * 4 + (order >> i % 4 * 2 & 3)])

// Permutations of whole vectors.
#define PERMUTE(Type, name, field, count) EACH(Type, name, (__m512i index, Type a), field, R(a).field[R(index).field[i] % count])
#define PERMUTE_TWO(Type, name, field, count) \
    EACH(Type, name, (Type a, __m512i index, Type b), field, (R(index).field[i] & count ? &R(b) : &R(a))->field[R(index).field[i] % count])
PERMUTE(__m512, _mm512_permutexvar_ps, u32, 16)
PERMUTE(__m512i, _mm512_permutexvar_epi64, u64, 8)
PERMUTE_TWO(__m512i, _mm512_permutex2var_epi8, u8, 64)
PERMUTE_TWO(__m512i, _mm512_permutex2var_epi16, u16, 32)
PERMUTE_TWO(__m512, _mm512_permutex2var_ps, u32, 16)
EACH(__m512i, _mm512_maskz_permutexvar_epi8, (uint64_t mask, __m512i index, __m512i a), u8, mask >> i & 1 ? R(a).u8[R(index).u8[i] % 64] : 0)

// Conversions.
typedef union { uint32_t bits; float value; } Single;
typedef union { uint16_t bits; _Float16 value; } Half;
#define FLUSH(x) (fabsf(x) < 0x1p-126f ? copysignf(0, x) : (x))
#define FROM_BF16(x) ((Single){(uint32_t)((x) & 0x7f80 ? (x) : (x) & 0x8000) << 16}).value

MODEL uint16_t model_to_bf16(float x) {
    const uint32_t bits = ((Single){.value = FLUSH(x)}).bits;
    return isnan(x) ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define _MM_FROUND_TO_NEAREST_INT 0
EACH(__m512i, _mm512_cvtepi8_epi16, (__m256i a), i16, R(a).i8[i])
EACH(__m512i, _mm512_cvtepi8_epi32, (__m128i a), i32, R(a).i8[i])
EACH(__m512i, _mm512_cvtepu16_epi32, (__m256i a), i32, R(a).u16[i])
EACH(__m512, _mm512_cvtph_ps, (__m256i a), f32, ((Half){R(a).u16[i]}).value)
EACH(__m256i, _mm512_cvtps_ph, (__m512 a, int rounding), u16, ((Half){.value = a[i]}).bits)
EACH(__m512bh, _mm512_cvtne2ps_pbh, (__m512 a, __m512 b), u16, model_to_bf16(i < 16 ? b[i] : a[i - 16]))

// Arithmetic. The bf16 products take subnormals as zero, and give none.
static inline float model_add_product(float sum, uint16_t a, uint16_t b) {
    const float result = fmaf(FROM_BF16(a), FROM_BF16(b), FLUSH(sum));
    return FLUSH(result);
}

#define BYTES(i) R(a).u8[i] * R(b).i8[i]
#define SATURATE(x) ((x) > INT16_MAX ? INT16_MAX : (x) < INT16_MIN ? INT16_MIN : (x))
EACH(__m512, _mm512_fmadd_ps, (__m512 a, __m512 b, __m512 c), f32, fmaf(a[i], b[i], c[i]))
EACH(__m512, _mm512_dpbf16_ps, (__m512 sum, __m512bh a, __m512bh b), f32,
     model_add_product(model_add_product(sum[i], a[2 * i + 1], b[2 * i + 1]), a[2 * i], b[2 * i]))
EACH(__m512i, _mm512_maddubs_epi16, (__m512i a, __m512i b), i16, SATURATE(BYTES(2 * i) + BYTES(2 * i + 1)))
EACH(__m512i, _mm512_madd_epi16, (__m512i a, __m512i b), u32, (uint32_t)(R(a).i16[2 * i] * R(b).i16[2 * i]) + R(a).i16[2 * i + 1] * R(b).i16[2 * i + 1])
EACH(__m512i, _mm512_dpbusd_epi32, (__m512i sum, __m512i a, __m512i b), u32,
     R(sum).u32[i] + BYTES(4 * i) + BYTES(4 * i + 1) + BYTES(4 * i + 2) + BYTES(4 * i + 3))

// AMX, with whole tiles only. Like the processor, it stops a thread that has not configured them.
static _Thread_local Register model_tiles[8][16];
static _Thread_local int model_configured;

#define syscall(...) 0  // Linux grants the tiles
#define _tile_release() (model_configured = 0)
#define _tile_zero(tile) memset(model_tile(tile), 0, sizeof model_tiles[0])

MODEL Register *model_tile(int tile) {
    if (!model_configured) abort();
    return model_tiles[tile];
}

MODEL void _tile_loadconfig(const void *from) {
    Register whole = {{1}};
    for (int tile = 0; tile < 8; tile++) whole.u16[8 + tile] = 64, whole.u8[48 + tile] = 16;
    model_configured = !memcmp(from, &whole, sizeof whole);
}

MODEL void _tile_loadd(int tile, const void *from, int64_t stride) {
    for (int row = 0; row < 16; row++) memcpy(model_tile(tile) + row, (const char *)from + row * stride, sizeof(Register));
}

MODEL void _tile_stored(int tile, void *to, int64_t stride) {
    for (int row = 0; row < 16; row++) memcpy((char *)to + row * stride, model_tile(tile) + row, sizeof(Register));
}

MODEL void _tile_dpbf16ps(int sums, int left, int right) {
    Register *c = model_tile(sums), *a = model_tile(left), *b = model_tile(right);
    float wide[32][16];
    for (int k = 0; k < 32; k++)
        for (int n = 0; n < 16; n++) wide[k][n] = FROM_BF16(b[k / 2].u16[2 * n + k % 2]);
    for (int m = 0; m < 16; m++) {
        float halves[2][16] = {0};  // the even inputs' sums, and the odd ones'
        for (int k = 0; k < 32; k++) {
            const float factor = FROM_BF16(a[m].u16[k]);
            for (int n = 0; n < 16; n++) halves[k % 2][n] += factor * wide[k][n];
        }
        for (int n = 0; n < 16; n++) c[m].f32[n] = FLUSH(c[m].f32[n] + (halves[0][n] + halves[1][n]));
    }
}
