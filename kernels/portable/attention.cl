// softmax(SCALE * QUERY KEY' + BIAS) VALUE, with an online softmax. The scores never leave the registers.
//
// A work-group takes one head of one position. A work-item holds OWN whole queries and their sums, so it needs nothing
// from its neighbours. The KEYS pass through local memory, BLOCK at a time, and are scored four at a time.
// Weights are relative to a row's `peak`. With LAZY, that is raised only when a score passes it by HEADROOM.
#define VECTORS CEIL(DEPTH, 4)
#define ROW_TILES CEIL(ROWS, THREADS * OWN)
#define ROW_AT(r) (first_row + (r) * THREADS)
#define HEADROOM 8.0f
#define STAGE(READ, to, count)                                                  \
    OVERLAPPED for (uint i = THREAD; i < BLOCK * (count); i += THREADS)         \
        READ(to[i], position, g, min(first_key + i / (count), KEYS - 1u), i % (count));

local float4 *const keys = (local float4 *)scratch, *const values = keys + BLOCK * VECTORS;
const uint first_row = (uint)group % ROW_TILES * (THREADS * OWN) + THREAD;
const uint g = (uint)group / ROW_TILES % GROUPS, position = (uint)group / (ROW_TILES * GROUPS);

float4 queries[OWN][VECTORS], sums[OWN][CHUNKS];
float peak[OWN], total[OWN];
UNROLL for (int r = 0; r < OWN; r++) {
    UNROLL for (int j = 0; j < VECTORS; j++) QUERY(queries[r][j], position, g, min(ROW_AT(r), ROWS - 1u), j);
    UNROLL for (int j = 0; j < CHUNKS; j++) sums[r][j] = 0.0f;
    peak[r] = -FLT_MAX;
    total[r] = 0.0f;
}
ROLLED for (uint first_key = 0; first_key < KEYS; first_key += BLOCK) {
    barrier(CLK_LOCAL_MEM_FENCE);
    STAGE(KEY, keys, VECTORS)
    STAGE(VALUE, values, CHUNKS)
    barrier(CLK_LOCAL_MEM_FENCE);
    ROLLED for (uint s = 0; s < min((uint)BLOCK, KEYS - first_key); s += 4) {
        float4 scores[OWN], weights[OWN];
        float products[OWN][4];
        UNROLL for (int r = 0; r < OWN; r++) {
            BIAS(scores[r], position, g, min(ROW_AT(r), ROWS - 1u), (first_key + s) / 4);
            UNROLL for (int i = 0; i < 4; i++) products[r][i] = 0.0f;
        }
        UNROLL for (int j = 0; j < VECTORS; j++) UNROLL for (int i = 0; i < 4; i++) {
            const float4 key = keys[(s + i) * VECTORS + j];
            UNROLL for (int r = 0; r < OWN; r++) {
                const float4 query = queries[r][j];
                products[r][i] = products[r][i] + query.x * key.x + query.y * key.y + query.z * key.z + query.w * key.w;
            }
        }
        float highest[OWN];
        int rises = 0;
        UNROLL for (int r = 0; r < OWN; r++) {
            scores[r] += (float4)(products[r][0], products[r][1], products[r][2], products[r][3]) * SCALE;
            highest[r] = fmax(fmax(fmax(scores[r].x, scores[r].y), fmax(scores[r].z, scores[r].w)), peak[r]);
            rises |= highest[r] > peak[r] + HEADROOM;
        }
        if (rises || !LAZY) UNROLL for (int r = 0; r < OWN; r++) {
            const float fade = EXP(float, peak[r] - highest[r]);
            UNROLL for (int j = 0; j < CHUNKS; j++) sums[r][j] *= fade;
            total[r] *= fade;
            peak[r] = highest[r];
        }
        UNROLL for (int r = 0; r < OWN; r++) {
            weights[r] = EXP(float4, scores[r] - peak[r]);
            total[r] += (weights[r].x + weights[r].y) + (weights[r].z + weights[r].w);
        }
        UNROLL for (int i = 0; i < 4; i++) UNROLL for (int j = 0; j < CHUNKS; j++) {
            const float4 value = values[(s + i) * CHUNKS + j];
            UNROLL for (int r = 0; r < OWN; r++)
                sums[r][j] += (i == 0 ? weights[r].x : i == 1 ? weights[r].y : i == 2 ? weights[r].z : weights[r].w) * value;
        }
    }
}
UNROLL for (int r = 0; r < OWN; r++) if (ROW_AT(r) < ROWS) {
    const float scale = 1.0f / total[r];
    UNROLL for (int j = 0; j < CHUNKS; j++) EPILOGUE(sums[r][j] * scale, position, g, ROW_AT(r), j);
}
