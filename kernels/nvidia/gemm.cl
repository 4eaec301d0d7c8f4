// 1x1 convolutions and dense layers with wgmma, which reads both operands from local memory.
//
// SOURCE:  [row][PITCH] half, where the rows of all positions form one tall matrix, K_TILES x 16 channels wide.
// WEIGHTS: [block of 64 channels][COLUMNS / 8][4][2][8 columns][8 channels] half, with zeros up to a whole step.
//
// A work-group computes TILE_M x TILE_N results: WARPS_M warps down, each with M_TILES strips of 16 rows by WARP_N.
// Operands come through a pipeline of STAGES stages, a step of BLOCKS blocks in each: weights by bulk copy, and the
// source by cp.async, swizzled. One step's products are still running when the next step's are issued.
// Scratch is the pipeline, from the next multiple of 1,024 after a HEADER of mbarriers and small constants.
#define TILE_M (WARPS_M * M_TILES * 16)
#define TILE_N (THREADS / 32 / WARPS_M * WARP_N)
#define N_TILES CEIL(COLUMNS, TILE_N)
#define STEPS CEIL(K_TILES, 4 * BLOCKS)
#define SOURCE_BYTES (BLOCKS * TILE_M * 128)
#define STAGE_BYTES (SOURCE_BYTES + BLOCKS * TILE_N * 128)
#define OWN_BYTES (128 * (COLUMNS % TILE_N ? min(COLUMNS - first_column, (uint)TILE_N) : TILE_N))
#define FETCH_WEIGHTS(step, stage)                                                                            \
    if (thread == 0) {                                                                                        \
        expect_bytes(full + (stage) * 8, BLOCKS * OWN_BYTES);                                                 \
        UNROLL for (int b = 0; b < BLOCKS; b++)                                                               \
            copy_bulk(pipeline + (stage) * STAGE_BYTES + SOURCE_BYTES + b * TILE_N * 128,                     \
                      WEIGHTS + (uint)((((step) * BLOCKS + b) * COLUMNS + first_column) * 64), OWN_BYTES, full + (stage) * 8); \
    }
// Eight threads copy one row of a block. Rows past the batch are left as they are, and their results dropped.
#define FETCH_SOURCE(step, stage)                                                                             \
    UNROLL for (int r = 0; r < TILE_M; r += THREADS / 8) if (r < rows_left) UNROLL for (int b = 0; b < BLOCKS; b++) { \
        const uint to = own_piece + (stage) * STAGE_BYTES + (b * TILE_M + r) * 128, k = ((step) * BLOCKS + b) * 64; \
        const bool inside = k + thread % 8 * 8 < K_TILES * 16;                                                \
        if (K_TILES % (4 * BLOCKS)) copy_async_or_zeros(to, inside ? own_source + k + r * PITCH : SOURCE, inside); \
        else copy_async(to, own_source + k + r * PITCH);                                                      \
    }
#define LANE_ROWS (2 * M_TILES)
#define ROW_AT(r) (first_row + ((r) / 2 * WARPS_M + warp) * 16 + (r) % 2 * 8 + lane / 4)
#define IS_ROW(r) true
#define SUMS_AT(r) (sums[(r) / 2] + (r) % 2 * 2)

const uint thread = THREAD, lane = thread % 32, warp = thread / 32 % WARPS_M;
const uint warpgroup = THREADS == 128 ? 0 : from_first_lane(thread / 128);
const uint down = warpgroup % (WARPS_M / 4), side = warpgroup / (WARPS_M / 4);
const uint full = LOCAL_ADDRESS(scratch), pipeline = (full + HEADER + 1023) & ~1023u;
const uint first_row = (uint)group / N_TILES * TILE_M, first_column = (uint)group % N_TILES * TILE_N;
const uint first_chunk = (first_column + side * WARP_N) / 8 + lane % 4;
if (thread < 32) init_mbarriers(full, STAGES, 1, thread);
ROLLED for (int step = 0; step < STAGES; step++) FETCH_WEIGHTS(step, step)
KEEP_CONSTANTS
const int rows_left = rows * ROWS - (int)(first_row + thread / 8);
const uint own_piece = pipeline + thread / 8 * 128 + (thread % 8 ^ thread / 8 % 8) * 16;
global const half *const own_source = SOURCE + (uint)((first_row + thread / 8) * PITCH + thread % 8 * 8);
AWAIT_INPUTS;
ROLLED for (int step = 0; step < STAGES; step++) {
    FETCH_SOURCE(step, step)
    COMMIT_COPIES;
}
#if EARLY
START_EPILOGUE
#endif

float sums[M_TILES][WARP_N / 2];
UNROLL for (int m = 0; m < M_TILES; m++) UNROLL for (int i = 0; i < WARP_N / 2; i++) sums[m][i] = zero_now();
uint stage = fresh(0), phase = 0;
AWAIT_COPIES(STAGES - 1);
ROLLED for (uint step = 0; step < STEPS; step++) {
    FENCE_ASYNC;
    barrier(CLK_LOCAL_MEM_FENCE);
    await_phase(full + stage * 8, phase);
    const uint start = IN_SIXTEENS(pipeline) + stage * (STAGE_BYTES / 16);
    const uint left = start + down * 64 * 8, right = start + SOURCE_BYTES / 16 + side * WARP_N * 8;
    WGMMA_FENCE;
    UNROLL for (int k = 0; k < 4 * BLOCKS; k++) UNROLL for (int m = 0; m < M_TILES; m++)
        WGMMA_ADD_LOCAL(sums[m], SWIZZLED_AT(left + (k / 4 * TILE_M + m * WARPS_M * 16) * 8 + k % 4 * 2),
                        WEIGHTS_AT(right + k / 4 * TILE_N * 8 + k % 4 * 16, 64));
    WGMMA_COMMIT;
    WGMMA_AWAIT_PREVIOUS;
    if (step) {
        if (STEPS > STAGES && step - 1 + STAGES < STEPS) {
            const uint before = stage ? stage - 1 : STAGES - 1;
            barrier(CLK_LOCAL_MEM_FENCE);
            FETCH_WEIGHTS(step - 1 + STAGES, before)
            FETCH_SOURCE(step - 1 + STAGES, before)
        }
        COMMIT_COPIES;
    }
    AWAIT_COPIES(STAGES > 1 ? STAGES - 2 : 0);
    if (++stage == STAGES) stage = 0, phase ^= 1;
}
UNROLL for (int m = 0; m < M_TILES; m++) WGMMA_AWAIT(sums[m]);
#if !EARLY
START_EPILOGUE
#endif
FINISH_EPILOGUE(sum)
#if PERSISTENT
barrier(CLK_LOCAL_MEM_FENCE);
if (thread < STAGES) invalidate_mbarrier(full + thread * 8);
#endif
