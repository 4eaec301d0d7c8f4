// softmax(SCALE * QUERY KEY' + BIAS) VALUE on a matrix unit. The scores never leave the registers.
//
// A work-group takes one head of one position, and each sub-group holds OWN_M fragments' rows of its queries. The KEYS
// pass through local memory BLOCK at a time, with the values transposed, and are scored STEP at a time. Each row keeps
// its greatest score so far, and rescales its sums when that rises.
#define TILE_ROWS (THREADS / SUBGROUP * OWN_M * FRAGMENT_M)
#define ROW_TILES CEIL(ROWS, TILE_ROWS)
#define ROW_AT(m, r) (first_row + (m) * FRAGMENT_M + LANE_ROW(lane, r))
#define SLABS CEIL(DEPTH, FRAGMENT_K)
#define PIECES (SLABS * FRAGMENT_PIECES)
#define OWN_N CEIL(WIDTH, FRAGMENT_N)
#define COLUMNS (OWN_N * FRAGMENT_N)
#define SCORES (STEP / FRAGMENT_N)
#define PER_SLAB (FRAGMENT_K / FRAGMENT_N)
#define FOR_OWN_ROWS UNROLL for (int m = 0; m < OWN_M; m++) UNROLL for (int r = 0; r < LANE_ROWS; r++)
#define ACROSS_ROW(COMBINE, x) UNROLL for (int i = 1; i < ROW_LANES; i *= 2) x = COMBINE(x, from_partner(x, i));
#define FOLD(COMBINE, x) COMBINE(COMBINE(COMBINE(x.s0, x.s1), COMBINE(x.s2, x.s3)), COMBINE(COMBINE(x.s4, x.s5), COMBINE(x.s6, x.s7)))

local uint4 *const keys = (local uint4 *)scratch, *const values = keys + BLOCK * PIECES;
const uint lane = LANE, first_row = (uint)group % ROW_TILES * TILE_ROWS + (uint)THREAD / SUBGROUP * (OWN_M * FRAGMENT_M);
const uint g = (uint)group / ROW_TILES % GROUPS, position = (uint)group / (ROW_TILES * GROUPS);

