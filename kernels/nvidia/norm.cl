// Layer norm, or RMS norm without CENTER, of rows of CHUNKS x 8 VALUEs. Each row is read once, and kept in registers.
//
// PARTS work-items share a row, and take PASSES rows at a time, so that many loads are under way. Their sums meet
// through shuffles and, where a row has several warps, in scratch. A task fetches its constants before it waits.
#define SLOTS (THREADS / PARTS)
#define OWN CEIL(CHUNKS, PARTS)
#define ROW_AT(pass) (first + (pass) * SLOTS + slot)
#define IS_CHUNK(i) (CHUNKS % PARTS == 0 || (i) * PARTS + part < CHUNKS)
#define AVERAGE(means, TERM, round) {                                                            \
    local float *const partial = (local float *)scratch + (round) * PASSES * (THREADS / 32);     \
    UNROLL for (int pass = 0; pass < PASSES; pass++) {                                           \
        float8 sums = 0.0f;                                                                      \
        UNROLL for (int i = 0; i < OWN; i++) if (IS_CHUNK(i)) sums += TERM;                      \
        const float4 sums4 = sums.lo + sums.hi;                                                  \
        means[pass] = ((sums4.x + sums4.y) + (sums4.z + sums4.w)) * (1.0f / (CHUNKS * 8));       \
        UNROLL for (int mask = 1; mask < PARTS && mask < 32; mask *= 2) means[pass] += exchange(means[pass], mask); \
        if (PARTS > 32 && thread % 32 == 0) partial[pass * (THREADS / 32) + thread / 32] = means[pass]; \
    }                                                                                            \
    if (PARTS > 32) {                                                                            \
        barrier(CLK_LOCAL_MEM_FENCE);                                                            \
        UNROLL for (int pass = 0; pass < PASSES; pass++) {                                       \
            means[pass] = 0.0f;                                                                  \
            UNROLL for (int i = 0; i < PARTS / 32; i++)                                          \
                means[pass] += partial[pass * (THREADS / 32) + slot * (PARTS / 32) + i];         \
        }                                                                                        \
    }                                                                                            \
}

const uint thread = THREAD, part = thread % PARTS, slot = thread / PARTS, count = rows * ROWS;
#if PERSISTENT
KEEP_CONSTANTS
COMMIT_COPIES;
AWAIT_INPUTS;
DRAW_NEXT_TASK;
AWAIT_COPIES(0);
barrier(CLK_LOCAL_MEM_FENCE);
#endif
ROLLED for (uint first = group * PASSES * SLOTS; first < count; first += groups * PASSES * SLOTS) {
    float8 x[PASSES][OWN];
    float mean[PASSES], variance[PASSES];
    UNROLL for (int pass = 0; pass < PASSES; pass++) UNROLL for (int i = 0; i < OWN; i++) {
        const uint row = min(ROW_AT(pass), count - 1);
        VALUE(x[pass][i], row / ROWS, row % ROWS, IS_CHUNK(i) ? i * PARTS + part : 0);
    }
#if CENTER
    AVERAGE(mean, x[pass][i], 0)
    UNROLL for (int pass = 0; pass < PASSES; pass++) UNROLL for (int i = 0; i < OWN; i++) x[pass][i] -= mean[pass];
#endif
    AVERAGE(variance, x[pass][i] * x[pass][i], 1)
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        const uint row = ROW_AT(pass);
        const float scale = rsqrt(variance[pass] + EPSILON);
        if (row < count) UNROLL for (int i = 0; i < OWN; i++)
            if (IS_CHUNK(i)) EPILOGUE(x[pass][i] * scale, row / ROWS, 0, row % ROWS, i * PARTS + part);
    }
    if (PARTS <= 32 && !MULTILAYER) break;
    barrier(CLK_LOCAL_MEM_FENCE);
}
