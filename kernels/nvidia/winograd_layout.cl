// What the two kernels share that do a 3x3 convolution in two thirds of the products, by Winograd's F(2, 3) along
// each line of the board.
//
// SOURCE:  [position][HEIGHT][WIDTH][PITCH] half. The results have the same board.
// WEIGHTS: [2 passes][K_TILES][N_TILES] steps of 16 channels. A step is six slices as in tile.cl, two a line.
//
// A pair of neighbouring results y0, y1 reads the places d0..d3 of three lines, each line with weights g0..g2.
//   first pass:   a = sum of (d1 + d2) (g0 + g1 + g2) / 2      b = sum of (d2 - d1) (g0 - g1 + g2) / 2
//   second pass:  y0 = a + b + sum of (d0 - d2) g0             y1 = a - b + sum of (d3 - d1) g2
// So two sums serve two results, as in the direct method. The differences are taken in registers, after ldmatrix.
//
// The pairs of all positions form one tall matrix, of which each warp holds M_TILES strips of 16 rows by WARP_N.
// The source comes in parts of PART_K steps, through two buffers in turn, with one barrier a part.
// A buffer has LINES lines of the board, with zeros between them that are the padding at both ends. A pair is its two
// places with 16 bytes between, and a line's zeros move no bank, so that ldmatrix has no conflict.
// Scratch is a HEADER (ZEROS for the lines off the board, mbarriers, small constants), then STAGES steps of weights,
// then the buffers.
#define PAIRS CEIL(WIDTH, 2)
#define WARPS_M (THREADS / 32 / WARPS_N)
#define WARP_N (TILE_N / WARPS_N)
#define TILE_PAIRS (WARPS_M * M_TILES * 16)
#define PRODUCTS (6 * PART_K)
#define PARTS (K_TILES / PART_K)
#define STEPS (2 * K_TILES)
#define STEP_BYTES (6 * 32 * TILE_N)
#define PAIR_BYTES (PART_K * 64 + 16)
#define LINE_BYTES (PAIRS * PAIR_BYTES + (WIDTH % 2 ? 0 : 128))
#define PART_BYTES (128 + LINES * LINE_BYTES)
#define PLACE_AT(x) (((x) + 2) / 2 * PAIR_BYTES - PAIR_BYTES + ((x) + 2) % 2 * (PART_K * 32 + 16))

// In a round, the threads copy some whole lines, so each keeps to one place and one piece of it.
#define ROUND_LINES (THREADS / (WIDTH * PART_K * 2))
#define ROUNDS CEIL(LINES, ROUND_LINES)
#define FETCH_SOURCE(part, round)                                                                                   \
    if (rounds & 1u << (round))                                                                                     \
        copy_async(own_piece + (part) % 2 * PART_BYTES + (round) * ROUND_LINES * LINE_BYTES,                        \
                   SOURCE + fresh(own_source + (part) % PARTS * PART_K * 16 + (round) * ROUND_LINES * WIDTH * PITCH));
// The 128 bytes before each line are zeros. After an odd line, only the missing place among them is.
#define CLEAR_PADDING                                                                                               \
    local uint4 *const sixteens = (local uint4 *)scratch;                                                           \
    if (thread < ZEROS / 16) sixteens[thread] = 0;                                                                  \
    for (uint i = thread; i < 2 * (LINES + 1) * 8; i += THREADS) {                                                  \
        const uint at = i / 8 % 2 * PART_BYTES + i / 16 * LINE_BYTES + i % 8 * 16;                                  \
        if (WIDTH % 2 == 0 || i % 8 >= 8 - PART_K * 2) sixteens[(HEADER + STAGES * STEP_BYTES + at) / 16] = 0;      \
    }
