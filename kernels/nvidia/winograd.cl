// 3x3 convolutions with wgmma, in two thirds of the products: Winograd's F(2, 3) along each line of the board.
//
// SOURCE:  [position][HEIGHT][WIDTH][PITCH] half. The results have the same board.
// WEIGHTS: [N_TILES][2 passes][K_TILES] steps of 16 channels. A step is six slices as in conv.cl, two a line.
//
// A pair of neighbouring results y0, y1 reads the places d0..d3 of three lines, each line with weights g0..g2.
//   first pass:   a = sum of (d1 + d2) (g0 + g1 + g2) / 2      b = sum of (d2 - d1) (g0 - g1 + g2) / 2
//   second pass:  y0 = a + b + sum of (d0 - d2) g0             y1 = a - b + sum of (d3 - d1) g2
// So two sums serve two results, as in the direct method. The differences are taken in registers, after ldmatrix.
//
// The pairs of all positions form one tall matrix, of which each warp holds 16 rows by TILE_N.
// Weights come a step at a time through a pipeline of STAGES stages, each with an mbarrier for "full" and one for "free".
// The source comes in parts of PART_K steps, through two buffers in turn: whole cache lines, and one barrier a part.
// A buffer has LINES lines of the board, with zeros between them that are the padding at both ends. A pair is its two
// places with 16 bytes between, and a line's zeros move no bank, so that ldmatrix has no conflict.
// Scratch is a HEADER (ZEROS for the lines off the board, mbarriers, small constants), then the pipeline and the buffers.
#define PAIRS CEIL(WIDTH, 2)
#define TILE_PAIRS (THREADS / 2)
#define PARTS (K_TILES / PART_K)
#define STEPS (2 * K_TILES)
#define STEP_BYTES (6 * 32 * TILE_N)
#define PAIR_BYTES (PART_K * 64 + 16)
#define LINE_BYTES (PAIRS * PAIR_BYTES + (WIDTH % 2 ? 0 : 128))
#define PART_BYTES (128 + LINES * LINE_BYTES)
#define PLACE_AT(x) (((x) + 2) / 2 * PAIR_BYTES - PAIR_BYTES + ((x) + 2) % 2 * (PART_K * 32 + 16))
#define PRODUCTS (6 * PART_K)

// In a round, the threads copy some whole lines, so each keeps to one place and one piece of it.
#define ROUND_LINES (THREADS / (WIDTH * PART_K * 2))
#define ROUNDS CEIL(LINES, ROUND_LINES)
#define FETCH_SOURCE(part, round)                                                                                   \
    if (rounds & 1u << (round))                                                                                     \
        copy_async(own_piece + (part) % 2 * PART_BYTES + (round) * ROUND_LINES * LINE_BYTES,                        \
                   SOURCE + fresh(own_source + (part) % PARTS * PART_K * 16 + (round) * ROUND_LINES * WIDTH * PITCH));
#define FETCH_WEIGHTS(step, stage) {                                                                                 \
    expect_bytes(full + (stage) * 8, STEP_BYTES);                                                                    \
    copy_bulk(pipeline + (stage) * STEP_BYTES, WEIGHTS + fresh((tile * 2 * K_TILES + (step)) * (STEP_BYTES / 2)),    \
              STEP_BYTES, full + (stage) * 8);                                                                       \
}
// Product i of a part is for step i / 6, line i / 2 % 3 and sum i % 2.
#define LOAD_PLACE(i, d) load_matrices(lines[(i) / 2 % 3] + PLACE_AT((d) - 1) + (i) / 6 * 32)
#define LOAD_FOR(i)                                                                                                 \
    if (pass) one = LOAD_PLACE(i, (i) % 2 ? 3 : 0), other = LOAD_PLACE(i, (i) % 2 ? 1 : 2);                         \
    else if ((i) % 2 == 0) one = LOAD_PLACE(i, 2), other = LOAD_PLACE(i, 1);
// A line off the board is read from zeros in the same banks.
#define FIND_LINES(part)                                                                                            \
    UNROLL for (int y = 0; y < 3; y++) {                                                                            \
        const uint at = centre + (part) % 2 * PART_BYTES + (y - 1) * LINE_BYTES;                                    \
        lines[y] = y != 1 && height == y / 2 * (HEIGHT - 1) ? zeros + 128 + (at & 112) : at;                        \
    }
#define WARP_N TILE_N
#define LANE_ROWS 4
#define PAIR_AT(r) (own_first_pair + (r) / 2 * 8)
#define X_AT(r) (PAIR_AT(r) % PAIRS * 2 + (r) % 2)
#define ROW_AT(r) (PAIR_AT(r) / PAIRS * WIDTH + X_AT(r))
#define IS_ROW(r) (X_AT(r) < WIDTH)
#define SUMS_AT(r) (sums[(r) % 2] + (r) / 2 * 2)

const uint thread = THREAD, lane = thread % 32, warp = thread / 32;
const uint zeros = LOCAL_ADDRESS(scratch), full = zeros + ZEROS, free = full + 64;
const uint pipeline = zeros + HEADER, buffers = pipeline + STAGES * STEP_BYTES;
const uint first_pair = (uint)group / N_TILES * TILE_PAIRS, tile = (uint)group % N_TILES;
if (thread < 32) {
    init_mbarriers(free, STAGES, THREADS / 32, thread);
    init_mbarriers(full, STAGES, 1, thread);
    if (thread < STAGES) FETCH_WEIGHTS(thread, thread)
}

