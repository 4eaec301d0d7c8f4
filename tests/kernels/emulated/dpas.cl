// cl_intel_subgroup_matrix_multiply_accumulate, with 8 rows. A component of `a` is a row, whose 16 elements are shared
// out over the lanes in order. A lane holds one column of `b` and of the result.
#define PER_LANE (16 / SUBGROUP)
#define A_LANE (k / PER_LANE)
#define A_SLOT (row * PER_LANE + k % PER_LANE)
#define B_LANE column
#define B_SLOT k
#define D_ROW slot
#define D_COLUMN lane
#define intel_sub_group_f16_f16_matrix_mad_k16 emulated_dpas
EMULATED float8 emulated_dpas(const float16 a, const float16 b, float8 d) {
    PRODUCT(a, b, d, 8)
    return d;
}

__attribute__((overloadable)) float8 emulated_dpas(const int8 a, const int8 b, const float8 c) {
    return emulated_dpas(widen16(as_uint8(a)), widen16(as_uint8(b)), c);
}

__attribute__((overloadable)) float8 emulated_dpas(const short8 a, const int8 b, const float8 c) {
    return emulated_dpas((float16)(widen8(as_uint4(a)), (float8)0.0f), widen16(as_uint8(b)), c);
}
