// Stands in for AVX-VNNI's one intrinsic that the kernels use, where the processor lacks it.

#include <immintrin.h>

static inline __m256i model_dpbusd(__m256i sums, __m256i small, __m256i any) {
    __v8su result = (__v8su)sums;
    for (int i = 0; i < 32; i++) result[i / 4] += ((__v32qu)small)[i] * ((__v32qs)any)[i];
    return (__m256i)result;
}

#define __AVXVNNI__ 1
#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 model_dpbusd
