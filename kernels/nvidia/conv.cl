// Convolutions and inner products on tensor cores, with wgmma where WGMMA is set and mma.sync otherwise.
//
// SOURCE:  [position][HEIGHT][WIDTH][PITCH] half. RESIDENT: it is in local memory already.
// WEIGHTS: [slice / RUN][COLUMNS / 8][RUN][2][8 columns][8 channels] half. A slice is one tap of 16 channels, DEPTH
//          of them to a tap; RUN slices for any range of columns lie together, and come in one copy.
//
// The results of all positions form one tall matrix. A work-group computes TILE_ROWS x TILE_COLUMNS of it: WARPS
// warps down, each with HELD strips of 16 rows by OWN_COLUMNS. The SPAN source rows that a tile needs are fetched
// once for all taps: ldmatrix takes an address for each row, so a tap is an offset, and padding is the address of
// some zeros. No tensor core works on padding, whatever the board's shape.
//
// Operands come through a ring of STAGES slots in scratch, a step of DEEP x STEP_TAPS slices in each.
// The one barrier of a step comes after its first products were issued, so the tensor cores have work while the
// warps meet. With wgmma, BURST strips are multiplied while the next BURST are loaded, and weights come by bulk copy.
// Before the ring, at HEADER_AT, is a HEADER: the zeros, the copies' flags, and the small constants that EPILOGUE reads.
// In a chain, a layer starts the copies for the NEXT one, which is then PREFETCHED, before it stores its results.
#define TAPS (SIZE_Y * SIZE_X)
#define TILE_ROWS (WARPS * HELD * 16)
#define TILE_COLUMNS (THREADS / 32 / WARPS * OWN_COLUMNS)
#define COLUMN_TILES CEIL(COLUMNS, TILE_COLUMNS)
#define SLICES (DEEP * STEP_TAPS)
#define STEPS CEIL(DEPTH * TAPS, SLICES)
#define TAP_PARTS (TAPS / STEP_TAPS)
#define ROW_BYTES (RESIDENT ? PITCH * 2 : DEEP * 32 + 16)
#define WEIGHT_PIECES (SLICES * 2 * TILE_COLUMNS)
#define SOURCE_PIECES (SPAN * DEEP * 2)
#define STAGE_BYTES (WEIGHT_PIECES * 16 + (RESIDENT ? 0 : CEIL(SPAN * ROW_BYTES, 128) * 128))
#define TAP_ROWS(tap) ((tap) / SIZE_X * DILATION_Y * WIDTH + (tap) % SIZE_X * DILATION_X)
#define TOP(row) ((int)((row) % ROWS / ACROSS) * STRIDE_Y - BEFORE_Y)
#define SIDE(row) ((int)((row) % ROWS % ACROSS) * STRIDE_X - BEFORE_X)
#define CORNER(row) (((int)((row) / ROWS) * HEIGHT + TOP(row)) * WIDTH + SIDE(row))

#if RESIDENT
#define FETCH_SOURCE(step, to)
#else
#define FETCH_SOURCE(step, to)                                                                          \
    UNROLL for (int u = 0; u < CEIL(SOURCE_PIECES, THREADS); u++) {                                     \
        const uint i = u * THREADS + thread, piece = i % (DEEP * 2);                                    \
        const uint row = origin + i / (DEEP * 2);                                                       \
        const uint k = (step) / TAP_PARTS * DEEP * 16 + piece * 8;  /* past DEPTH, the weights are 0 */ \
        if (((u + 1) * THREADS <= SOURCE_PIECES || i < SOURCE_PIECES) && row < rows * HEIGHT * WIDTH)   \
            copy_async(to + i / (DEEP * 2) * ROW_BYTES + piece * 16,                                    \
                       SOURCE + (uint)(row * PITCH + (DEPTH % DEEP && k >= DEPTH * 16 ? 0 : k)));       \
    }
#endif
#define RUN_PIECES (RUN * 2 * TILE_COLUMNS)
#define SLICE_AT(slice) ((slice) / RUN * RUN_PIECES + (slice) % RUN * 16)
#define OWN_PIECES (RUN * 2 * (COLUMNS % TILE_COLUMNS ? min(COLUMNS - first_column, (uint)TILE_COLUMNS) : TILE_COLUMNS))
#if WGMMA
#define FETCH_WEIGHTS(from, to, arrived)                                                                \
    if (thread == 0) {                                                                                  \
        expect_bytes(arrived, SLICES / RUN * OWN_PIECES * 16);                                          \
        UNROLL for (int run = 0; run < SLICES / RUN; run++)                                             \
            copy_bulk(to + run * RUN_PIECES * 16, from + run * RUN * 2 * COLUMNS, OWN_PIECES * 16, arrived); \
    }
