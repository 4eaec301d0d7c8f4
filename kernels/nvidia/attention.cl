// softmax(SCALE * QUERY KEY' + BIAS) VALUE on tensor cores. The scores never leave the registers.
//
// A work-group takes HEADS heads of one position, with a TEAM of threads for each. A team has TILE_M queries, M_TILES
// strips of 16 to a warp, and passes the KEYS through local memory 64 at a time. Each row keeps its greatest score so
// far, and rescales its sums when that rises.
// Rows in local memory have 8 halves to spare, which spreads ldmatrix over the banks. Keys lie there in such an order
// that a lane holds the scores of 8 consecutive ones, and so reads the bias as vectors.
#define TEAM (THREADS / HEADS)
#define TILE_M (TEAM / 2 * M_TILES)
#define ROW_TILES CEIL(ROWS, TILE_M)
#define K_TILES CEIL(DEPTH, 16)
#define N_TILES CEIL(WIDTH, 16)
#define KEY_PITCH (K_TILES * 2 + 1)
#define VALUE_PITCH (N_TILES * 2 + 1)
#define QUERY_AT(row) min(first_row + (row), ROWS - 1u)
#define KEY_AT(row) min(first_key + ((row) & 33) + ((row) & 6) * 4 + ((row) & 24) / 4, KEYS - 1u)
#define STAGE_ROWS(READ, to, count, AT, pitch, extent)                                 \
    UNROLL for (int u = 0; u < CEIL((count) * (pitch - 1), TEAM); u++) {               \
        const uint i = u * TEAM + thread, row = i / (pitch - 1), j = i % (pitch - 1);  \
        float8 piece = 0.0f;                                                           \
        if (j < CEIL(extent, 8)) READ(piece, position, g, AT(row), j);                 \
        if (row < (count)) to[row * pitch + j] = checked8(piece);                      \
    }

const uint team = (uint)THREAD / TEAM, thread = (uint)THREAD % TEAM, lane = thread % 32;
local uint4 *const queries = (local uint4 *)scratch + team * ((TILE_M + 64) * KEY_PITCH + 64 * VALUE_PITCH);
local uint4 *const keys = queries + TILE_M * KEY_PITCH, *const values = keys + 64 * KEY_PITCH;
const uint first_row = (uint)group % ROW_TILES * TILE_M, strip = thread / 32 * M_TILES * 16;
const uint head = (uint)group / ROW_TILES * HEADS + team, g = head % GROUPS, position = head / GROUPS;

STAGE_ROWS(QUERY, queries, TILE_M, QUERY_AT, KEY_PITCH, DEPTH)
float sums[M_TILES][N_TILES * 8], peak[M_TILES][2], total[M_TILES][2];
UNROLL for (int m = 0; m < M_TILES; m++) {
    UNROLL for (int i = 0; i < N_TILES * 8; i++) sums[m][i] = 0.0f;
    peak[m][0] = peak[m][1] = -FLT_MAX;
    total[m][0] = total[m][1] = 0.0f;
}
ROLLED for (uint first_key = 0; first_key < KEYS; first_key += 64) {
    if (first_key) barrier(CLK_LOCAL_MEM_FENCE);
    float8 bias[M_TILES][2][2];
    UNROLL for (int r = 0; r < 2 * M_TILES; r++) UNROLL for (int i = 0; i < 2; i++) {
        const uint j = first_key / 8 + i * 4 + lane % 4;
        BIAS(bias[r / 2][r % 2][i], position, g, QUERY_AT(strip + r * 8 + lane / 4), min(j, (KEYS - 1u) / 8));
        if (KEYS % 64 && j > (KEYS - 1u) / 8) bias[r / 2][r % 2][i] = -INFINITY;
    }
    STAGE_ROWS(KEY, keys, 64, KEY_AT, KEY_PITCH, DEPTH)
    STAGE_ROWS(VALUE, values, 64, KEY_AT, VALUE_PITCH, WIDTH)
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLL for (int m = 0; m < M_TILES; m++) {
        float scores[32];
        UNROLL for (int i = 0; i < 32; i++) scores[i] = 0.0f;
        UNROLL for (int k = 0; k < K_TILES; k++) {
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
            float2 pairs[8];
            float highest = peak[m][lower];
            UNROLL for (int s = 0; s < 8; s++) {
                const float8 eight = bias[m][lower][s / 4];
                const float4 four = s & 2 ? eight.hi : eight.lo;
                const float2 products = (float2)(scores[s * 4 + lower * 2], scores[s * 4 + lower * 2 + 1]);
                pairs[s] = products * SCALE + (s & 1 ? four.hi : four.lo);
                highest = fmax(highest, fmax(pairs[s].x, pairs[s].y));
            }
            highest = fmax(highest, exchange(highest, 1));
            highest = fmax(highest, exchange(highest, 2));
            const float fade = EXP(float, peak[m][lower] - highest);
            peak[m][lower] = highest;
            total[m][lower] *= fade;
            UNROLL for (int n = 0; n < N_TILES * 2; n++) {
                sums[m][n * 4 + lower * 2] *= fade;
                sums[m][n * 4 + lower * 2 + 1] *= fade;
            }
            UNROLL for (int s = 0; s < 8; s++) {
                const float2 weight = EXP(float2, pairs[s] - highest);
                total[m][lower] += weight.x + weight.y;
                weights[s * 2 + lower] = narrow2(weight);
            }
        }
        UNROLL for (int s = 0; s < 4; s++) {
            const uint4 left = (uint4)(weights[s * 4], weights[s * 4 + 1], weights[s * 4 + 2], weights[s * 4 + 3]);
            UNROLL for (int n = 0; n < N_TILES; n++) {
                const uint piece = (s * 16 + lane % 16) * VALUE_PITCH + n * 2 + lane / 16;
                const uint4 right = load_matrices_transposed(LOCAL_ADDRESS(values + piece));
                mma(sums[m] + n * 8, left, right.lo);
                mma(sums[m] + n * 8 + 4, left, right.hi);
            }
        }
    }
}
UNROLL for (int m = 0; m < M_TILES; m++) UNROLL for (int lower = 0; lower < 2; lower++) {
    const uint row = first_row + strip + m * 16 + lower * 8 + lane / 4;
    float all = total[m][lower];
    all += exchange(all, 1);
    all += exchange(all, 2);
    UNROLL for (int n = 0; n < N_TILES * 2; n++) {
        const float2 pair = (float2)(sums[m][n * 4 + lower * 2], sums[m][n * 4 + lower * 2 + 1]) * (1.0f / all);
        if (row < ROWS && n * 4 + lane % 4 < CHUNKS) EPILOGUE(pair, position, g, row, n * 4 + lane % 4);
    }
}
