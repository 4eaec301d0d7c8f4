// 3x3 convolutions with mma.sync, by Winograd's F(2, 3). winograd_layout.cl has the method and the buffers.
//
// A step is one part of the source and its six slices of weights, and there are two stages of each. Operands are
// loaded into registers one product ahead, so a step's barrier, which frees its stage, comes before its last product.
#include "nvidia/winograd_layout.cl"
#define FETCH(step) {                                                                                        \
    if ((step) < STEPS) {                                                                                    \
        global const uint4 *const from = (global const uint4 *)WEIGHTS + (tile * STEPS + (step)) * (STEP_BYTES / 16); \
        UNROLL for (int i = 0; i < STEP_BYTES / 16; i += THREADS)                                            \
            if (i + THREADS <= STEP_BYTES / 16 || i + thread < STEP_BYTES / 16)                              \
                copy_async(pipeline + (step) % 2 * STEP_BYTES + (i + thread) * 16, from + i + thread);       \
        UNROLL for (int round = 0; round < ROUNDS; round++) FETCH_SOURCE(step, round)                        \
    }                                                                                                        \
    COMMIT_COPIES;                                                                                           \
}
#define LOAD_OPERANDS(step, i) {                                                                             \
    UNROLL for (int m = 0; m < M_TILES; m++) { LOAD_FOR(m, i) }                                              \
    UNROLL for (int n = 0; n < TILE_N / 16; n++)                                                             \
        next_right[n] = load_matrices(own_weights + (step) % 2 * STEP_BYTES + ((i) + n * 12) * 256);         \
}

AWAIT_INPUTS;
FETCH(0u)
FETCH(1u)
CLEAR_PADDING
const uint own_weights = pipeline + lane / 16 * 6 * 256 + lane % 16 * 16;
float sums[M_TILES][2][TILE_N / 2];
UNROLL for (int m = 0; m < 2 * M_TILES; m++) UNROLL for (int i = 0; i < TILE_N / 2; i++) sums[m / 2][m % 2][i] = 0.0f;
AWAIT_COPIES(1);
barrier(CLK_LOCAL_MEM_FENCE);

UNROLL for (int pass = 0; pass < 2; pass++) {
    uint lines[M_TILES][3];
    uint4 one[M_TILES], other[M_TILES], next_right[TILE_N / 16];
    FIND_LINES(pass * K_TILES)
    LOAD_OPERANDS(pass * K_TILES, 0)
    ROLLED for (uint step = pass * K_TILES; step < (pass + 1) * K_TILES; step++) {
        UNROLL for (int i = 0; i < 6; i++) {
            uint4 left[M_TILES], right[TILE_N / 16];
            UNROLL for (int m = 0; m < M_TILES; m++) left[m] = FACTOR(m, i);
            UNROLL for (int n = 0; n < TILE_N / 16; n++) right[n] = next_right[n];
            if (i < 5) {
                LOAD_OPERANDS(step, i + 1)
            } else {
                AWAIT_COPIES(0);
                barrier(CLK_LOCAL_MEM_FENCE);
                FIND_LINES(step + 1)
                LOAD_OPERANDS(step + 1, 0)
            }
            UNROLL for (int n = 0; n < TILE_N / 16; n++) UNROLL for (int m = 0; m < M_TILES; m++) {
                mma(sums[m][i % 2] + n * 8, left[m], right[n].lo);
                mma(sums[m][i % 2] + n * 8 + 4, left[m], right[n].hi);
            }
        }
        FETCH(step + 2)
    }
    if (pass == 0) UNROLL for (int m = 0; m < M_TILES; m++) UNROLL for (int i = 0; i < TILE_N / 2; i++)
        BUTTERFLY(sums[m][0][i], sums[m][1][i]);
}
FINISH_PAIRS
