// What conv_wgmma.cl and conv_mma.cl share: convolutions as implicit GEMMs on tensor cores.
//
// SOURCE: [position][HEIGHT][WIDTH][PITCH] half. RESIDENT: it is in local memory already.
//
// tile.cl has the tile and the weights. The SPAN source rows that a tile needs are fetched once for all taps:
// ldmatrix takes an address for each row, so a tap is an offset, and padding is the address of some zeros. No tensor
// core works on padding, whatever the board's shape.
//
// Weights come through a pipeline of STAGES stages, a step of STEP_K x STEP_TAPS slices in each. The source has
// SOURCE_STAGES of its own, each of which serves the TAP_PARTS steps that cover all taps.
// The one barrier of a step comes while products are under way, so the tensor cores have work while the warps meet.
// Before the pipeline, at HEADER_AT, is a HEADER: the zeros, any mbarriers, and the epilogue's small constants.
//
// The including file defines FETCH_WEIGHTS(step, stage), and COPIES_BY_THREAD: whether any copy is a cp.async.
#include "nvidia/window.cl"
#include "nvidia/tile.cl"
#define STEP_K (SLICES / STEP_TAPS)
#define TAP_PARTS (TAPS / STEP_TAPS)
#define ROW_BYTES (RESIDENT ? PITCH * 2 : STEP_K * 32 + 16)
#define SOURCE_PIECES (SPAN * STEP_K * 2)
#define SOURCE_AT(step) \
    (pipeline + (STAGES < STEPS ? STAGES : STEPS) * WEIGHT_BYTES + (step) / TAP_PARTS % SOURCE_STAGES * SOURCE_BYTES)

#if RESIDENT
#define FETCH_SOURCE(step) {}
#else
#define FETCH_SOURCE(step)                                                                                   \
    if ((step) % TAP_PARTS == 0) UNROLL for (int u = 0; u < CEIL(SOURCE_PIECES, THREADS); u++) {             \
        const uint i = u * THREADS + thread, piece = i % (STEP_K * 2);                                       \
        const uint row = origin + i / (STEP_K * 2);                                                          \
        const uint k = (step) / TAP_PARTS * STEP_K * 16 + piece * 8;  /* past K_TILES, the weights are 0 */  \
        if (((u + 1) * THREADS <= SOURCE_PIECES || i < SOURCE_PIECES) && row < rows * HEIGHT * WIDTH)        \
            copy_async(SOURCE_AT(step) + i / (STEP_K * 2) * ROW_BYTES + piece * 16,                          \
                       SOURCE + (uint)(row * PITCH + (K_TILES % STEP_K && k >= K_TILES * 16 ? 0 : k)));      \
    }
#endif
#define FETCH(step, stage, with_weights) {                                                                   \
    if ((step) < STEPS) {                                                                                    \
        if (with_weights) FETCH_WEIGHTS(step, stage)                                                         \
        FETCH_SOURCE(step)                                                                                   \
    }                                                                                                        \
    if (COPIES_BY_THREAD) COMMIT_COPIES;                                                                     \
}
// After the barrier, everyone has left the last step's stage, and what threads copied for the next step has arrived.
#define MEET_AND_REFILL                                                                                      \
    if (COPIES_BY_THREAD ? STEPS > 1 : step + STAGES - 1 < STEPS) {                                          \
        if (COPIES_BY_THREAD) AWAIT_COPIES(STAGES > 3 ? STAGES - 3 : 0);                                     \
        barrier(CLK_LOCAL_MEM_FENCE);                                                                        \
        FETCH(step + STAGES - 1, stage ? stage - 1 : STAGES - 1, true)                                       \
    }
#define FIND_SOURCE(step)                                                                                    \
    source = TAP_ROWS((step) % TAP_PARTS * STEP_TAPS) * ROW_BYTES                                            \
        + (RESIDENT ? LOCAL_ADDRESS(SOURCE) + (step) / TAP_PARTS * STEP_K * 32 : SOURCE_AT(step));           \
    UNROLL for (int m = 0; m < M_TILES; m++) taps[m] = fresh(on_map[m]) >> (step) % TAP_PARTS * STEP_TAPS;
// Padding is read from the same banks as the row that it stands for, so that the load has no conflict.
#define STRIP_AT(slice, m) (source + corner[m] + TAP_ROWS((slice) % STEP_TAPS) * ROW_BYTES + (slice) / STEP_TAPS * 32)
#define LOAD_STRIP(slice, m) \
    load_matrices(taps[m] & 1u << (slice) % STEP_TAPS ? STRIP_AT(slice, m) : zeros + (STRIP_AT(slice, m) & 112))
#define ROW_AT(r) (first_row + TILE_ROW(r))
#define IS_ROW(r) true
#define WRITE_ZEROS if (thread < 8) ((local uint4 *)(scratch + HEADER_AT))[thread] = 0;
// For the row of each strip that this lane addresses: where its first tap lies, and which taps are on the map.
#define FIND_ROWS                                                                                            \
    uint corner[M_TILES], on_map[M_TILES];                                                                   \
    UNROLL for (int m = 0; m < M_TILES; m++) {                                                               \
        const uint row = min(first_row + (m * WARPS_M + warp) * 16 + lane % 16, (uint)rows * ROWS - 1);      \
        FIND_TAPS(on_map[m], row)                                                                            \
        corner[m] = (CORNER(row) - origin) * ROW_BYTES + lane / 16 * 16;                                     \
    }
// The weights of these steps are on their way already.
#define START_SOURCE                                                                                         \
    AWAIT_INPUTS;                                                                                            \
    if (COPIES_BY_THREAD) ROLLED for (uint step = 0; step < STAGES - 1; step++) FETCH(step, step, false)

const uint zeros = LOCAL_ADDRESS(scratch) + HEADER_AT, pipeline = zeros + HEADER;
const int origin = RESIDENT ? 0 : CORNER(first_row);
KEEP_CONSTANTS
