// What Intel's DPAS has in common at both sub-group sizes: fragments of SUBGROUP x 8 x 16. See common.cl.
//
// Lane l holds all of column l of the instruction's B and of its result. So the product is turned over: `right` is the
// instruction's A, and `left` its B. Each row of A is spread over the lanes, as a block read delivers it.
#undef KERNEL_ATTRIBUTES
#define KERNEL_ATTRIBUTES __attribute__((intel_reqd_sub_group_size(SUBGROUP)))
#define LANE_ROWS 1
#define LANE_ROW(lane, r) (lane)
#define LANE_CHUNK(lane) 0
#define PLACE(row, piece) ((row) * 2 + (piece))
typedef uint8 left_fragment;

// Older drivers have these functions, and no header that declares them.
float8 __attribute__((overloadable)) intel_sub_group_f16_f16_matrix_mad_k16(right_fragment a, int8 b, float8 sums);
uint8 __attribute__((overloadable)) intel_sub_group_block_read8(local const uint *at);
ushort8 __attribute__((overloadable)) intel_sub_group_block_read_us8(local const ushort *at);

INLINE void store_left(local uint4 *at, const uint row, const uint piece, const uint4 *pieces) {
    at[PLACE(row, piece)] = *pieces;
}

INLINE left_fragment load_left(local const uint4 *at, const uint lane) { return (uint8)(at[lane * 2], at[lane * 2 + 1]); }

INLINE void multiply(float8 *sums, const left_fragment left, const right_fragment right) {
    *sums = intel_sub_group_f16_f16_matrix_mad_k16(right, as_int8(left), *sums);
}

INLINE left_fragment as_left(const uint4 *pieces, const uint lane) { return (uint8)(pieces[0], pieces[1]); }

INLINE float from_partner(const float x, const int i) { return x; }