left_fragment queries[OWN_M][SLABS];
UNROLL for (int m = 0; m < OWN_M; m++) UNROLL for (int k = 0; k < SLABS; k++) {
    uint4 pieces[PER_SLAB * LANE_ROWS];
    UNROLL for (int i = 0; i < PER_SLAB * LANE_ROWS; i++) {
        const uint j = k * FRAGMENT_PIECES + i / LANE_ROWS * ROW_LANES + LANE_CHUNK(lane);
        float8 query = 0.0f;
        if (DEPTH % FRAGMENT_K == 0 || j < CEIL(DEPTH, 8)) QUERY(query, position, g, min(ROW_AT(m, i % LANE_ROWS), ROWS - 1u), j);
        pieces[i] = checked8(query);
    }
    queries[m][k] = as_left(pieces, lane);
}
float8 sums[OWN_M][OWN_N][LANE_ROWS];
float peak[OWN_M][LANE_ROWS], total[OWN_M][LANE_ROWS];
FOR_OWN_ROWS {
    UNROLL for (int n = 0; n < OWN_N; n++) sums[m][n][r] = 0.0f;
    peak[m][r] = -FLT_MAX;
    total[m][r] = 0.0f;
}
ROLLED for (uint first_key = 0; first_key < KEYS; first_key += BLOCK) {
    barrier(CLK_LOCAL_MEM_FENCE);
    _Pragma("unroll 2") for (uint i = THREAD; i < BLOCK * PIECES; i += THREADS) {
        const uint s = i / PIECES, j = i % PIECES;
        float8 key = 0.0f;
        if (DEPTH % FRAGMENT_K == 0 || j < CEIL(DEPTH, 8)) KEY(key, position, g, min(first_key + s, KEYS - 1u), j);
        keys[PIECE_AT(BLOCK, s, j)] = checked8(key);
    }
    // A work-item turns two channels of 8 keys into a piece of each channel's row.
    ROLLED for (uint i = THREAD; i < BLOCK / 8 * COLUMNS / 2; i += THREADS) {
        const uint pair = i / 4 % (COLUMNS / 2), j = i / (2 * COLUMNS) * 4 + i % 4;
        float2 v[8];
        UNROLL for (int s = 0; s < 8; s++)
            VALUE(v[s], position, g, min(first_key + j * 8 + s, KEYS - 1u), min(pair, (WIDTH - 1u) / 2));
        const float16 both = (float16)(v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]);
        values[PIECE_AT(COLUMNS, pair * 2, j)] = checked8(both.even);
        values[PIECE_AT(COLUMNS, pair * 2 + 1, j)] = checked8(both.odd);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    ROLLED for (uint s = 0; s < min((uint)BLOCK, KEYS - first_key); s += STEP) {
        float8 scores[OWN_M][SCORES][LANE_ROWS];
        UNROLL for (int n = 0; n < SCORES; n++) {
            FOR_OWN_ROWS scores[m][n][r] = 0.0f;
            UNROLL for (int k = 0; k < SLABS; k++) {
                const right_fragment key = load_right(keys + FRAGMENT_AT(BLOCK, s + n * FRAGMENT_N, k), lane);
                UNROLL for (int m = 0; m < OWN_M; m++) multiply(scores[m][n], queries[m][k], key);
            }
        }
        uint4 weights[OWN_M][SCORES * LANE_ROWS];
        FOR_OWN_ROWS {
            float highest = peak[m][r];
            UNROLL for (int n = 0; n < SCORES; n++) {
                const uint j = (first_key + s) / 8 + n * ROW_LANES + LANE_CHUNK(lane);
                float8 bias;
                BIAS(bias, position, g, min(ROW_AT(m, r), ROWS - 1u), min(j, (KEYS - 1u) / 8));
                if (KEYS % STEP && j > (KEYS - 1u) / 8) bias = -INFINITY;
                scores[m][n][r] = scores[m][n][r] * SCALE + bias;
                highest = fmax(highest, FOLD(fmax, scores[m][n][r]));
            }
            ACROSS_ROW(fmax, highest)
            const float fade = EXP(float, peak[m][r] - highest);
            peak[m][r] = highest;
            total[m][r] *= fade;
            UNROLL for (int n = 0; n < OWN_N; n++) sums[m][n][r] *= fade;
            UNROLL for (int n = 0; n < SCORES; n++) {
                const float8 weight = EXP(float8, scores[m][n][r] - highest);
                total[m][r] += FOLD(COMBINE_SUM, weight);
                weights[m][n * LANE_ROWS + r] = narrow8(weight);
            }
        }
        UNROLL for (int k = 0; k < STEP / FRAGMENT_K; k++) {
            left_fragment a[OWN_M];
            UNROLL for (int m = 0; m < OWN_M; m++) a[m] = as_left(weights[m] + k * PER_SLAB * LANE_ROWS, lane);
            UNROLL for (int n = 0; n < OWN_N; n++) {
                const right_fragment b = load_right(values + FRAGMENT_AT(COLUMNS, n * FRAGMENT_N, s / FRAGMENT_K + k), lane);
                UNROLL for (int m = 0; m < OWN_M; m++) multiply(sums[m][n], a[m], b);
            }
        }
    }
}
FOR_OWN_ROWS ACROSS_ROW(COMBINE_SUM, total[m][r])
FOR_OWN_ROWS if (ROW_AT(m, r) < ROWS) {
    const float scale = 1.0f / total[m][r];
    UNROLL for (int n = 0; n < OWN_N; n++) {
        const uint j = n * ROW_LANES + LANE_CHUNK(lane);
        if (CHUNKS % ROW_LANES == 0 || j < CHUNKS) EPILOGUE(sums[m][n][r] * scale, position, g, ROW_AT(m, r), j);
    }
}
