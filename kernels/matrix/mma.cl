// NVIDIA's mma.sync, from nvidia/mma.cl, as fragments of 16 x 32 x 32. See common.cl.
//
// One instruction has 8 columns and a depth of 16, of which lane l holds pairs that depend on l % 4. Any order of the
// rows, columns and K will do, so they are ordered to give each lane whole pieces, which wide loads fetch.
#define LANE_ROWS 2
#define LANE_ROW(lane, r) ((lane) / 4 * 2 + (r))
#define LANE_CHUNK(lane) ((lane) % 4)
#define PLACE(row, piece) ((row) * 4 + (piece))
typedef struct { uint4 first, second; } left_fragment;
typedef struct { uint4 columns[4]; } right_fragment;

// The instruction takes a lane's two rows interleaved.
INLINE left_fragment as_left(const uint4 *pieces, const uint lane) {
    const uint4 a = pieces[0], b = pieces[1];
    return (left_fragment){(uint4)(a.x, b.x, a.y, b.y), (uint4)(a.z, b.z, a.w, b.w)};
}

INLINE void store_left(local uint4 *at, const uint row, const uint piece, const uint4 *pieces) {
    const uint lane = row % 16 * 2 + piece;
    const left_fragment left = as_left(pieces, lane);
    at[row / 16 * 64 + lane] = left.first;
    at[row / 16 * 64 + lane + 32] = left.second;
}

INLINE left_fragment load_left(local const uint4 *at, const uint lane) { return (left_fragment){at[lane], at[lane + 32]}; }

// Column c of instruction i is the fragment's column c / 2 * 8 + i * 2 + c % 2.
INLINE right_fragment load_right(local const uint4 *at, const uint lane) {
    right_fragment right;
    UNROLL for (int i = 0; i < 4; i++) right.columns[i] = at[lane / 8 * 32 + i * 8 + lane % 8];
    return right;
}

INLINE void multiply(float8 *sums, const left_fragment left, const right_fragment right) {
    const float8 upper = sums[0], lower = sums[1];
    float parts[4][4] = {
        {upper.s0, upper.s1, lower.s0, lower.s1}, {upper.s2, upper.s3, lower.s2, lower.s3},
        {upper.s4, upper.s5, lower.s4, lower.s5}, {upper.s6, upper.s7, lower.s6, lower.s7},
    };
    UNROLL for (int i = 0; i < 4; i++) mma(parts[i], left.first, right.columns[i].lo);
    UNROLL for (int i = 0; i < 4; i++) mma(parts[i], left.second, right.columns[i].hi);
    UNROLL for (int r = 0; r < 4; r += 2)
        sums[r / 2] = (float8)(parts[0][r], parts[0][r + 1], parts[1][r], parts[1][r + 1],
                               parts[2][r], parts[2][r + 1], parts[3][r], parts[3][r + 1]);
}

INLINE float from_partner(const float x, const int i) { return exchange(x, i); }
