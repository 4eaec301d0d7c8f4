// Convolutions and dense layers on a matrix unit: result[m][n] = sum over taps t and depth k of LEFT[m][t][k] * weights.
//
// The rows of all positions form one tall matrix. A work-group computes a tile of TILE_ROWS x TILE_COLUMNS, and each
// sub-group OWN_M x OWN_N fragments of that. A step is 32 channels of one tap. Its operands pass through one of STAGES
// stages of local memory, while the next step's are on their way to registers. LEFT and RIGHT give pieces of 8 halves.
#define DOWN (TILE_ROWS / (OWN_M * FRAGMENT_M))
#define STEPS (CEIL(DEPTH, 32) * TAPS)
#define COLUMN_TILES CEIL(CHUNKS * 8, TILE_COLUMNS)
// Four work-items move one step of `together` neighbouring rows. `row` starts this one's u-th turn among `count` rows.
#define TURNS(count, together) CEIL((count) / (together) * 4, THREADS)
#define FOR_OWN_ROWS(count, together)                                                                       \
    UNROLL for (uint u = 0, row = (uint)THREAD / 4 * (together); u < TURNS(count, together);                \
                u++, row += THREADS / 4 * (together))                                                       \
        if ((count) / (together) * 4 % THREADS == 0 || row < (count))
#define FETCH(step) {                                                                                       \
    const uint t = (uint)(step) % TAPS, j = (uint)(step) / TAPS * 4 + piece;                                \
    FOR_OWN_ROWS(TILE_ROWS, LANE_ROWS) UNROLL for (uint r = 0; r < LANE_ROWS; r++) {                        \
        const uint at = min(first_row + row + r, (uint)rows * ROWS - 1);                                    \
        next_left[u][r] = 0;                                                                                \
        if (DEPTH % 32 == 0 || j < CEIL(DEPTH, 8)) LEFT(next_left[u][r], at / ROWS, g, at % ROWS, t, j);    \
    }                                                                                                       \
    FOR_OWN_ROWS(TILE_COLUMNS, 1) {                                                                         \
        const uint n = first_chunk * 8 + row;                                                               \
        RIGHT(next_right[u], 0, g, step, CHUNKS * 8 % TILE_COLUMNS ? min(n, CHUNKS * 8 - 1u) : n, piece);   \
    }                                                                                                       \
}

const uint lane = LANE, piece = (uint)THREAD % 4, subgroup = (uint)THREAD / SUBGROUP;
const uint own_row = subgroup % DOWN * (OWN_M * FRAGMENT_M), own_column = subgroup / DOWN * (OWN_N * FRAGMENT_N);
const uint g = (uint)group / COLUMN_TILES % GROUPS, first_row = (uint)group / (COLUMN_TILES * GROUPS) * TILE_ROWS;
const uint first_chunk = (uint)group % COLUMN_TILES * (TILE_COLUMNS / 8);

float8 sums[OWN_M][OWN_N][LANE_ROWS];
uint4 next_left[TURNS(TILE_ROWS, LANE_ROWS)][LANE_ROWS], next_right[TURNS(TILE_COLUMNS, 1)];
UNROLL for (int m = 0; m < OWN_M; m++) UNROLL for (int n = 0; n < OWN_N; n++)
    UNROLL for (int r = 0; r < LANE_ROWS; r++) sums[m][n][r] = 0.0f;
FETCH(0)
// `rows` is never 0. But some compilers ignore ROLLED where they can count a loop's turns, and then spill registers.
const uint steps = rows ? STEPS : groups;
ROLLED for (uint step = 0; step < steps; step++) {
    local uint4 *const left = (local uint4 *)scratch + step % STAGES * (TILE_ROWS + TILE_COLUMNS) * 4;
    local uint4 *const right = left + TILE_ROWS * 4;
    FOR_OWN_ROWS(TILE_ROWS, LANE_ROWS)
        store_left(left + FRAGMENT_AT(TILE_ROWS, 0, piece / FRAGMENT_PIECES), row, piece % FRAGMENT_PIECES, next_left[u]);
    FOR_OWN_ROWS(TILE_COLUMNS, 1) right[PIECE_AT(TILE_COLUMNS, row, piece)] = next_right[u];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (step + 1 < STEPS) FETCH(step + 1)
    UNROLL for (int k = 0; k < 32 / FRAGMENT_K; k++) {
        left_fragment a[OWN_M];
        UNROLL for (int m = 0; m < OWN_M; m++)
            a[m] = load_left(left + FRAGMENT_AT(TILE_ROWS, own_row + m * FRAGMENT_M, k), lane);
        UNROLL for (int n = 0; n < OWN_N; n++) {
            const right_fragment b = load_right(right + FRAGMENT_AT(TILE_COLUMNS, own_column + n * FRAGMENT_N, k), lane);
            UNROLL for (int m = 0; m < OWN_M; m++) multiply(sums[m][n], a[m], b);
        }
    }
    if (STAGES == 1) barrier(CLK_LOCAL_MEM_FENCE);
}
UNROLL for (int m = 0; m < OWN_M; m++) UNROLL for (int r = 0; r < LANE_ROWS; r++) {
    const uint row = first_row + own_row + m * FRAGMENT_M + LANE_ROW(lane, r);
    if (row < rows * ROWS) UNROLL for (int n = 0; n < OWN_N; n++) {
        const uint j = first_chunk + own_column / 8 + n * ROW_LANES + LANE_CHUNK(lane);
        if (CHUNKS * 8 % TILE_COLUMNS == 0 || j < CHUNKS) EPILOGUE(sums[m][n][r], row / ROWS, g, row % ROWS, j);
    }
}