#else
#define FETCH_WEIGHTS(from, to, arrived)                                                                \
    UNROLL for (int run = 0; run < SLICES / RUN; run++) UNROLL for (int i = 0; i < RUN_PIECES; i += THREADS) \
        if ((COLUMNS % TILE_COLUMNS == 0 && i + THREADS <= RUN_PIECES) || i + thread < OWN_PIECES)      \
            copy_async(to + (run * RUN_PIECES + i + thread) * 16, from + thread + (run * RUN * 2 * COLUMNS + i));
#endif
#define COPIES_BY_THREAD (!WGMMA || !RESIDENT)
#define FETCH(step, slot) {                                                                             \
    if ((step) < STEPS) {                                                                               \
        const uint to = ring + (slot) * STAGE_BYTES;                                                    \
        global const uint4 *const from =                                                                \
            (global const uint4 *)WEIGHTS + ((step) * SLICES * 2 * COLUMNS + first_column * RUN * 2);   \
        FETCH_WEIGHTS(from, to, flags + (slot) * 8)                                                     \
        FETCH_SOURCE(step, to + WEIGHT_PIECES * 16)                                                     \
    }                                                                                                   \
    if (COPIES_BY_THREAD) COMMIT_COPIES;                                                                \
}
// After the barrier, everyone has left the last step's slot, and what threads copied for the next step has arrived.
#define MEET_AND_REFILL                                                                                 \
    if (COPIES_BY_THREAD ? STEPS > 1 : step + STAGES - 1 < STEPS) {                                     \
        if (COPIES_BY_THREAD) AWAIT_COPIES(STAGES > 3 ? STAGES - 3 : 0);                                \
        barrier(CLK_LOCAL_MEM_FENCE);                                                                   \
        FETCH(step + STAGES - 1, slot ? slot - 1 : STAGES - 1)                                          \
    }
// Padding is read from the same banks as the row that it stands for, so that the load has no conflict.
#define STRIP_AT(slice, m) (source + corner[m] + TAP_ROWS((slice) % STEP_TAPS) * ROW_BYTES + (slice) / STEP_TAPS * 32)
#define LOAD_STRIP(slice, m) \
    load_matrices(taps[m] & 1u << (slice) % STEP_TAPS ? STRIP_AT(slice, m) : zeros + (STRIP_AT(slice, m) & 112))

const uint thread = fresh(THREAD), lane = thread % 32, warp = thread / 32 % WARPS;
const uint side = THREADS == WARPS * 32 ? 0 : from_first_lane(thread / 32 / WARPS);
const uint zeros = LOCAL_ADDRESS(scratch) + HEADER_AT, flags = zeros + 128, ring = zeros + HEADER;
const uint first_row = (uint)group / COLUMN_TILES * TILE_ROWS, first_column = (uint)group % COLUMN_TILES * TILE_COLUMNS;
const int origin = RESIDENT ? 0 : CORNER(first_row);
KEEP_CONSTANTS
if (!COPIES_BY_THREAD) COMMIT_COPIES;
#if !PREFETCHED
#if WGMMA
if (thread < 32) open_flags(flags, STAGES, 1, thread);
#endif
UNROLL for (int step = 0; step < STAGES - 1; step++) FETCH(step, step)
if (thread < 8) ((local uint4 *)(scratch + HEADER_AT))[thread] = 0;
#endif

// For the row of each strip that this lane addresses: where its first tap lies, and which taps are on the map.
uint corner[HELD], on_map[HELD];
UNROLL for (int m = 0; m < HELD; m++) {
    const uint row = min(first_row + (m * WARPS + warp) * 16 + lane % 16, (uint)rows * ROWS - 1);
    uint line = 0;
    UNROLL for (int x = 0; x < SIZE_X; x++) line |= (uint)((uint)(SIDE(row) + x * DILATION_X) < WIDTH) << x;
    on_map[m] = 0;
    UNROLL for (int y = 0; y < SIZE_Y; y++)
        on_map[m] |= (uint)(TOP(row) + y * DILATION_Y) < HEIGHT ? line << y * SIZE_X : 0;
    corner[m] = (CORNER(row) - origin) * ROW_BYTES + lane / 16 * 16;
}
float sums[HELD][OWN_COLUMNS / 2];
UNROLL for (int m = 0; m < HELD; m++) UNROLL for (int i = 0; i < OWN_COLUMNS / 2; i++) sums[m][i] = 0.0f;
#if !PREFETCHED
if (COPIES_BY_THREAD) AWAIT_COPIES(STAGES - 2);
barrier(CLK_LOCAL_MEM_FENCE);
#endif

