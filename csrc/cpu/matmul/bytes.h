// Instructions on bytes. `shuffle` and `every_other_lane` work within each 16 of them. In a product, `small` is 0 to 127
// and `any` is signed.

#if defined(USE_AVX512)

INLINE Bytes in_each_16_bytes(const void *from) { return (Bytes)_mm512_broadcast_i32x4(_mm_loadu_si128(from)); }
INLINE Bytes shuffle(Bytes table, Bytes index) { return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)index); }
INLINE Bits every_other_lane(Floats a, Floats b, int odd) { return (Bits)(odd ? _mm512_shuffle_ps(a, b, 0xdd) : _mm512_shuffle_ps(a, b, 0x88)); }
#if defined(__AVX512VNNI__)
#define SUMS_FOUR_BYTES
INLINE Ints add_byte_products(Ints sum, Bytes small, Bytes any) { return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)small, (__m512i)any); }
#else
INLINE Words pairs_of_byte_products(Bytes small, Bytes any) { return (Words)_mm512_maddubs_epi16((__m512i)small, (__m512i)any); }
INLINE Ints sum_pairs_times(Words x, uint16_t factor) { return (Ints)_mm512_madd_epi16((__m512i)x, (__m512i)(factor + (Words){0})); }
#endif

#elif defined(USE_AVX2)

INLINE Bytes in_each_16_bytes(const void *from) { return (Bytes)_mm256_broadcastsi128_si256(_mm_loadu_si128(from)); }
INLINE Bytes shuffle(Bytes table, Bytes index) { return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)index); }
INLINE Bits every_other_lane(Floats a, Floats b, int odd) { return (Bits)(odd ? _mm256_shuffle_ps(a, b, 0xdd) : _mm256_shuffle_ps(a, b, 0x88)); }
#if defined(__AVXVNNI__)
#define SUMS_FOUR_BYTES
INLINE Ints add_byte_products(Ints sum, Bytes small, Bytes any) { return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)small, (__m256i)any); }
#else
INLINE Words pairs_of_byte_products(Bytes small, Bytes any) { return (Words)_mm256_maddubs_epi16((__m256i)small, (__m256i)any); }
INLINE Ints sum_pairs_times(Words x, uint16_t factor) { return (Ints)_mm256_madd_epi16((__m256i)x, (__m256i)(factor + (Words){0})); }
#endif

#elif defined(USE_NEON)

INLINE Bytes in_each_16_bytes(const void *from) { return vld1q_u8(from); }
INLINE Bytes shuffle(Bytes table, Bytes index) { return vqtbl1q_u8(table, index); }
INLINE Bits every_other_lane(Floats a, Floats b, int odd) { return (Bits)(odd ? vuzp2q_f32(a, b) : vuzp1q_f32(a, b)); }
#if defined(__ARM_FEATURE_DOTPROD)
#define SUMS_FOUR_BYTES
INLINE Ints add_byte_products(Ints sum, Bytes small, Bytes any) { return vdotq_s32(sum, (int8x16_t)small, (int8x16_t)any); }
#endif

#endif
