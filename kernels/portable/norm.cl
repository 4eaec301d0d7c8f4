// Layer norm, or RMS norm without CENTER, of rows of CHUNKS x 8 VALUEs. Each row is read once, and kept in registers.
// PARTS work-items share a row, and their sums meet in scratch.
#define SLOTS (THREADS / PARTS)
#define OWN CEIL(CHUNKS, PARTS)
#define IS_CHUNK(i) (CHUNKS % PARTS == 0 || (i) * PARTS + part < CHUNKS)
#define AVERAGE(mean, TERM) {                                                                \
    float8 sums = 0.0f;                                                                      \
    UNROLL for (int i = 0; i < OWN; i++) if (IS_CHUNK(i)) sums += TERM;                      \
    const float4 sums4 = sums.lo + sums.hi;                                                  \
    partial[THREAD] = (sums4.x + sums4.y) + (sums4.z + sums4.w);                             \
    barrier(CLK_LOCAL_MEM_FENCE);                                                            \
    _Pragma("unroll 8") for (int i = 0; i < PARTS; i++) mean += partial[slot * PARTS + i];   \
    mean *= 1.0f / (CHUNKS * 8);                                                             \
    barrier(CLK_LOCAL_MEM_FENCE);                                                            \
}

local float *const partial = (local float *)scratch;
const uint part = (uint)THREAD % PARTS, slot = (uint)THREAD / PARTS, count = rows * ROWS;
ROLLED for (uint first = group * SLOTS; first < count; first += groups * SLOTS) {
    const uint row = min(first + slot, count - 1);
    float8 x[OWN];
    float mean = 0.0f, variance = 0.0f;
    UNROLL for (int i = 0; i < OWN; i++) VALUE(x[i], row / ROWS, row % ROWS, IS_CHUNK(i) ? i * PARTS + part : 0);
#if CENTER
    AVERAGE(mean, x[i])
    UNROLL for (int i = 0; i < OWN; i++) x[i] -= mean;
#endif
    AVERAGE(variance, x[i] * x[i])
    const float scale = rsqrt(variance + EPSILON);
    if (first + slot < count) UNROLL for (int i = 0; i < OWN; i++)
        if (IS_CHUNK(i)) EPILOGUE(x[i] * scale, row / ROWS, 0, row % ROWS, i * PARTS + part);
}
