// Convolutions with wgmma. conv_layout.cl has the method and the buffers.
//
// BURST strips are multiplied while the next BURST are loaded. Weights come by bulk copy, with an mbarrier for each stage.
// In a MULTILAYER kernel, a layer starts the copies for the NEXT one, which is then PREFETCHED, before its epilogue.
#define COPIES_BY_THREAD (!RESIDENT)
#define COPY_WEIGHTS(from, to, stage)                                                                        \
    if (thread == 0) {                                                                                       \
        const uint mbarrier = full + (stage) * 8;                                                            \
        expect_bytes(mbarrier, SLICES / RUN * OWN_PIECES * 16);                                              \
        UNROLL for (int run = 0; run < SLICES / RUN; run++)                                                  \
            copy_bulk(to + run * RUN_PIECES * 16, from + run * RUN * 2 * COLUMNS, OWN_PIECES * 16, mbarrier); \
    }
#define LOAD_BURST(first) \
    UNROLL for (int i = 0; i < BURST; i++) left[i] = LOAD_STRIP(((first) + i) / M_TILES, ((first) + i) % M_TILES);
#include "nvidia/conv_layout.cl"

const uint full = zeros + 128;
if (!COPIES_BY_THREAD) COMMIT_COPIES;
#if !PREFETCHED
if (thread < 32) init_mbarriers(full, STAGES, 1, thread);
START_PIPELINE
#endif
FIND_ROWS
AWAIT_SOURCE
#if EARLY
START_EPILOGUE
#endif
CLEAR_SUMS
#if !PREFETCHED
if (COPIES_BY_THREAD) AWAIT_COPIES(STAGES - 2);
barrier(CLK_LOCAL_MEM_FENCE);
#endif

uint stage = 0, phase = 0, source, taps[M_TILES];
uint4 left[BURST];
FIND_SOURCE(0u)
LOAD_BURST(0)
ROLLED for (uint step = 0; step < STEPS; step++) {
    const uint weights = IN_SIXTEENS(pipeline + stage * STAGE_BYTES + side * WARP_N * RUN * 32);
    await_phase(full + stage * 8, phase);
    UNROLL for (int first = 0; first < SLICES * M_TILES; first += BURST) {
        WGMMA_FENCE;
        UNROLL for (int i = 0; i < BURST; i++)
            WGMMA_ADD(sums[(first + i) % M_TILES], left[i], WEIGHTS_AT(weights + SLICE_AT((first + i) / M_TILES), RUN * 16));
        WGMMA_COMMIT;
        if (first == 0) MEET_AND_REFILL
        if (first + BURST < SLICES * M_TILES) {
            WGMMA_AWAIT_PREVIOUS;
            LOAD_BURST(first + BURST)
        }
    }
    // With a product still reading registers at the loop's end, ptxas would make every one of them wait.
    FIND_SOURCE(min(step + 1, STEPS - 1u))
    if (STEPS > 1) {
        WGMMA_AWAIT_PREVIOUS;
        LOAD_BURST(0)
    }
    UNROLL for (int m = 0; m < M_TILES; m++) WGMMA_AWAIT(sums[m]);
    if (++stage == STAGES) stage = 0, phase ^= 1;
}
#if MULTILAYER
AWAIT_COPIES(0);
barrier(CLK_LOCAL_MEM_FENCE);  // the results may overwrite the source, and the next layer's weights the pipeline
if (thread < 32) {
    if (thread < STAGES) invalidate_mbarrier(full + thread * 8);
#ifdef NEXT
    init_mbarriers(full, NEXT_STAGES, 1, thread);
    if (thread < NEXT_STEPS) {
        const uint at = thread * NEXT_BYTES;
        expect_bytes(full + thread * 8, NEXT_BYTES);
        copy_bulk(pipeline + at, (global const char *)NEXT + at, NEXT_BYTES, full + thread * 8);
    }
#endif
}
#endif

#if !EARLY
START_EPILOGUE
#endif
FINISH_EPILOGUE(sum)
#if PERSISTENT
barrier(CLK_LOCAL_MEM_FENCE);
if (thread < STAGES) invalidate_mbarrier(full + thread * 8);
#endif
