// A work-group's tile of a GEMM, whose rows are the results of all positions as one tall matrix.
//
// The tile is TILE_M x TILE_N: WARPS_M warps down, each with M_TILES strips of 16 rows by WARP_N columns.
// WEIGHTS: [slice / RUN][COLUMNS / 8][RUN][2][8 columns][8 channels] half. A slice is one tap of 16 channels, K_TILES
//          of them to a tap; RUN slices for any range of columns lie together, and come in one copy.
// They come through a pipeline of STAGES stages, in STEPS steps of SLICES slices. With GATED, those of a second layer
// lie beside them there, and the epilogue sees that layer's sums as `gate`.
#define TILE_M (WARPS_M * M_TILES * 16)
#define TILE_N (THREADS / 32 / WARPS_M * WARP_N)
#define N_TILES CEIL(COLUMNS, TILE_N)
#define STEPS CEIL(K_TILES * TAPS, SLICES)
#define RUN_PIECES (RUN * 2 * TILE_N * (1 + GATED))
#define OWN_PIECES (RUN * 2 * (COLUMNS % TILE_N ? min(COLUMNS - first_column, (uint)TILE_N) : TILE_N))
#define WEIGHT_BYTES (SLICES / RUN * RUN_PIECES * 16)
#define SLICE_AT(slice) ((slice) / RUN * RUN_PIECES + (slice) % RUN * 16)
#define RUN_OF(weights, step, run) \
    ((global const uint4 *)weights + (uint)(((step) * (SLICES / RUN) + (run)) * COLUMNS + first_column) * (RUN * 2))
// On Hopper, weights come by bulk copy, and the mbarriers at `full` say when each stage has them. A copy keeps its warp
// busy for over 100 cycles, so `count` warps take turns, among which this one is number `own`.
#define FETCH_IN_BULK(step, to, stage, own, count) {                                                         \
    const uint mbarrier = full + (stage) * 8, bytes = OWN_PIECES * 16;                                       \
    if ((own) == 0) expect_bytes(mbarrier, COPIES * bytes);                                                  \
    ROLLED for (uint copy = own; copy < COPIES; copy += count)                                               \
        copy_bulk((to) + copy * (RUN * 32 * TILE_N),                                                         \
                  RUN_OF((GATED && copy % 2 ? GATE : WEIGHTS), step, copy / (1 + GATED)), bytes, mbarrier);  \
}
#define COPIES (SLICES / RUN * (1 + GATED))
#define REFILL_IN_BULK(step, to, stage) \
    if (any_warp < COPIES && elected()) FETCH_IN_BULK(step, to, stage, any_warp, THREADS / 32)
// Sets up the mbarriers, and fetches so many steps. In a persistent kernel, the last warp is still reporting a task.
#define START_IN_BULK(steps, to, stage_bytes)                                                                \
    if (any_warp < THREADS / 32 - 1 && elected())                                                            \
        ROLLED for (uint step = any_warp; step < STAGES; step += THREADS / 32 - 1) {                         \
            init_mbarrier(full + step * 8, 1);                                                               \
            FENCE_ASYNC;                                                                                     \
            if (step < (steps)) FETCH_IN_BULK(step, (to) + step * (stage_bytes), step, 0, 1)                 \
        }
#define INVALIDATE_MBARRIERS                                                                                 \
    barrier(CLK_LOCAL_MEM_FENCE);                                                                            \
    if (thread < STAGES) invalidate_mbarrier(full + thread * 8);
#define CLEAR_SUMS                                                                                           \
    float sums[M_TILES][WARP_N / 2 * (1 + GATED)];                                                           \
    UNROLL for (int m = 0; m < M_TILES; m++) UNROLL for (int i = 0; i < WARP_N / 2 * (1 + GATED); i++)       \
        sums[m][i] = zero_now();
#define LANE_ROWS (2 * M_TILES)
#define TILE_ROW(r) (((r) / 2 * WARPS_M + warp) * 16 + (r) % 2 * 8 + lane / 4)
#define SUMS_AT(r) (sums[(r) / 2] + (r) % 2 * 2)
#define gate EIGHT_SUMS(s + WARP_N / 2)

const uint thread = fresh(THREAD), lane = thread % 32, warp = thread / 32 % WARPS_M;
const uint any_warp = from_first_lane(thread / 32), side = THREADS == WARPS_M * 32 ? 0 : any_warp / WARPS_M;
const uint first_row = (uint)group / N_TILES * TILE_M, first_column = (uint)group % N_TILES * TILE_N;
const uint first_chunk = (first_column + side * WARP_N) / 8 + lane % 4;