// Product i of a part is for step i / 6, line i / 2 % 3 and sum i % 2.
#define LOAD_PLACE(m, i, d) load_matrices(lines[m][(i) / 2 % 3] + PLACE_AT((d) - 1) + (i) / 6 * 32)
#define LOAD_FOR(m, i)                                                                                              \
    if (pass) one[m] = LOAD_PLACE(m, i, (i) % 2 ? 3 : 0), other[m] = LOAD_PLACE(m, i, (i) % 2 ? 1 : 2);             \
    else if ((i) % 2 == 0) one[m] = LOAD_PLACE(m, i, 2), other[m] = LOAD_PLACE(m, i, 1);
#define FACTOR(m, i) \
    (pass || (i) % 2 ? ON_EIGHT_HALVES(subtract2, one[m], other[m]) : ON_EIGHT_HALVES(add2, one[m], other[m]))
// A line off the board is read from zeros in the same banks.
#define FIND_LINES(part)                                                                                            \
    UNROLL for (int m = 0; m < M_TILES; m++) UNROLL for (int y = 0; y < 3; y++) {                                   \
        const uint at = centre[m] + (part) % 2 * PART_BYTES + (y - 1) * LINE_BYTES;                                 \
        lines[m][y] = y != 1 && height[m] == y / 2 * (HEIGHT - 1) ? zeros + 128 + (at & 112) : at;                  \
    }
#define LANE_ROWS (4 * M_TILES)
#define PAIR_AT(r) (own_first_pair + (r) / 2 * 8)
#define X_AT(r) (PAIR_AT(r) % PAIRS * 2 + (r) % 2)
#define ROW_AT(r) (PAIR_AT(r) / PAIRS * WIDTH + X_AT(r))
#define IS_ROW(r) (X_AT(r) < WIDTH)
#define SUMS_AT(r) (sums[(r) / 4][(r) % 2] + (r) / 2 % 2 * 2)
// A difference of two halves can overflow. The sums are then infinite, and become NaN here.
#define FINISH_PAIRS                                                                                                \
    const uint last_thread = fresh(thread), side = WARPS_N > 1 ? last_thread / 32 / WARPS_M : 0;                    \
    const uint first_chunk = (first_column + side * WARP_N) / 8 + last_thread % 4;                                  \
    const uint own_first_pair = first_pair + (last_thread / 32 - side * WARPS_M) * M_TILES * 16 + last_thread % 32 / 4; \
    START_EPILOGUE                                                                                                  \
    FINISH_EPILOGUE(sum * 0.0f + sum)

const uint thread = THREAD, lane = thread % 32, warp = WARPS_N > 1 ? thread / 32 % WARPS_M : thread / 32;
const uint zeros = LOCAL_ADDRESS(scratch), pipeline = zeros + HEADER, buffers = pipeline + STAGES * STEP_BYTES;
const uint first_pair = (uint)group / N_TILES * TILE_PAIRS, tile = (uint)group % N_TILES, first_column = tile * TILE_N;
const int first_line = first_pair / PAIRS - 1;
const uint piece = thread % (PART_K * 2), place = thread / (PART_K * 2), own_line = place / WIDTH;
const uint own_piece = buffers + 128 + own_line * LINE_BYTES + PLACE_AT(place % WIDTH) + piece * 16;
const uint own_source = (first_line * WIDTH + place) * PITCH + piece * 8;
uint rounds = 0;  // a bit for each that this thread takes part in
UNROLL for (int round = 0; round < ROUNDS; round++) {
    const uint line = round * ROUND_LINES + own_line;
    rounds |= (uint)(own_line < ROUND_LINES && line < LINES && first_line + line < rows * HEIGHT) << round;
}
uint height[M_TILES], centre[M_TILES];
UNROLL for (int m = 0; m < M_TILES; m++) {
    const uint pair = first_pair + (warp * M_TILES + m) * 16 + lane % 16;
    height[m] = pair / PAIRS % HEIGHT;
    centre[m] = buffers + 128 + (pair / PAIRS - first_line) * LINE_BYTES + pair % PAIRS * PAIR_BYTES + lane / 16 * 16;
}
KEEP_CONSTANTS
