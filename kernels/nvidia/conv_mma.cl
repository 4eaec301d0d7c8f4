// Convolutions and dense layers with mma.sync. conv_layout.cl has the method and the buffers.
//
// Every warp loads both operands into registers. With LOAD_EARLY, it does so one slice ahead.
#define COPIES_BY_THREAD true
#define FETCH_WEIGHTS(step, stage)                                                                           \
    UNROLL for (int run = 0; run < SLICES / RUN; run++) UNROLL for (int i = 0; i < RUN_PIECES; i += THREADS) \
        if ((COLUMNS % TILE_N == 0 && i + THREADS <= RUN_PIECES) || i + thread < OWN_PIECES)                 \
            copy_async(pipeline + (stage) * WEIGHT_BYTES + (run * RUN_PIECES + i + thread) * 16,             \
                       RUN_OF(WEIGHTS, step, run) + thread + i);
#define LOAD_OPERANDS(slice) {                                                                               \
    UNROLL for (int m = 0; m < M_TILES; m++) next_left[m] = LOAD_STRIP(slice, m);                            \
    UNROLL for (int n = 0; n < WARP_N / 16; n++)                                                             \
        next_right[n] = load_matrices(own_weights + stage * WEIGHT_BYTES + (SLICE_AT(slice) + n * RUN * 32) * 16); \
}
#include "nvidia/conv_layout.cl"

UNROLL for (uint step = 0; step < STAGES - 1; step++) {
    if (!PERSISTENT) FETCH(step, step, true)
    else if (step < STEPS) FETCH_WEIGHTS(step, step)
}
WRITE_ZEROS
FIND_ROWS
#if PERSISTENT
START_SOURCE
#endif
#if EARLY
START_EPILOGUE
#endif
CLEAR_SUMS
AWAIT_COPIES(STAGES - 2);
barrier(CLK_LOCAL_MEM_FENCE);

uint stage = 0, source, taps[M_TILES];
const uint own_weights = pipeline + side * WARP_N * RUN * 32 + (lane / 16 * RUN * 16 + lane % 16) * 16;
uint4 next_left[M_TILES], next_right[WARP_N / 16];
FIND_SOURCE(0u)
if (LOAD_EARLY) LOAD_OPERANDS(0)
ROLLED for (uint step = 0; step < STEPS; step++) {
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        uint4 left[M_TILES], right[WARP_N / 16];
        if (!LOAD_EARLY) LOAD_OPERANDS(slice)
        UNROLL for (int m = 0; m < M_TILES; m++) left[m] = next_left[m];
        UNROLL for (int n = 0; n < WARP_N / 16; n++) right[n] = next_right[n];
        if (slice == SLICES - 1) {
            MEET_AND_REFILL
            if (++stage == STAGES) stage = 0;
            FIND_SOURCE(min(step + 1, STEPS - 1u))
        }
        if (LOAD_EARLY && (slice + 1 < SLICES || step + 1 < STEPS)) LOAD_OPERANDS((slice + 1) % SLICES)
        UNROLL for (int n = 0; n < WARP_N / 16; n++) UNROLL for (int m = 0; m < M_TILES; m++) {
            mma(sums[m] + n * 8, left[m], right[n].lo);
            mma(sums[m] + n * 8 + 4, left[m], right[n].hi);
        }
    }
}
#if MULTILAYER
AWAIT_COPIES(0);
barrier(CLK_LOCAL_MEM_FENCE);  // the results may overwrite the source
#endif

#if !EARLY
START_EPILOGUE
#endif
FINISH_EPILOGUE(sum)
