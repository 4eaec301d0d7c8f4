// What AMD's WMMA has in common on RDNA 3 and 4: fragments of 16 x 16 x 16, in waves of 32. See common.cl.
//
// Lane l gets 8 rows of column l % 16 of the instruction's result. So the product is turned over: `right` is the
// instruction's A, and `left` its B.
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define LANE_ROWS 1
#define LANE_ROW(lane, r) ((lane) % 16)
#define LANE_CHUNK(lane) ((lane) / 16)
// Rows 4 to 11 of each 16 have their two pieces swapped, so that eight lanes' loads meet in no bank.
#define PLACE(row, piece) ((row) * 2 + ((piece) ^ ((row) + 4) / 8 % 2))

INLINE void store_left(local uint4 *at, const uint row, const uint piece, const uint4 *pieces) {
    at[PLACE(row, piece)] = *pieces;
}

INLINE uint from_other_half(const uint x) { return __builtin_amdgcn_permlanex16(x, x, 0x76543210, 0xFEDCBA98, false, false); }

INLINE float from_partner(const float x, const int i) { return as_float(from_other_half(as_uint(x))); }
