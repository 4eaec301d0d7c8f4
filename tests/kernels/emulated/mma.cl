// In place of nvidia/mma.cl: mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32, as the PTX manual lays it out.
#define A_LANE (row % 8 * 4 + k % 8 / 2)
#define A_SLOT (k / 8 * 4 + slot / 2 * 2 + k % 2)  // slot / 2 is row / 8
#define B_LANE (column * 4 + k % 8 / 2)
#define B_SLOT (k / 8 * 2 + k % 2)
#define D_ROW (lane / 4 + slot / 2 * 8)
#define D_COLUMN (lane % 4 * 2 + slot % 2)
EMULATED float4 emulated_mma(const float8 a, const float4 b, float4 d) {
    PRODUCT(a, b, d, 4)
    return d;
}

INLINE void mma(float *sums, const uint4 a, const uint2 b) { vstore4(emulated_mma(widen8(a), widen4(b), vload4(0, sums)), 0, sums); }

INLINE float exchange(const float value, const int lane_mask) { return as_float(SHUFFLE(as_uint(value), THREAD % SUBGROUP ^ lane_mask)); }
