// int8 with a scale for each group of inputs. A step is one vector of weights, four to a lane.

#define SCALING BY_GROUP
enum { BITS = 8, STEP = 4 * LANES, HAS_ZERO = false };

INLINE int first_input(int v) { return v; }

INLINE Floats byte_of_each_lane(Bits bytes, int byte) { return to_floats((Ints)(bytes << (24 - 8 * byte)) >> 24); }

INLINE Operand decode(const char *at, int v, Floats zero) {
    Bits bytes = (Bits)load(at), first = (Bits)byte_of_each_lane(bytes, v);
    // Eight bits fit in bf16, so the low half of each fp32 is zero.
    return LANE_VALUES == 1 ? first : first >> 16 | (Bits)byte_of_each_lane(bytes, v + 2);
}
