// v_permlanex16_b32: a lane reads the other row of 16 lanes, at the place that its four bits of the selectors name.
#define __builtin_amdgcn_permlanex16 emulated_permlanex16
INLINE uint emulated_permlanex16(const uint old, const uint x, const uint low, const uint high, const bool a, const bool b) {
    const uint lane = (uint)THREAD % SUBGROUP, place = (lane % 16 < 8 ? low : high) >> lane % 8 * 4 & 15;
    return SHUFFLE(x, (lane < 16 ? 16 : 0) + place);
}

// The operands stay bits, since not every runtime here has vectors of halves.
#undef as_half8
#undef as_half16
#define as_half8 widen8
#define as_half16 widen16
