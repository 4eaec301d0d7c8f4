// Back-to-back GEMMs with wgmma: a work-group takes its rows through a run of dense layers and norms.
//
// Each warp has 16 rows. Between two layers it holds them in local memory of its own, so the warps never meet at a barrier.
// The layers follow this file, each with its own macros: b2b_norm.cl, b2b_input_stationary.cl and
// b2b_output_stationary.cl. A layer that HOLDS replaces the held rows with the value `kept` of its epilogue.
//
// Held rows: [warp][HELD blocks of 32 channels][16 rows][4 pieces of 8 channels], with the pieces swizzled by the row.
// Weights are packed as for gemm.cl. Those of all layers come through one pipeline of STAGES stages, in STEPS steps of
// 64 channels by some columns. The last warp to leave a stage refills it, from the list that LIST_STEPS makes.
// Scratch is the mbarriers, a count for each stage, the constants, the list at LIST_AT, the rows at HELD_AT, and the pipeline.
//
// Rows past the batch repeat its last row. They store the same values in the same place, so nothing is conditional.
#define WARPS (THREADS / 32)
typedef struct {
    global const half *weights, *gate;
    uint bytes;
} Step;
// Lists OUTER x INNER steps. Those of one outer index lie together, `every` steps after the last such.
#define LIST(first, every, OUTER, INNER, outer_stride, inner_stride, from, gate_from, size)          \
    ROLLED for (uint i = thread; i < OUTER * INNER; i += THREADS) {                                  \
        local Step *const entry = list + (first + i / INNER * every + i % INNER);                    \
        global const half *const gate = gate_from;                                                   \
        const uint at = i / INNER * outer_stride + i % INNER * inner_stride;                         \
        entry->weights = from + at, entry->gate = gate ? gate + at : gate, entry->bytes = size;      \
    }
#define FETCH_WEIGHTS(step, stage) {                                                                 \
    const Step entry = list[step];                                                                   \
    const uint to = pipeline + (stage) * STAGE_BYTES, mbarrier = full + (stage) * 8;                 \
    expect_bytes(mbarrier, entry.gate ? 2 * entry.bytes : entry.bytes);                              \
    copy_bulk(to, entry.weights, entry.bytes, mbarrier);                                             \
    if (entry.gate) copy_bulk(to + entry.bytes, entry.gate, entry.bytes, mbarrier);                  \
}
#define LEAVE_STAGE                                                                                  \
    if (lane == 0 && count_up_to(counts + last_stage * 4, WARPS - 1) == WARPS - 1 && refill < STEPS) \
        FETCH_WEIGHTS(refill, last_stage)
// One step's products. The step before it, if it was left running, is then finished.
#define MULTIPLY(WIDTH, sums, left, slices, from_zero, after_another) {                              \
    const uint weights = IN_SIXTEENS(pipeline) + stage * (STAGE_BYTES / 16);                         \
    await_phase(full + stage * 8, phase);                                                            \
    WGMMA_FENCE;                                                                                     \
    UNROLL for (int k = 0; k < (slices); k++) {                                                      \
        if (k == 0 && (from_zero)) WGMMA_OF(WIDTH, "0", sums, (left)[k], WEIGHTS_AT(weights, 64));   \
        else WGMMA_OF(WIDTH, "1", sums, (left)[k], WEIGHTS_AT(weights + k * 16, 64));                \
    }                                                                                                \
    WGMMA_COMMIT;                                                                                    \
    if (after_another) {                                                                             \
        WGMMA_AWAIT_PREVIOUS;                                                                        \
        LEAVE_STAGE                                                                                  \
    }                                                                                                \
    last_stage = stage, refill++;                                                                    \
    if (++stage == STAGES) stage = 0, phase ^= 1;                                                    \
}

#define OWN_PIECE(block, r) own_pieces[(block) * 64 + (r) * 32]
#define FETCH_BLOCK(to, from, pitch, block)                                                          \
    UNROLL for (int r = 0; r < 2; r++)                                                               \
        copy_async(LOCAL_ADDRESS(&OWN_PIECE(to, r)), from + (uint)(row[r] * pitch + lane % 4 * 8) + (block) * 32);
#define LOAD_SLICE(block, k) load_matrices((fragments ^ (k) % 2 * 32) + ((block) + (k) / 2) * 1024)

