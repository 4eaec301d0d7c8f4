// A norm of b2b_gemm.cl: layer norm of the held rows, or RMS norm without CENTER. Four lanes share a row.
#define HELD_VALUE(block, r) (widen8(OWN_PIECE(block, r)) * SCALE - mean[r])
#define AVERAGE(means, TERM) {                                                                       \
    float4 sums[2] = {0.0f, 0.0f};                                                                   \
    _Pragma("unroll 3") for (uint b = 0; b < CHUNKS / 4; b++) UNROLL for (int r = 0; r < 2; r++) {   \
        const float8 x = HELD_VALUE(b, r);                                                           \
        sums[r] += TERM(x.lo);                                                                       \
        sums[r] += TERM(x.hi);                                                                       \
    }                                                                                                \
    UNROLL for (int r = 0; r < 2; r++) {                                                             \
        float sum = (sums[r].x + sums[r].y) + (sums[r].z + sums[r].w);                               \
        sum += exchange(sum, 1);                                                                     \
        means[r] = (sum + exchange(sum, 2)) * (1.0f / (CHUNKS * 8));                                 \
    }                                                                                                \
}
#define SQUARE(x) x * x

float mean[2] = {0.0f, 0.0f}, scale[2];
if (CENTER) AVERAGE(mean, )
AVERAGE(scale, SQUARE)
UNROLL for (int r = 0; r < 2; r++) scale[r] = rsqrt(scale[r] + EPSILON);
ROLLED for (uint first_block = 0; first_block < CHUNKS / 4; first_block += BLOCKS) {
    float8 values[BLOCKS][2];
    UNROLL for (int b = 0; b < BLOCKS; b++) UNROLL for (int r = 0; r < 2; r++) values[b][r] = HELD_VALUE(first_block + b, r);
    START_BLOCKS
    FINISH_BLOCKS(values[b][r] * scale[r], 0.0f, first_block)
}
