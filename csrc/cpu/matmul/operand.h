// An operand is one vector of the values that are multiplied: fp32, or with PAIRS two bf16 to a lane.
// Either way the sums are fp32.

typedef Bits Operand;

INLINE Operand load_operand(const void *from) { return (Operand)load(from); }

// The lane at `from`, in every lane.
INLINE Operand broadcast_lane(const void *from) {
    uint32_t lane;
    memcpy(&lane, from, sizeof lane);
    return lane + (Operand){0};
}

#if defined(PAIRS) && defined(USE_NEON)

enum { LANE_VALUES = 2 };

INLINE Floats accumulate(Operand a, Operand b, Floats sum) { return vbfdotq_f32(sum, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b)); }
INLINE Operand to_operand(const Floats values[2]) { return vreinterpretq_u32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(values[0]), values[1])); }

INLINE Operand interleave(Operand a, Operand b, int half) {
    __asm__("" : "+w"(a), "+w"(b));  // Clang 14 crashes if it sees that the halves are bf16
    return (Operand)(half ? vzip2q_u16((Words)a, (Words)b) : vzip1q_u16((Words)a, (Words)b));
}

#elif defined(PAIRS)

enum { LANE_VALUES = 2 };

INLINE Floats accumulate(Operand a, Operand b, Floats sum) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }

// Rounds to nearest.
INLINE Operand to_operand(const Floats values[2]) { return (Operand)_mm512_cvtne2ps_pbh(values[1], values[0]); }

// Lane i pairs value i of the chosen half of `a` with that of `b`.
INLINE Operand interleave(Operand a, Operand b, int half) {
    const Bits index = ((Bits){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} + half * LANES) * 0x10001 + (32 << 16);
    return (Operand)_mm512_permutex2var_epi16((__m512i)a, (__m512i)index, (__m512i)b);
}

#else

enum { LANE_VALUES = 1 };

INLINE Floats accumulate(Operand a, Operand b, Floats sum) { return multiply_add((Floats)a, (Floats)b, sum); }
INLINE Operand to_operand(const Floats values[1]) { return (Operand)values[0]; }

#endif

enum { OPERAND_VALUES = LANE_VALUES * LANES, VALUE_BYTES = 4 / LANE_VALUES };

INLINE Operand load_operand_as(Dtype dtype, const void *from) {
    if (LANE_VALUES == 2 && dtype == BFLOAT16) return load_operand(from);
    Floats values[LANE_VALUES];
    UNROLL for (int i = 0; i < LANE_VALUES; i++) values[i] = load_as(dtype, (const char *)from + i * LANES * size_of(dtype));
    return to_operand(values);
}
