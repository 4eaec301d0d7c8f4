// WMMA on RDNA 4. Lanes l and l + 16 each hold half of row l of A, and the same half of column l of B.
// Any order of K will do, so each takes one piece.
#include "matrix/wmma.cl"
typedef uint4 left_fragment, right_fragment;

INLINE left_fragment load_left(local const uint4 *at, const uint lane) { return at[PLACE(lane % 16, lane / 16)]; }

INLINE right_fragment load_right(local const uint4 *at, const uint lane) { return load_left(at, lane); }

INLINE void multiply(float8 *sums, const left_fragment left, const right_fragment right) {
    *sums = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(as_half8(right), as_half8(left), *sums);
}

INLINE left_fragment as_left(const uint4 *pieces, const uint lane) { return *pieces; }
