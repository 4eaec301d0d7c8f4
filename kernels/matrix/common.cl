// The interface between the matrix kernels and a vendor's instruction. One vendor's file comes before this one.
//
// A SUBGROUP computes sums (FRAGMENT_M x FRAGMENT_N) += left (FRAGMENT_M x FRAGMENT_K) * right', where `right` is
// FRAGMENT_N x FRAGMENT_K. Operands are halves, in pieces of 8 along K. A lane holds the sums of LANE_ROWS rows, and in
// each of them one chunk of 8 neighbouring columns, which is what EPILOGUE takes. A vendor's file defines:
//   LANE_ROWS
//   LANE_ROW(lane, r), LANE_CHUNK(lane)   which sums of a fragment a lane holds
//   PLACE(row, piece)                     where a piece of a right operand is stored in its slab
//   left_fragment, right_fragment         a lane's share of the operands
//   store_left(at, row, piece, pieces)    stores that piece of LANE_ROWS neighbouring rows in the slab `at`
//   load_left(at, lane), load_right(at, lane)
//   multiply(sums, left, right)           on float8 sums[LANE_ROWS]
//   as_left(pieces, lane)                 a left operand from FRAGMENT_K / FRAGMENT_N fragments of sums, as halves
//   from_partner(x, i)                    x in the lane with the same rows whose chunk differs by the bit i
// Every lane of a sub-group must make each of these calls.
#define LANE ((uint)THREAD % SUBGROUP)
#define ROW_LANES (FRAGMENT_N / 8)
#define FRAGMENT_PIECES (FRAGMENT_K / 8)

// A matrix of `count` rows lies in local memory as slabs that are FRAGMENT_K wide. These count in pieces.
#define FRAGMENT_AT(count, row, slab) (((slab) * (count) + (row)) * FRAGMENT_PIECES)
#define PIECE_AT(count, row, j) (FRAGMENT_AT(count, 0, (j) / FRAGMENT_PIECES) + PLACE(row, (j) % FRAGMENT_PIECES))
