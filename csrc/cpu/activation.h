// The activations, to within a few fp32 roundings.

// Overflows to infinity, underflows to zero and keeps NaN, as expf does.
INLINE Floats exponential(Floats x) {
    x = at_least(at_most(x, 89.0f), -104.0f);
    // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, and leaves that in the low bits.
    Floats shifted = multiply_add(x, splat(1.44269504f), splat(0x1.8p23f)), n = shifted - 0x1.8p23f;
    Floats r = multiply_add(n, splat(-0x1.62e4p-1f), x);  // ln 2 in two parts: this product is exact
    r = multiply_add(n, splat(-0x1.7f7d1cp-20f), r);

    static const float TAYLOR[] = {1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    Floats series = splat(TAYLOR[0]);
    UNROLL for (int i = 1; i < 8; i++) series = multiply_add(series, r, splat(TAYLOR[i]));

    // 2^n as two factors, since it may itself be out of range.
    Bits power = (Bits)shifted - (Bits)splat(0x1.8p23f), half = (Bits)((Ints)power >> 1);
    return series * (Floats)((half + 127) << 23) * (Floats)((power - half + 127) << 23);
}

// x * sigmoid(z)
INLINE Floats gated(Floats x, Floats z) { return x / (1.0f + exponential(-z)); }

// The standard normal distribution function, from erfc(z) = t exp(P(2t - 1) - z^2) with t = 1 / (1 + z/2).
// P is a least-squares fit on 0 <= z <= 10.5, good to 3e-8. Unlike 1 + erf, this keeps the negative tail.
INLINE Floats normal_distribution(Floats x) {
    static const float P[] = {-0.000123286652f, 0.00049306383f, -5.71155669e-05f, -0.00226959506f,
                              0.00171371502f,   0.00880965921f, -0.00986407446f,  -0.0468941895f,
                              0.0473427494f,    0.67264318f,    -0.671794078f};
    Floats z = magnitude(x) * 0.707106781f, t = 1.0f / (1.0f + 0.5f * z), u = 2.0f * t - 1.0f;
    Floats p = splat(P[0]);
    UNROLL for (int i = 1; i < 11; i++) p = multiply_add(p, u, splat(P[i]));
    Floats tail = 0.5f * t * exponential(multiply_add(-z, z, p));
    return pick(x < 0.0f, tail, 1.0f - tail);
}

INLINE Floats clip(Floats x, float limit) { return at_least(at_most(x, limit), -limit); }

INLINE Floats activate(const Activation *a, Floats gate, Floats up) {
    switch (a->kind) {
    case GELU:
        return gate * normal_distribution(gate) * up;
    case GELU_TANH:  // (1 + tanh z) / 2 is sigmoid(2z), and the first constant is 2 sqrt(2/pi)
        return gated(gate, 1.59576912f * gate * (1.0f + 0.044715f * gate * gate)) * up;
    case CLAMPED_SILU:
        gate = at_most(gate, a->limit);
        return gated(gate, a->alpha * gate) * (clip(up, a->limit) + 1.0f);
    case LIMITED_SILU:
        gate = at_most(gate, a->limit);
        return gated(gate, gate) * clip(up, a->limit);
    case CAPPED_SILU:
        return at_most(gated(gate, gate), a->limit) * clip(up, a->limit);
    case RELU2:
        up = at_least(up, 0.0f);
        return up * up;
    default:
        return gated(gate, gate) * up;
    }
}

// out = activate(gate, up) * factor, where `gate_up` holds `width` of each, or of up alone if there is no gate.
// `out` may be `gate_up`.
static void activate_row(const Activation *a, Span gate_up, int64_t width, float factor, Span out) {
    float gate[PIECE], up[PIECE], pairs[2 * PIECE];
    const float *ups = a->kind == RELU2 ? gate : up;
    for (int64_t first = 0; first < width; first += PIECE) {
        int64_t count = least(PIECE, width - first);
        if (a->interleaved) {
            if (count < PIECE) memset(pairs, 0, sizeof pairs);
            read_floats(pairs, skip(gate_up, 2 * first), 2 * count);
            for (int i = 0; i < PIECE; i++) gate[i] = pairs[2 * i], up[i] = pairs[2 * i + 1];
        } else {
            read_floats(gate, skip(gate_up, first), count);
            if (ups == up) read_floats(up, skip(gate_up, width + first), count);
        }
        for (int64_t i = 0; i < count; i += LANES) store(gate + i, activate(a, load(gate + i), load(ups + i)) * factor);
        write_floats(skip(out, first), gate, count);
    }
}
