// 3x3 convolutions with wgmma, by Winograd's F(2, 3). winograd_layout.cl has the method and the buffers.
//
// M_TILES and WARPS_N are 1.
// Weights come by bulk copy, a step at a time, and each stage has an mbarrier for "full" and one for "free".
#include "nvidia/winograd_layout.cl"
#define FETCH_WEIGHTS(step, stage) {                                                                                 \
    expect_bytes(full + (stage) * 8, STEP_BYTES);                                                                    \
    copy_bulk(pipeline + (stage) * STEP_BYTES, WEIGHTS + fresh((tile * 2 * K_TILES + (step)) * (STEP_BYTES / 2)),    \
              STEP_BYTES, full + (stage) * 8);                                                                       \
}

const uint full = zeros + ZEROS, free = full + 64;
if (thread < 32) {
    init_mbarriers(free, STAGES, THREADS / 32, thread);
    init_mbarriers(full, STAGES, 1, thread);
    if (thread < STAGES) FETCH_WEIGHTS(thread, thread)
}
AWAIT_INPUTS;
UNROLL for (int round = 0; round < ROUNDS; round++) FETCH_SOURCE(0, round)
COMMIT_COPIES;
CLEAR_PADDING
AWAIT_COPIES(0);
barrier(CLK_LOCAL_MEM_FENCE);

// Unknown to the compiler, or it would work out every product's descriptor ahead and spill them.
uint stage = fresh(0), phase = 0;
float sums[1][2][TILE_N / 2];
UNROLL for (int m = 0; m < 2; m++) UNROLL for (int i = 0; i < TILE_N / 2; i++) sums[0][m][i] = 0.0f;
UNROLL for (int pass = 0; pass < 2; pass++) {
    const uint first_part = pass * PARTS;
    uint lines[1][3];
    uint4 one[1], other[1];
    FIND_LINES(first_part)
    LOAD_FOR(0, 0)
    ROLLED for (uint part = first_part; part < first_part + PARTS; part++) {
        if (part + 1 == STEPS / PART_K) rounds = 0;
        UNROLL for (int i = 0; i < PRODUCTS; i++) {
            const uint step = part * PART_K + i / 6, before = stage ? stage - 1 : STAGES - 1;
            const uint4 left = FACTOR(0, i);
            if (i % 6 == 0) await_phase(full + stage * 8, phase);
            WGMMA_FENCE;
            WGMMA_ADD(sums[0][i % 2], left, WEIGHTS_AT(IN_SIXTEENS(pipeline) + stage * (STEP_BYTES / 16) + i % 6 * 16, 6 * 16));
            WGMMA_COMMIT;
            if (i + 1 < PRODUCTS) { LOAD_FOR(0, i + 1) }

            UNROLL for (int round = i; i < PRODUCTS / 2 && round < ROUNDS; round += PRODUCTS / 2)
                FETCH_SOURCE(part + 1, round)
            if (i % 6 == 4 && thread == 0 && step && step - 1 + STAGES < STEPS) {
                await_phase(free + before * 8, phase ^ !stage);
                FETCH_WEIGHTS(step - 1 + STAGES, before)
            }
            if (i + 1 < PRODUCTS) WGMMA_AWAIT_PREVIOUS;
            if (i && i % 6 == 0 && lane == 0) arrive(free + before * 8);
            if (i % 6 == 5 && ++stage == STAGES) stage = 0, phase ^= 1;
        }
        COMMIT_COPIES;
        AWAIT_COPIES(0);
        barrier(CLK_LOCAL_MEM_FENCE);
        FIND_LINES(part + 1)
        LOAD_FOR(0, 0)
        UNROLL for (int m = 0; m < 2; m++) WGMMA_AWAIT(sums[0][m]);
        if (lane == 0) arrive(free + (stage ? stage - 1 : STAGES - 1) * 8);
    }
    if (pass == 0) UNROLL for (int i = 0; i < TILE_N / 2; i++) BUTTERFLY(sums[0][0][i], sums[0][1][i]);
}

FINISH_PAIRS
#if PERSISTENT
barrier(CLK_LOCAL_MEM_FENCE);
if (last_thread < 2 * STAGES) invalidate_mbarrier((last_thread % 2 ? free : full) + last_thread / 2 * 8);
#endif
