// Convolutions with wgmma. conv_layout.cl has the method and the buffers.
//
// BURST strips are multiplied while the next BURST are loaded.
// In a MULTILAYER kernel, a layer starts the copies for the NEXT one, which is then PREFETCHED. It does so at once if
// that one's header and pipeline, at NEXT_AT, lie apart from its own, and otherwise before its epilogue.
#define COPIES_BY_THREAD (!RESIDENT)
#define FETCH_WEIGHTS(step, stage) { REFILL_IN_BULK(step, pipeline + (stage) * WEIGHT_BYTES, stage) }
#define LOAD_BURST(first) \
    UNROLL for (int i = 0; i < BURST; i++) left[i] = LOAD_STRIP(((first) + i) / M_TILES, ((first) + i) % M_TILES);
#define START_NEXT {                                                                                         \
    const uint header = LOCAL_ADDRESS(scratch) + NEXT_AT, at = thread * NEXT_BYTES;                          \
    init_mbarriers(header + 128, NEXT_STAGES, 1, thread);                                                    \
    if (thread < NEXT_STEPS) {                                                                               \
        const uint mbarrier = header + 128 + thread * 8;                                                     \
        expect_bytes(mbarrier, NEXT_BYTES);                                                                  \
        copy_bulk(header + HEADER + at, (global const char *)NEXT + at, NEXT_BYTES, mbarrier);               \
    }                                                                                                        \
    if (NEXT_AT != HEADER_AT && thread < 8) ((local uint4 *)(scratch + NEXT_AT))[thread] = 0;                \
}
#include "nvidia/conv_layout.cl"

const uint full = zeros + 128;
#if !PREFETCHED
START_IN_BULK(STAGES <= STEPS ? STAGES - 1 : STEPS, pipeline, WEIGHT_BYTES)
WRITE_ZEROS
#endif
#if defined NEXT && NEXT_AT != HEADER_AT
if (thread < 32) START_NEXT
#endif
if (!COPIES_BY_THREAD) COMMIT_COPIES;
FIND_ROWS
START_SOURCE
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
    const uint weights = IN_SIXTEENS(pipeline + stage * WEIGHT_BYTES + side * WARP_N * RUN * 32);
    await_phase(full + stage * 8, phase);
    UNROLL for (int first = 0; first < SLICES * M_TILES; first += BURST) {
        WGMMA_FENCE;
        UNROLL for (int i = 0; i < BURST; i++)
            WGMMA_ADD(sums[(first + i) % M_TILES], left[i],
                      WEIGHTS_AT(weights + SLICE_AT((first + i) / M_TILES), RUN * 16));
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
#if defined NEXT && NEXT_AT == HEADER_AT
    START_NEXT
#endif
}
#endif

#if !EARLY
START_EPILOGUE
#endif
FINISH_EPILOGUE(sum)
#if PERSISTENT
INVALIDATE_MBARRIERS
#endif
