// One or two sweeps of winograd.cl that have the same `pass`, after the butterfly that the pass needs.
// This is a file of its own, since the compiler will not unroll a loop so long.
if (WIDTH % 2 && !pass) {
    // The result beyond the end of an odd line has read another line or unwritten memory. It must not reach its neighbour.
    const uint lane_now = fresh(thread), pair = (first_pair + lane_now / 32 * 16 + lane_now % 32 / 4) % PAIRS;
    UNROLL for (int i = 0; i < TILE_N / 2; i++) CLEAR_IF(sums[0][1][i], pair == PAIRS - 1 - i % 4 / 2 * 8 % PAIRS);
}
uint4 one[1], other[1];
LOAD_FOR(0, 0)
if (sweep) UNROLL for (int i = 0; i < TILE_N / 2; i++) {
    if (pass) BUTTERFLY(sums[0][0][i], sums[0][1][i]);
    else INVERSE_BUTTERFLY(sums[0][0][i], sums[0][1][i]);
}
ROLLED do {
    const uint part = sweep / 2;
    const bool fetches = sweep % 2 == 0 && part + 1 < PARTS;
    UNROLL for (int i = 0; i < PRODUCTS; i++) {
        const uint step = sweep * PART_K + i / 6, before = stage ? stage - 1 : STAGES - 1;
        const uint4 left = FACTOR(0, i);
        if (i % 6 == 0) await_phase(full + stage * 8, phase);
        WGMMA_FENCE;
        WGMMA_ADD(sums[0][i % 2], left, WEIGHTS_AT(IN_SIXTEENS(pipeline) + stage * (STEP_BYTES / 16) + i % 6 * 16, 6 * 16));
        WGMMA_COMMIT;
        if (i + 1 < PRODUCTS) { LOAD_FOR(0, i + 1) }

        if (fetches) UNROLL for (int round = i; i < PRODUCTS / 2 && round < ROUNDS; round += PRODUCTS / 2)
            FETCH_SOURCE(part + 1, round)
        if (i % 6 == 4 && thread == 0 && step && step - 1 + STAGES < STEPS) {
            await_phase(free + before * 8, phase ^ !stage);
            FETCH_WEIGHTS(step - 1 + STAGES, before)
        }
        if (i + 1 < PRODUCTS) WGMMA_AWAIT_PREVIOUS;
        if (i && i % 6 == 0 && lane == 0) arrive(free + before * 8);
        if (i % 6 == 5 && ++stage == STAGES) stage = 0, phase ^= 1;
    }
    if (++sweep % 2 == 0 && sweep < 2 * PARTS) {
        COMMIT_COPIES;
        AWAIT_COPIES(0);
        barrier(CLK_LOCAL_MEM_FENCE);
        FIND_LINES(part + 1)
    }
    LOAD_FOR(0, 0)
    UNROLL for (int m = 0; m < 2; m++) WGMMA_AWAIT(sums[0][m]);
    if (lane == 0) arrive(free + (stage ? stage - 1 : STAGES - 1) * 8);
} while (sweep % 2 == 0 && sweep < 2 * PARTS);
