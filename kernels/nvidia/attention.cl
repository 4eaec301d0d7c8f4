// softmax(SCALE * QUERY KEY' + BIAS) VALUE on tensor cores. The scores never leave the registers.
//
// A work-group takes TILE_ROWS queries of one head of one position, HELD strips of 16 to a warp, and passes the KEYS
// through local memory 64 at a time. Each row keeps its greatest score so far, and rescales its sums when that rises.
// Rows in local memory have 8 halves to spare, which spreads ldmatrix over the banks.
#define TILE_ROWS (THREADS / 2 * HELD)
#define ROW_TILES CEIL(ROWS, TILE_ROWS)
#define DEEP CEIL(DEPTH, 16)
#define WIDE CEIL(WIDTH, 16)
#define KEY_PITCH (DEEP * 2 + 1)
#define VALUE_PITCH (WIDE * 2 + 1)
#define STAGE_ROWS(READ, to, count, first, last, pitch, extent)                        \
    UNROLL for (int u = 0; u < CEIL((count) * (pitch - 1), THREADS); u++) {            \
        const uint i = u * THREADS + thread, row = i / (pitch - 1), j = i % (pitch - 1); \
        float8 piece = 0.0f;                                                           \
        if (j < CEIL(extent, 8)) READ(piece, position, g, min(first + row, last), j);  \
        if (row < (count)) to[row * pitch + j] = narrow8(piece);                       \
    }

local uint4 *const queries = (local uint4 *)scratch, *const keys = queries + TILE_ROWS * KEY_PITCH;
local uint4 *const values = keys + 64 * KEY_PITCH;
const uint thread = THREAD, lane = thread % 32, first_row = (uint)group % ROW_TILES * TILE_ROWS;
const uint g = (uint)group / ROW_TILES % GROUPS, position = (uint)group / (ROW_TILES * GROUPS);
const uint strip = thread / 32 * HELD * 16;

STAGE_ROWS(QUERY, queries, TILE_ROWS, first_row, ROWS - 1u, KEY_PITCH, DEPTH)
float sums[HELD][WIDE * 8], peak[HELD][2], total[HELD][2];
UNROLL for (int m = 0; m < HELD; m++) {
    UNROLL for (int i = 0; i < WIDE * 8; i++) sums[m][i] = 0.0f;
    peak[m][0] = peak[m][1] = -FLT_MAX;
    total[m][0] = total[m][1] = 0.0f;
}
ROLLED for (uint first_key = 0; first_key < KEYS; first_key += 64) {
    barrier(CLK_LOCAL_MEM_FENCE);
    STAGE_ROWS(KEY, keys, 64, first_key, KEYS - 1u, KEY_PITCH, DEPTH)
    STAGE_ROWS(VALUE, values, 64, first_key, KEYS - 1u, VALUE_PITCH, WIDTH)
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int m = 0; m < HELD; m++) {
        float scores[32];
        UNROLL for (int i = 0; i < 32; i++) scores[i] = 0.0f;
        UNROLL for (int k = 0; k < DEEP; k++) {
            const uint query = strip + m * 16 + lane % 16;
            const uint4 left = load_matrices(LOCAL_ADDRESS(queries + query * KEY_PITCH + k * 2 + lane / 16));
            UNROLL for (int s = 0; s < 64; s += 16) {
                const uint key = s + lane / 16 * 8 + lane % 8;
                const uint4 right = load_matrices(LOCAL_ADDRESS(keys + key * KEY_PITCH + k * 2 + lane / 8 % 2));
                mma(scores + s / 2, left, right.lo);
                mma(scores + s / 2 + 4, left, right.hi);
            }
        }
        uint weights[16];
        UNROLL for (int lower = 0; lower < 2; lower++) {
            const uint row = min(first_row + strip + m * 16 + lower * 8 + lane / 4, ROWS - 1u);
            float2 pairs[8];
            float highest = peak[m][lower];
            UNROLL for (int s = 0; s < 8; s++) {
                const uint j = first_key / 2 + s * 4 + lane % 4;
                float2 bias;
                BIAS(bias, position, g, row, min(j, (KEYS - 1u) / 2));
                if (KEYS % 64 && j > (KEYS - 1u) / 2) bias = -INFINITY;
                pairs[s] = (float2)(scores[s * 4 + lower * 2], scores[s * 4 + lower * 2 + 1]) * SCALE + bias;
                highest = fmax(highest, fmax(pairs[s].x, pairs[s].y));
            }
            highest = fmax(highest, exchange(highest, 1));
            highest = fmax(highest, exchange(highest, 2));
            const float fade = native_exp(peak[m][lower] - highest);
            peak[m][lower] = highest;
            total[m][lower] *= fade;
            UNROLL for (int n = 0; n < WIDE * 2; n++) {
                sums[m][n * 4 + lower * 2] *= fade;
                sums[m][n * 4 + lower * 2 + 1] *= fade;
            }
            UNROLL for (int s = 0; s < 8; s++) {
                const float2 weight = native_exp(pairs[s] - highest);
                total[m][lower] += weight.x + weight.y;
                weights[s * 2 + lower] = narrow2(weight);
            }
        }
        UNROLL for (int s = 0; s < 4; s++) {
            const uint4 left = (uint4)(weights[s * 4], weights[s * 4 + 1], weights[s * 4 + 2], weights[s * 4 + 3]);
            UNROLL for (int n = 0; n < WIDE; n++) {
                const uint piece = (s * 16 + lane % 16) * VALUE_PITCH + n * 2 + lane / 16;
                const uint4 right = load_matrices_transposed(LOCAL_ADDRESS(values + piece));
                mma(sums[m] + n * 8, left, right.lo);
                mma(sums[m] + n * 8 + 4, left, right.hi);
            }
        }
    }
}
UNROLL for (int m = 0; m < HELD; m++) UNROLL for (int lower = 0; lower < 2; lower++) {
    const uint row = first_row + strip + m * 16 + lower * 8 + lane / 4;
    float all = total[m][lower];
    all += exchange(all, 1);
    all += exchange(all, 2);
    UNROLL for (int n = 0; n < WIDE * 2; n++) {
        const float2 pair = (float2)(sums[m][n * 4 + lower * 2], sums[m][n * 4 + lower * 2 + 1]) * (1.0f / all);
        if (row < ROWS && n * 4 + lane % 4 < CHUNKS) EPILOGUE(pair, position, g, row, n * 4 + lane % 4);
    }
}
