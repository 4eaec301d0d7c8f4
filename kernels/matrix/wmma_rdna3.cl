// WMMA on RDNA 3. Lanes l and l + 16 both hold all of row l of A, and of column l of B.
#include "matrix/wmma.cl"
typedef uint8 left_fragment, right_fragment;

INLINE uint8 load_row(local const uint4 *at, const uint row) { return (uint8)(at[PLACE(row, 0)], at[PLACE(row, 1)]); }

INLINE left_fragment load_left(local const uint4 *at, const uint lane) { return load_row(at, lane % 16); }

// The first 16 lanes get the even rows of the result, so the first chunk of columns goes into the even rows of A.
INLINE right_fragment load_right(local const uint4 *at, const uint lane) { return load_row(at, lane % 2 * 8 + lane % 16 / 2); }

INLINE void multiply(float8 *sums, const left_fragment left, const right_fragment right) {
    *sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(as_half16(right), as_half16(left), *sums);
}

INLINE left_fragment as_left(const uint4 *pieces, const uint lane) {
    const uint4 own = *pieces;
    const uint4 other = (uint4)(from_other_half(own.x), from_other_half(own.y), from_other_half(own.z), from_other_half(own.w));
    return lane < 16 ? (uint8)(own, other) : (uint8)(other, own);
}
