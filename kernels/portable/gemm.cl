// Convolutions and matrix products: result[m][n] = sum over taps t and depth k of LEFT[m][t][k] * RIGHT[t][k][n].
//
// The rows of all positions form one tall matrix, STRIDE rows to a position. A work-group computes a tile of
// TILE_ROWS x TILE_COLUMNS, passing TILE_DEPTH of both operands through one of STAGES stages of local memory, while the
// next part is on its way to registers. There it stays as it was stored, a LEFT_TYPE or RIGHT_TYPE, since to convert it
// would be to wait for it. A work-item owns OWN_ROWS x OWN_COLUMNS sums, in 4x4 blocks spread over the tile so that
// neighbours read neighbouring local addresses.
#define DOWN (TILE_ROWS / OWN_ROWS)
#define ACROSS (TILE_COLUMNS / OWN_COLUMNS)
// `left` is transposed. Each four of its rows are skewed, so that the stores which transpose it meet in no bank.
#define LEFT_AT(k) ((k) * TILE_ROWS + (k) / 4 * (TILE_DEPTH > 16 ? 4 : 8))
#define LEFT_VECTORS (TILE_ROWS * TILE_DEPTH / 4)
#define RIGHT_VECTORS (TILE_COLUMNS * TILE_DEPTH / 4)
#define SLABS CEIL(DEPTH, TILE_DEPTH)
#define COLUMN_TILES CEIL(CHUNKS * 4, TILE_COLUMNS)
// With no loop left, LLVM moves the arithmetic into the epilogue's branches, and spills the operands that wait for it.
#if TAPS * SLABS == 1
#define DEPTH_LOOP OVERLAPPED
#else
#define DEPTH_LOOP UNROLL
#endif
#define FETCH(step) {                                                                                    \
    const uint t = (uint)(step) % TAPS, k = (uint)(step) / TAPS * TILE_DEPTH;                            \
    UNROLL for (int u = 0; u < CEIL(LEFT_VECTORS, THREADS); u++) {                                       \
        const uint i = u * THREADS + THREAD, j = k / 4 + i % (TILE_DEPTH / 4);                           \
        const uint row = min(first_row + i / (TILE_DEPTH / 4), (uint)rows * STRIDE - 1);                 \
        next_left[u] = 0;                                                                                \
        if (DEPTH % TILE_DEPTH == 0 || j < CEIL(DEPTH, 4))                                               \
            LEFT(next_left[u], row / STRIDE, g, min(row % STRIDE, ROWS - 1u), t, j);                     \
    }                                                                                                    \
    UNROLL for (int u = 0; u < CEIL(RIGHT_VECTORS, THREADS); u++) {                                      \
        const uint i = u * THREADS + THREAD, j = min(first_chunk + i % (TILE_COLUMNS / 4), CHUNKS - 1u); \
        RIGHT(next_right[u], first_row / STRIDE, g, t, min(k + i / (TILE_COLUMNS / 4), DEPTH - 1u), j);  \
    }                                                                                                    \
}

// Work-items go two down and then across, so that neighbours share an address in both operands.
#define PAIRED (DOWN % 2 == 0)
const uint down = PAIRED ? (uint)THREAD / (2 * ACROSS) * 2 + (uint)THREAD % 2 : (uint)THREAD / ACROSS;
const uint across = (uint)THREAD / (PAIRED ? 2 : 1) % ACROSS;
const uint g = (uint)group / COLUMN_TILES % GROUPS, first_row = (uint)group / (COLUMN_TILES * GROUPS) * TILE_ROWS;
const uint first_chunk = (uint)group % COLUMN_TILES * (TILE_COLUMNS / 4);

float4 sums[OWN_ROWS][OWN_COLUMNS / 4];
LEFT_TYPE next_left[CEIL(LEFT_VECTORS, THREADS)];
RIGHT_TYPE next_right[CEIL(RIGHT_VECTORS, THREADS)];
UNROLL for (int r = 0; r < OWN_ROWS; r++) UNROLL for (int c = 0; c < OWN_COLUMNS / 4; c++) sums[r][c] = 0.0f;
FETCH(0)
ROLLED for (uint step = 0; step < TAPS * SLABS; step++) {
    local float *const left = (local float *)scratch + step % STAGES * (LEFT_AT(TILE_DEPTH) + RIGHT_VECTORS * 4);
    local float4 *const right = (local float4 *)(left + LEFT_AT(TILE_DEPTH));  // [TILE_DEPTH][TILE_COLUMNS / 4]
    UNROLL for (int u = 0; u < CEIL(LEFT_VECTORS, THREADS); u++) {
        const uint i = u * THREADS + THREAD;
        local float *const at = left + i % (TILE_DEPTH / 4) * LEFT_AT(4) + i / (TILE_DEPTH / 4);
        if (LEFT_VECTORS % THREADS == 0 || i < LEFT_VECTORS) {
            const float4 values = LEFT_FLOATS(next_left[u]);
            at[0] = values.x;
            at[TILE_ROWS] = values.y;
            at[2 * TILE_ROWS] = values.z;
            at[3 * TILE_ROWS] = values.w;
        }
    }
    UNROLL for (int u = 0; u < CEIL(RIGHT_VECTORS, THREADS); u++)
        if (RIGHT_VECTORS % THREADS == 0 || u * THREADS + THREAD < RIGHT_VECTORS)
            right[u * THREADS + THREAD] = RIGHT_FLOATS(next_right[u]);
    barrier(CLK_LOCAL_MEM_FENCE);
    if (step + 1 < TAPS * SLABS) FETCH(step + 1)
    DEPTH_LOOP for (int k = 0; k < TILE_DEPTH; k++) {
        float4 b[OWN_COLUMNS / 4];
        UNROLL for (int c = 0; c < OWN_COLUMNS / 4; c++) b[c] = right[k * (TILE_COLUMNS / 4) + c * ACROSS + across];
        UNROLL for (int r = 0; r < OWN_ROWS; r += 4) {
            const float4 a = *(local const float4 *)(left + LEFT_AT(k) + r * DOWN + down * 4);
            UNROLL for (int c = 0; c < OWN_COLUMNS / 4; c++) {
                sums[r][c] += a.x * b[c];
                sums[r + 1][c] += a.y * b[c];
                sums[r + 2][c] += a.z * b[c];
                sums[r + 3][c] += a.w * b[c];
            }
        }
    }
    if (STAGES == 1) barrier(CLK_LOCAL_MEM_FENCE);
}
UNROLL for (int r = 0; r < OWN_ROWS; r++) {
    const uint row = first_row + r / 4 * 4 * DOWN + down * 4 + r % 4;
    if (row < rows * STRIDE && row % STRIDE < ROWS) {
        UNROLL for (int c = 0; c < OWN_COLUMNS / 4; c++) {
            const uint j = first_chunk + c * ACROSS + across;
            if (CHUNKS * 4 % TILE_COLUMNS == 0 || j < CHUNKS) EPILOGUE(sums[r][c], row / STRIDE, g, row % STRIDE, j);
        }
    }
}
