// Measures what a device can do at best. `run` either copies memory (COPY), or does ROUNDS rounds of products on
// operands that are already in registers or local memory: with wgmma, with mma.sync, on the matrix target's
// fragments, or on `vector`s of floats.
kernel __attribute__((reqd_work_group_size(THREADS, 1, 1))) KERNEL_ATTRIBUTES
void run(global const uint4 *restrict noise, global uint4 *restrict results) {
    const size_t item = get_global_id(0);
#if COPY
    for (int i = 0; i < ROUNDS; i++) results[item * ROUNDS + i] = noise[item * ROUNDS + i];
#elif TENSOR_CORES
    // Halves between -2 and 2 with random bits: constant operands draw less power, and flatter the device.
    local uint4 right[256] __attribute__((aligned(128)));
    const uint4 left = noise[THREAD] & 0xBFFFBFFFu;
    right[THREAD] = noise[THREADS + THREAD] & 0xBFFFBFFFu;
    float sums[64], total = 0.0f;
    UNROLL for (int i = 0; i < 64; i++) sums[i] = 0.0f;
#ifdef SHAPE
    FENCE_ASYNC;
    barrier(CLK_LOCAL_MEM_FENCE);
    ROLLED for (int round = 0; round < ROUNDS; round += 16) {
        WGMMA_FENCE;
        UNROLL for (int i = 0; i < 16; i++) WGMMA_ADD(sums, left, WEIGHTS_AT(IN_SIXTEENS(LOCAL_ADDRESS(right)), 16));
        WGMMA_COMMIT;
        WGMMA_AWAIT(sums);
    }
#else
    const uint4 pair = right[THREAD];
    UNROLL for (int i = 0; i < 64; i++) sums[i] = i;
    ROLLED for (int round = 0; round < ROUNDS; round++)
        UNROLL for (int i = 0; i < 16; i++) mma(sums + 4 * i, left, i % 2 ? pair.lo : pair.hi);
#endif
    UNROLL for (int i = 0; i < 64; i++) total += sums[i];
    results[item].x = as_uint(total);
#elif FRAGMENT_M
    const uint4 pieces[2] = {noise[THREAD] & 0xBFFFBFFFu, noise[THREADS + THREAD] & 0xBFFFBFFFu};
    local uint4 operand[THREADS] __attribute__((aligned(128)));
    operand[THREAD] = pieces[1];
    barrier(CLK_LOCAL_MEM_FENCE);
    const left_fragment left = as_left(pieces, LANE);
    const right_fragment right = load_right(operand, LANE);
    float8 sums[4 * LANE_ROWS], total = 0.0f;
    UNROLL for (int i = 0; i < 4 * LANE_ROWS; i++) sums[i] = i;
    ROLLED for (int round = 0; round < ROUNDS; round++)
        UNROLL for (int i = 0; i < 4; i++) multiply(sums + i * LANE_ROWS, left, right);
    UNROLL for (int i = 0; i < 4 * LANE_ROWS; i++) total += sums[i];
    results[item] = as_uint4(total.lo + total.hi);
#else
    const vector factor = *(global const vector *)noise;
    vector sums[12], total = 0.0f;
    UNROLL for (int i = 0; i < 12; i++) sums[i] = (vector)(item + i);
    _Pragma("unroll 8") for (int round = 0; round < ROUNDS; round++)
        UNROLL for (int i = 0; i < 12; i++) sums[i] = sums[i] * factor + factor;
    UNROLL for (int i = 0; i < 12; i++) total += sums[i];
    ((global vector *)results)[item] = total;
#endif
}
