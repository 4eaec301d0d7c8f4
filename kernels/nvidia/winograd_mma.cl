// 3x3 convolutions with mma.sync, by Winograd's F(2, 3). winograd_layout.cl has the method and the buffers.
//
// There are two stages of weights. Operands are loaded into registers one product ahead, so a step's barrier, which
// frees its stage, comes before its last product. Each step also fetches its share of the source's next part.
#include "nvidia/winograd_layout.cl"
#define FETCH_WEIGHTS(step)                                                                                  \
    if ((step) < STEPS) {                                                                                    \
        global const uint4 *const from = (global const uint4 *)WEIGHTS + ((step) * N_TILES + tile) * (STEP_BYTES / 16); \
        UNROLL for (int i = 0; i < STEP_BYTES / 16; i += THREADS)                                            \
            if (i + THREADS <= STEP_BYTES / 16 || i + thread < STEP_BYTES / 16)                              \
                copy_async(pipeline + (step) % 2 * STEP_BYTES + (i + thread) * 16, from + i + thread);       \
    }
#define FETCH_SHARE(part, share) \
    if ((part) < 2 * PARTS) UNROLL for (int round = share; round < ROUNDS; round += PART_K) FETCH_SOURCE(part, round)
#define LOAD_OPERANDS(part, i) {                                                                             \
    UNROLL for (int m = 0; m < M_TILES; m++) { LOAD_FOR(m, i) }                                              \
    const uint stage = ((part) * PART_K + (i) / 6) % 2;                                                      \
    UNROLL for (int n = 0; n < WARP_N / 16; n++)                                                             \
        next_right[n] = load_matrices(own_weights + stage * STEP_BYTES + ((i) % 6 + n * 12) * 256);          \
}

AWAIT_INPUTS;
FETCH_WEIGHTS(0u)
UNROLL for (int share = 0; share < PART_K; share++) FETCH_SHARE(0u, share)
COMMIT_COPIES;
FETCH_WEIGHTS(1u)
FETCH_SHARE(1u, 0)
COMMIT_COPIES;
CLEAR_PADDING
const uint own_weights = pipeline + (thread / 32 / WARPS_M * WARP_N / 8 + lane / 16) * 6 * 256 + lane % 16 * 16;
float sums[M_TILES][2][WARP_N / 2];
UNROLL for (int m = 0; m < 2 * M_TILES; m++) UNROLL for (int i = 0; i < WARP_N / 2; i++) sums[m / 2][m % 2][i] = 0.0f;
AWAIT_COPIES(1);
barrier(CLK_LOCAL_MEM_FENCE);

UNROLL for (int pass = 0; pass < 2; pass++) {
    uint lines[M_TILES][3];
    uint4 one[M_TILES], other[M_TILES], next_right[WARP_N / 16];
    FIND_LINES(pass * PARTS)
    LOAD_OPERANDS(pass * PARTS, 0)
    ROLLED for (uint part = pass * PARTS; part < (pass + 1) * PARTS; part++) UNROLL for (int i = 0; i < PRODUCTS; i++) {
        uint4 left[M_TILES], right[WARP_N / 16];
        UNROLL for (int m = 0; m < M_TILES; m++) left[m] = FACTOR(m, i);
        UNROLL for (int n = 0; n < WARP_N / 16; n++) right[n] = next_right[n];
        if (i % 6 == 5) {
            AWAIT_COPIES(0);
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        if (i + 1 == PRODUCTS) FIND_LINES(part + 1)
        LOAD_OPERANDS(part + (i + 1) / PRODUCTS, (i + 1) % PRODUCTS)
        UNROLL for (int n = 0; n < WARP_N / 16; n++) UNROLL for (int m = 0; m < M_TILES; m++) {
            mma(sums[m][i % 2] + n * 8, left[m], right[n].lo);
            mma(sums[m][i % 2] + n * 8 + 4, left[m], right[n].hi);
        }
        if (i % 6 == 5) {
            const uint step = part * PART_K + i / 6;
            FETCH_WEIGHTS(step + 2)
            FETCH_SHARE(part + 1 + (i + 1) / PRODUCTS, (i + 1) % PRODUCTS / 6)
            COMMIT_COPIES;
        }
    }
    if (pass == 0) UNROLL for (int m = 0; m < M_TILES; m++) UNROLL for (int i = 0; i < WARP_N / 2; i++)
        BUTTERFLY(sums[m][0][i], sums[m][1][i]);
}
FINISH_PAIRS
