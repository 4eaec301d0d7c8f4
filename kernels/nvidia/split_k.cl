// Convolutions and dense layers with too few results to fill the device: the warps of a work-group split K.
//
// SOURCE is as in conv_layout.cl, and WEIGHTS as in tile.cl. A work-group computes M_TILES strips of 16 rows
// by TILE_N columns. K is cut into parts of 32 channels of one tap. In each of ROUNDS rounds, a warp loads OWN parts of
// both operands from global memory straight into registers. A lane loads 8 consecutive channels, which is not the order
// that mma expects, but is the same for both operands. The warps' sums meet in scratch, after a HEADER of constants.
#include "nvidia/window.cl"
#define WARPS (THREADS / 32)
#define TILE_M (M_TILES * 16)
#define N_TILES CEIL(CHUNKS * 8, TILE_N)
#define TAP_PARTS CEIL(K_TILES, 2)
#define SUMS_PITCH (TILE_N | 8)
#define ITEMS CEIL(TILE_M * TILE_N / 8, THREADS)
#define FIND_PART(round, i)                                                                       \
    const uint part = ((round) * OWN + (i)) * WARPS + warp, tap = TAPS > 1 ? part / TAP_PARTS : 0; \
    const uint k_tile = (part - tap * TAP_PARTS) * 2 + lane % 4 / 2;                              \
    const bool inside = tap < TAPS && k_tile < K_TILES;
#define LOAD_WEIGHTS(round)                                                                       \
    UNROLL for (int i = 0; i < OWN; i++) {                                                        \
        FIND_PART(round, i)                                                                       \
        const uint slice = k_tile * TAPS + tap, at = (slice / RUN * COLUMNS / 8 * RUN + slice % RUN) * 16; \
        UNROLL for (int n = 0; n < TILE_N / 8; n++) {                                             \
            right[i][n] = 0;                                                                      \
            if (inside) right[i][n] = own_weights[at + n / 4 * 64 * RUN + n % 4 * 2];             \
        }                                                                                         \
    }
#define FIND_ITEM(u)                                                                              \
    const uint item = (u) * THREADS + thread, down = item / (TILE_N / 8), across = item % (TILE_N / 8); \
    const uint row = first_row + down, j = first_column / 8 + across;                             \
    const bool wanted = down < TILE_M && row < rows * ROWS && j < CHUNKS;

const uint thread = THREAD, lane = thread % 32, warp = thread / 32;
const uint first_row = (uint)group / N_TILES * TILE_M, first_column = (uint)group % N_TILES * TILE_N;
// This undoes the order that packing gives to each 32 columns.
global const uint4 *const own_weights = (global const uint4 *)WEIGHTS
    + ((first_column / 32 * 4 + lane / 8) * RUN * 16 + lane % 2 * 8 + first_column % 32 / 8 * 2 + lane / 4 % 2);
uint4 right[OWN][TILE_N / 8];
LOAD_WEIGHTS(0)
KEEP_CONSTANTS
COMMIT_COPIES;
int corner[2 * M_TILES];
uint on_map[2 * M_TILES];
UNROLL for (int r = 0; r < 2 * M_TILES; r++) {
    const uint row = first_row + r * 8 + lane / 4;
    FIND_TAPS(on_map[r], row)
    if (row >= rows * ROWS) on_map[r] = 0;
    corner[r] = CORNER(row) * PITCH + lane % 2 * 8;
}
AWAIT_INPUTS;
DRAW_NEXT_TASK;

uint4 ahead[ITEMS][PRELOADS + 1];
UNROLL for (int u = 0; u < ITEMS; u++) {
    FIND_ITEM(u)
    if (wanted) PRELOAD(ahead[u], row / ROWS, 0, row % ROWS, j);
}
float sums[M_TILES][TILE_N / 2];
UNROLL for (int m = 0; m < M_TILES; m++) UNROLL for (int i = 0; i < TILE_N / 2; i++) sums[m][i] = 0.0f;
ROLLED for (uint round = 0; round < ROUNDS; round++) {
    uint4 left[OWN][2 * M_TILES];
    UNROLL for (int i = 0; i < OWN; i++) {
        FIND_PART(round, i)
        const int offset = TAP_ROWS(tap) * PITCH + k_tile * 16;
        UNROLL for (int r = 0; r < 2 * M_TILES; r++) {
            left[i][r] = 0;
            if (inside && on_map[r] >> tap & 1) left[i][r] = *(global const uint4 *)(SOURCE + (corner[r] + offset));
        }
    }
    UNROLL for (int i = 0; i < OWN; i++) UNROLL for (int m = 0; m < M_TILES; m++) {
        const uint4 upper = left[i][2 * m], lower = left[i][2 * m + 1];
        UNROLL for (int n = 0; n < TILE_N / 8; n++) {
            mma(sums[m] + n * 4, (uint4)(upper.x, lower.x, upper.y, lower.y), right[i][n].lo);
            mma(sums[m] + n * 4, (uint4)(upper.z, lower.z, upper.w, lower.w), right[i][n].hi);
        }
    }
    if (round + 1 < ROUNDS) LOAD_WEIGHTS(round + 1)
}

local float *const partial = (local float *)(scratch + HEADER);  // [WARPS][TILE_M][SUMS_PITCH]
UNROLL for (int r = 0; r < 2 * M_TILES; r++) UNROLL for (int n = 0; n < TILE_N / 8; n++) {
    const float *const pair = sums[r / 2] + n * 4 + r % 2 * 2;
    const uint at = (warp * TILE_M + r * 8 + lane / 4) * SUMS_PITCH + n * 8 + lane % 4 * 2;
    *(local float2 *)(partial + at) = (float2)(pair[0], pair[1]);
}
AWAIT_COPIES(0);
barrier(CLK_LOCAL_MEM_FENCE);
UNROLL for (int u = 0; u < ITEMS; u++) {
    FIND_ITEM(u)
    if (wanted) {
        const uint4 *const preloaded = ahead[u];
        float8 sum = 0.0f;
        UNROLL for (int w = 0; w < WARPS; w++)
            sum += *(local const float8 *)(partial + (w * TILE_M + down) * SUMS_PITCH + across * 8);
        EPILOGUE(sum, row / ROWS, 0, row % ROWS, j);
    }
}
