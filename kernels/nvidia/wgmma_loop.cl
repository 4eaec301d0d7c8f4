// The main loop of gemm.cl and conv_padded.cl, in which wgmma reads both operands from local memory.
//
// A stage holds SOURCE_BYTES of the source, which come by cp.async, and then the weights. The file that includes this
// one defines FIND_SOURCE, FETCH_SOURCE(step, to), STRIP_AT(strip) for each 64 rows, and LEFT_AT(start, slice).
// The warps meet once in a step, after its first LEADING slices, so the tensor cores have work meanwhile.
// Scratch is the pipeline, from the next multiple of 1,024 after a HEADER of mbarriers and small constants.
#define STAGE_BYTES (SOURCE_BYTES + WEIGHT_BYTES)
#define AT_FIRST (STEPS > STAGES ? STAGES - 1 : STAGES)  // steps of the source that are fetched before the loop
#define MULTIPLY(from, to)                                                                                   \
    WGMMA_FENCE;                                                                                             \
    UNROLL for (int slice = from; slice < to; slice++) UNROLL for (int m = 0; m < M_TILES; m++)              \
        WGMMA_ADD_LOCAL(sums[m], LEFT_AT(start + STRIP_AT(m * (WARPS_M / 4) + down), slice),                 \
                        WEIGHTS_AT(right + SLICE_AT(slice), RUN * 16));                                      \
    WGMMA_COMMIT;

const uint full = LOCAL_ADDRESS(scratch), pipeline = (full + HEADER + 1023) & ~1023u;
const uint down = any_warp % WARPS_M / 4;
START_IN_BULK(STAGES, pipeline + SOURCE_BYTES, STAGE_BYTES)
KEEP_CONSTANTS
FIND_SOURCE
AWAIT_INPUTS;
ROLLED for (int step = 0; step < AT_FIRST; step++) {
    FETCH_SOURCE(step, pipeline + step * STAGE_BYTES)
    COMMIT_COPIES;
}
#if EARLY
START_EPILOGUE
#endif
CLEAR_SUMS
uint stage = fresh(0), phase = 0;
AWAIT_COPIES(AT_FIRST - 1);
FENCE_ASYNC;
barrier(CLK_LOCAL_MEM_FENCE);
ROLLED for (uint step = 0; step < STEPS; step++) {
    const uint start = IN_SIXTEENS(pipeline) + stage * (STAGE_BYTES / 16);
    const uint right = start + SOURCE_BYTES / 16 + side * WARP_N * RUN * 2;
    await_phase(full + stage * 8, phase);
    MULTIPLY(0, LEADING)
#if STEPS > 1
    // After the barrier, everyone has left the last step's stage, and the next step's source has arrived.
    AWAIT_COPIES(AT_FIRST - 2);
    FENCE_ASYNC;
    WGMMA_AWAIT_PREVIOUS;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (STEPS > STAGES && step + AT_FIRST < STEPS) {
        const uint before = stage ? stage - 1 : STAGES - 1;
        FETCH_SOURCE(step + AT_FIRST, pipeline + before * STAGE_BYTES)
        if (step) REFILL_IN_BULK(step + AT_FIRST, pipeline + before * STAGE_BYTES + SOURCE_BYTES, before)
    }
    COMMIT_COPIES;
#endif
#if LEADING < SLICES
    MULTIPLY(LEADING, SLICES)
#endif
    if (++stage == STAGES) stage = 0, phase ^= 1;
}
UNROLL for (int m = 0; m < M_TILES; m++) WGMMA_AWAIT(sums[m]);
#if !EARLY
START_EPILOGUE
#endif
FINISH_EPILOGUE(sum)
#if PERSISTENT
INVALIDATE_MBARRIERS
#endif
