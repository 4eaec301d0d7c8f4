// 3x3 convolutions with wgmma, by Winograd's F(2, 3). winograd_layout.cl has the method and the buffers.
//
// M_TILES and WARPS_N are 1. A sweep is one pass over one part of the source. Each part is fetched once, for both of its
// sweeps: the butterfly between the passes can be undone, so their order is free. It alternates from part to part, as in
// 01 10 01, which needs one butterfly a part, and it ends with the second pass.
// Weights come by bulk copy, a step at a time, and each stage has an mbarrier for "full" and one for "free".
#include "nvidia/winograd_layout.cl"
#define PASS_OF(turn) (((turn) + PARTS + 1) % 2)
#define PACKED_STEP(step) (PASS_OF(((step) / PART_K + 1) / 2) * K_TILES + (step) / (2 * PART_K) * PART_K + (step) % PART_K)
#define FETCH_WEIGHTS(step, stage) {                                                                                 \
    const uint at = fresh((PACKED_STEP(step) * N_TILES + tile) * (STEP_BYTES / 2));                                  \
    expect_bytes(full + (stage) * 8, STEP_BYTES);                                                                    \
    copy_bulk(pipeline + (stage) * STEP_BYTES, WEIGHTS + at, STEP_BYTES, full + (stage) * 8);                        \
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
uint sweep = fresh(0), lines[1][3];
FIND_LINES(0)
ROLLED do {
    {
        const int pass = PASS_OF(0);
#include "nvidia/winograd_pass.cl"
    }
    if (PARTS % 2 == 0 && sweep == 2 * PARTS) break;
    const int pass = PASS_OF(1);
#include "nvidia/winograd_pass.cl"
} while (PARTS % 2 == 0 || sweep < 2 * PARTS);

FINISH_PAIRS
#if PERSISTENT
barrier(CLK_LOCAL_MEM_FENCE);
if (last_thread < 2 * STAGES) invalidate_mbarrier((last_thread % 2 ? free : full) + last_thread / 2 * 8);
#endif