uint slot = 0, phase = 0;
ROLLED for (uint step = 0; step < STEPS; step++) {
    const uint stage = ring + slot * STAGE_BYTES, weights = stage + side * OWN_COLUMNS * RUN * 32;
    const uint first_tap = step % TAP_PARTS * STEP_TAPS;
    const uint source = TAP_ROWS(first_tap) * ROW_BYTES
        + (RESIDENT ? LOCAL_ADDRESS(SOURCE) + step / TAP_PARTS * DEEP * 32 : stage + WEIGHT_PIECES * 16);
    uint taps[HELD];
    UNROLL for (int m = 0; m < HELD; m++) taps[m] = fresh(on_map[m]) >> first_tap;
#if WGMMA
    UNROLL for (int first = 0; first < SLICES * HELD; first += BURST) {
        uint4 left[BURST];
        UNROLL for (int i = 0; i < BURST; i++) left[i] = LOAD_STRIP((first + i) / HELD, (first + i) % HELD);
        if (first == 0) await_flag(flags + slot * 8, phase);
        __asm__ volatile(HOPPER("wgmma.fence.sync.aligned;") ::: "memory");
        UNROLL for (int i = 0; i < BURST; i++)
            WGMMA_ADD(sums[(first + i) % HELD], left[i],
                      ((weights & 0x3FFFF) >> 4) + SLICE_AT((first + i) / HELD), RUN * 16);
        __asm__ volatile(HOPPER("wgmma.commit_group.sync.aligned;") ::: "memory");
        if (first == 0) MEET_AND_REFILL
        if (first + BURST < SLICES * HELD) __asm__ volatile(HOPPER("wgmma.wait_group.sync.aligned 1;") ::: "memory");
    }
    // With a product still under way at the loop's end, ptxas would make every one of them wait.
    UNROLL for (int m = 0; m < HELD; m++)
        __asm__ volatile(HOPPER("wgmma.wait_group.sync.aligned 0;") : SUMS(sums[m]) :: "memory");
#else
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        uint4 left[HELD];
        UNROLL for (int m = 0; m < HELD; m++) left[m] = LOAD_STRIP(slice, m);
        UNROLL for (int n = 0; n < OWN_COLUMNS; n += 16) {
            const uint piece = SLICE_AT(slice) + (n / 8 + lane / 16) * RUN * 16 + lane % 16;
            const uint4 right = load_matrices(weights + piece * 16);
            UNROLL for (int m = 0; m < HELD; m++) {
                mma(sums[m] + n / 2, left[m], right.lo);
                mma(sums[m] + n / 2 + 4, left[m], right.hi);
            }
        }
        if (slice == 0) MEET_AND_REFILL
    }
#endif
    if (++slot == STAGES) slot = 0, phase ^= 1;
}
#if IN_CHAIN
AWAIT_COPIES(0);
barrier(CLK_LOCAL_MEM_FENCE);  // the results may overwrite the source, and the next layer's weights the ring
#if WGMMA
if (thread < 32) {
    close_flags(flags, STAGES, thread);
#ifdef NEXT
    open_flags(flags, NEXT_STAGES, 1, thread);
    if (thread < NEXT_STEPS) {
        const uint at = thread * NEXT_BYTES, arrived = flags + thread * 8;
        expect_bytes(arrived, NEXT_BYTES);
        copy_bulk(ring + at, (global const char *)NEXT + at, NEXT_BYTES, arrived);
    }
#endif
}
#endif
#endif

UNROLL for (int m = 0; m < HELD; m++) UNROLL for (int lower = 0; lower < 2; lower++) {
    // Rows past the end repeat the last. Unless the stores are in place they may be written again, with no branch.
    const uint wanted = first_row + (m * WARPS + warp) * 16 + lower * 8 + lane / 4;
    const uint row = min(wanted, (uint)rows * ROWS - 1);
    if ((!MAY_BE_IN_PLACE && ROWS > 1) || wanted == row) {
        UNROLL for (int n = 0; n < OWN_COLUMNS; n += 32) {
            const float *const s = sums[m] + n / 2 + lower * 2;
            const uint j = (first_column + side * OWN_COLUMNS + n) / 8 + lane % 4;
            if (CHUNKS * 8 % TILE_COLUMNS == 0 || j < CHUNKS)
                EPILOGUE(((float8)(s[0], s[1], s[4], s[5], s[8], s[9], s[12], s[13])), row / ROWS, 0, row % ROWS, j);
        }
    }
}