const int first_line = first_pair / PAIRS - 1;
const uint piece = thread % (PART_K * 2), place = thread / (PART_K * 2), own_line = place / WIDTH;
const uint own_piece = buffers + 128 + own_line * LINE_BYTES + PLACE_AT(place % WIDTH) + piece * 16;
const uint own_source = (first_line * WIDTH + place) * PITCH + piece * 8;
uint rounds = 0;  // a bit for each that this thread takes part in
UNROLL for (int round = 0; round < ROUNDS; round++) {
    const uint line = round * ROUND_LINES + own_line;
    rounds |= (uint)(own_line < ROUND_LINES && line < LINES && first_line + line < rows * HEIGHT) << round;
}
KEEP_CONSTANTS
AWAIT_INPUTS;
UNROLL for (int round = 0; round < ROUNDS; round++) FETCH_SOURCE(0, round)
COMMIT_COPIES;
local uint4 *const sixteens = (local uint4 *)scratch;
if (thread < ZEROS / 16) sixteens[thread] = 0;
// The 128 bytes before each line. After an odd line, only the missing place among them is zeros.
for (uint i = thread; i < 2 * (LINES + 1) * 8; i += THREADS) {
    const uint at = i / 8 % 2 * PART_BYTES + i / 16 * LINE_BYTES + i % 8 * 16;
    if (WIDTH % 2 == 0 || i % 8 >= 8 - PART_K * 2) sixteens[(HEADER + STAGES * STEP_BYTES + at) / 16] = 0;
}

const uint own_pair = first_pair + warp * 16 + lane % 16, height = own_pair / PAIRS % HEIGHT;
const uint centre = buffers + 128 + (own_pair / PAIRS - first_line) * LINE_BYTES + own_pair % PAIRS * PAIR_BYTES
    + lane / 16 * 16;
AWAIT_COPIES(0);
barrier(CLK_LOCAL_MEM_FENCE);

// Unknown to the compiler, or it would work out every product's descriptor ahead and spill them.
uint stage = fresh(0), phase = 0;
float sums[2][TILE_N / 2];
UNROLL for (int m = 0; m < 2; m++) UNROLL for (int i = 0; i < TILE_N / 2; i++) sums[m][i] = 0.0f;
UNROLL for (int pass = 0; pass < 2; pass++) {
    const uint first_part = pass * PARTS;
    uint lines[3];
    uint4 one, other;
    FIND_LINES(first_part)
    LOAD_FOR(0)
    ROLLED for (uint part = first_part; part < first_part + PARTS; part++) {
        if (part + 1 == STEPS / PART_K) rounds = 0;
        UNROLL for (int i = 0; i < PRODUCTS; i++) {
            const uint step = part * PART_K + i / 6, before = stage ? stage - 1 : STAGES - 1;
            const uint4 left = pass || i % 2 ? ON_EIGHT_HALVES(subtract2, one, other) : ON_EIGHT_HALVES(add2, one, other);
            if (i % 6 == 0) await_phase(full + stage * 8, phase);
            WGMMA_FENCE;
            WGMMA_ADD(sums[i % 2], left, WEIGHTS_AT(IN_SIXTEENS(pipeline) + stage * (STEP_BYTES / 16) + i % 6 * 16, 6 * 16));
            WGMMA_COMMIT;
            if (i + 1 < PRODUCTS) { LOAD_FOR(i + 1) }

            UNROLL for (int round = i; i < PRODUCTS / 2 && round < ROUNDS; round += PRODUCTS / 2)
                FETCH_SOURCE(part + 1, round)
            if (i % 6 == 4 && thread == 0 && step && step - 1 + STAGES < STEPS) {
                await_phase(free + before * 8, phase ^ !stage);
                FETCH_WEIGHTS(step - 1 + STAGES, before)
            }
            if (i + 1 < PRODUCTS) WGMMA_AWAIT_PREVIOUS;
            if (i && i % 6 == 0 && lane == 0) arrive(free + before * 8);
            if (i % 6 == 5 && ++stage == STAGES) stage = 0, phase ^= 1;
        }
        COMMIT_COPIES;
        AWAIT_COPIES(0);
        barrier(CLK_LOCAL_MEM_FENCE);
        FIND_LINES(part + 1)
        LOAD_FOR(0)
        UNROLL for (int m = 0; m < 2; m++) WGMMA_AWAIT(sums[m]);
        if (lane == 0) arrive(free + (stage ? stage - 1 : STAGES - 1) * 8);
    }
    if (pass == 0) UNROLL for (int i = 0; i < TILE_N / 2; i++) BUTTERFLY(sums[0][i], sums[1][i]);
}

const uint last_thread = fresh(thread), own_first_pair = first_pair + last_thread / 32 * 16 + last_thread % 32 / 4;
const uint first_chunk = tile * (TILE_N / 8) + last_thread % 4;
START_EPILOGUE
// A difference of two halves can overflow. The sums are then infinite, and become NaN here.
FINISH_EPILOGUE(sum * 0.0f + sum)
#if PERSISTENT
barrier(CLK_LOCAL_MEM_FENCE);
if (last_thread < 2 * STAGES) invalidate_mbarrier((last_thread % 2 ? free : full) + last_thread / 2 * 8);
#endif