// An output-stationary layer keeps all its sums, in PARTS parts of PART_N columns. This adds 64 held channels to them.
#define START_TOTALS                                                                                 \
    float totals[PARTS][PART_N / 2];                                                                 \
    UNROLL for (int p = 0; p < PARTS; p++) UNROLL for (int i = 0; i < PART_N / 2; i++) totals[p][i] = zero_now();
#define ADD_TO_TOTALS(block, MEANWHILE) {                                                            \
    uint4 slices[4];                                                                                 \
    WARP_BARRIER;                                                                                    \
    UNROLL for (int k = 0; k < 4; k++) slices[k] = LOAD_SLICE(block, k);                             \
    WARP_BARRIER;                                                                                    \
    UNROLL for (int p = 0; p < PARTS; p++) MULTIPLY(PART_, totals[p], slices, 4, false, p)           \
    MEANWHILE                                                                                        \
    UNROLL for (int p = 0; p < PARTS; p++) WGMMA_AWAIT_OF(PART_, totals[p]);                         \
    LEAVE_STAGE                                                                                      \
}

// The epilogue of BLOCKS blocks from `first_block` on. As in common.cl, its loads run ahead: by AHEAD blocks at first.
#define PRELOAD_BLOCK(b) \
    if ((b) < BLOCKS) UNROLL for (int r = 0; r < 2; r++) PRELOAD(ahead[b][r], row[r] / ROWS, 0, row[r] % ROWS, CHUNK(b));
#define CHUNK(b) ((first_block + (b)) * 4 + lane % 4)
#define START_BLOCKS                                                                                 \
    uint4 ahead[BLOCKS][2][PRELOADS + 1];                                                            \
    UNROLL for (int b = 0; b < AHEAD; b++) PRELOAD_BLOCK(b)
#define FINISH_BLOCKS(RESULT, GATE, first_held)                                                      \
    UNROLL for (int b = 0; b < BLOCKS; b++) {                                                        \
        uint4 halves[2];                                                                             \
        UNROLL for (int r = 0; r < 2; r++) {                                                         \
            const uint4 *const preloaded = ahead[b][r];                                              \
            const float8 gate = GATE;                                                                \
            float8 kept = 0.0f;                                                                      \
            EPILOGUE(RESULT, row[r] / ROWS, 0, row[r] % ROWS, CHUNK(b));                             \
            halves[r] = checked8(kept);                                                              \
        }                                                                                            \
        if (HOLDS) UNROLL for (int r = 0; r < 2; r++) OWN_PIECE((first_held) + b, r) = halves[r];    \
        PRELOAD_BLOCK(AHEAD + 2 * b)                                                                 \
        PRELOAD_BLOCK(AHEAD + 2 * b + 1)                                                             \
    }

const uint thread = THREAD, lane = thread % 32, warp = thread / 32;
const uint full = LOCAL_ADDRESS(scratch), counts = full + 128, pipeline = full + HELD_AT + WARPS * HELD * 1024;
local Step *const list = (local Step *)(scratch + LIST_AT);
local uint4 *const held = (local uint4 *)(scratch + HELD_AT) + warp * HELD * 64;
local uint4 *const own_pieces = held + lane / 4 * 4 + (lane % 4 ^ lane / 8);
const uint fragments = LOCAL_ADDRESS(held + lane % 16 * 4 + (lane / 16 ^ lane / 2 % 4));
uint row[2];
UNROLL for (int r = 0; r < 2; r++) row[r] = min((group * WARPS + warp) * 16 + r * 8 + lane / 4, (uint)rows * ROWS - 1);
if (thread < 32) {
    ((local uint *)(scratch + 128))[thread] = 0;
    init_mbarriers(full, STAGES, 1, thread);
}
LIST_STEPS
barrier(CLK_LOCAL_MEM_FENCE);
if (thread < STAGES) FETCH_WEIGHTS(thread, thread)
// All work-groups want each step at the same time, so they share the work of bringing the later ones into the L2 cache.
ROLLED for (uint step = STAGES + group + thread * groups; step < STEPS; step += THREADS * groups) {
    const Step entry = list[step];
    prefetch_bulk(entry.weights, entry.bytes);
    if (entry.gate) prefetch_bulk(entry.gate, entry.bytes);
}
KEEP_CONSTANTS
UNROLL for (int b = 0; b < FIRST_BLOCKS; b++) FETCH_BLOCK(b, FIRST_SOURCE, FIRST_PITCH, b)
COMMIT_COPIES;
AWAIT_COPIES(0);
barrier(CLK_LOCAL_MEM_FENCE);
uint stage = fresh(0), phase = 0, last_stage = 0, refill = STAGES - 1;
