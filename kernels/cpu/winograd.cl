// A 3x3 convolution by Winograd's F(4x4, 3x3), all three steps in one work-item's cache.
//
// It transforms BLOCK patches of ELEMENT, counted on through the positions. Then, for each panel of VECTORS
// vectors in one of PARTS ranges of the columns, it does the 36 products and transforms them back.
// The planes of both scratch arrays lie one vector more than their size apart, or they would share cache sets.
//
// The transform makes weights four times as large. With HALF_TRANSFORMED, they are stored transformed along y only, as
// 6 x 3 taps. With FEW_PATCHES, they are then transformed along x in registers, and otherwise into scratch.
#define DEEP CEIL(DEPTH, LANES)
#define PANELS CEIL(CHUNKS, VECTORS)
#define FACTOR_PLANE (BLOCK * DEEP + 1)
#define PRODUCT_PLANE (BLOCK * VECTORS + 1)
#define LINE(i) line[i]
#define ROW(x) patch_of[y][x]
#define COLUMN(y) patch_of[y][x]
#define FACTOR(y) factors[((y) * 6 + x) * FACTOR_PLANE + p * DEEP + j]
#define PRODUCT(y) products[((y) * 6 + x) * PRODUCT_PLANE + p * VECTORS + v]
local vector *const factors = (local vector *)scratch;       // [36][BLOCK][DEEP]
local vector *const products = factors + 36 * FACTOR_PLANE;  // [36][BLOCK][VECTORS]
for (int tile = group; tile < CEIL(rows * PATCHES, BLOCK) * PARTS; tile += groups) {
    const int part = tile % PARTS, first = tile / PARTS * BLOCK, count = min(BLOCK, rows * PATCHES - first);
    ROLLED for (int p = 0; p < CEIL(count, HELD) * HELD; p++) {
        const uint number = first + min(p, count - 1), position = number / PATCHES, patch = number % PATCHES;
        ROLLED for (int j = 0; j < DEEP; j++) {
            vector patch_of[6][6], line[6];
            UNROLL for (int y = 0; y < 6; y++) {
                UNROLL for (int x = 0; x < 6; x++)
                    ELEMENT(line[x], position, patch / ACROSS * 4 + y, patch % ACROSS * 4 + x, j);
                WINOGRAD_FORWARD(vector, LINE, ROW)
            }
            UNROLL for (int x = 0; x < 6; x++) WINOGRAD_FORWARD(vector, COLUMN, FACTOR)
        }
    }
    ROLLED for (int panel = part * PANELS / PARTS; panel < (part + 1) * PANELS / PARTS; panel++) {
        const int chunk = panel * VECTORS;
#if FEW_PATCHES
        // BLOCK is HELD. A pass takes three points: 0, 1 and -1, or 2, -2 and infinity.
        ROLLED for (int y = 0; y < 6; y++) UNROLL for (int pass = 0; pass < 2; pass++) {
            vector sums[3][HELD][VECTORS];
            UNROLL for (int x = 0; x < 3; x++) CLEAR(sums[x]);
            const int e = y * 6 + pass * 3;
            local const float *const left = (local const float *)(factors + e * FACTOR_PLANE);
            ROLLED for (int k = 0; k < DEPTH; k++) {
                // Each pass prefetches half of the next line's weights, so that memory is busy during both.
                const int ahead = (((panel * 6 + y + 1) * 2 + pass) * DEPTH + k) * (3 * VECTORS * LANES / 2);
                UNROLL for (int i = 0; i < 3 * VECTORS * LANES / 2; i += 16) PREFETCH(WEIGHTS + ahead + i);
                vector right[VECTORS][3];
                UNROLL for (int v = 0; v < VECTORS; v++) {
                    vector g[3];
                    UNROLL for (int x = 0; x < 3; x++) RIGHT(g[x], 0, 0, y * 3 + x, k, chunk + v);
                    const vector even = pass ? g[0] + 4.0f * g[2] : g[0] + g[2];
                    right[v][0] = pass ? even + 2.0f * g[1] : g[0];
                    right[v][1] = pass ? even - 2.0f * g[1] : even + g[1];
                    right[v][2] = pass ? g[2] : even - g[1];
                }
                UNROLL for (int x = 0; x < 3; x++) UNROLL for (int r = 0; r < HELD; r++) {
                    const float factor = left[(x * FACTOR_PLANE + r * DEEP) * LANES + k];
                    UNROLL for (int v = 0; v < VECTORS; v++) sums[x][r][v] += factor * right[v][x];
                }
            }
            UNROLL for (int x = 0; x < 3; x++) {
                const float scale = pass ? (x < 2 ? 1.0f / 24 : 1.0f) : (x ? -1.0f / 6 : 0.25f);
                UNROLL for (int r = 0; r < HELD; r++) UNROLL for (int v = 0; v < VECTORS; v++)
                    products[(e + x) * PRODUCT_PLANE + r * VECTORS + v] = scale * sums[x][r][v];
            }
        }
#else
        ROLLED for (int e = 0; e < 36; e++) {
#if HALF_TRANSFORMED
            local vector *const plane = products + 36 * PRODUCT_PLANE;  // [DEPTH][VECTORS]
            const int y = e / 6, x = e % 6;
            const float point = x < 3 ? (x == 2 ? -1.0f : x) : x == 3 ? 2.0f : -2.0f;
            const float scale = x == 0 ? 0.25f : x < 3 ? -1.0f / 6 : x < 5 ? 1.0f / 24 : 0.0f;
            const float3 row = (float3)(scale, scale * point, x == 5 ? 1.0f : scale * point * point);
            ROLLED for (int k = 0; k < DEPTH; k++) UNROLL for (int v = 0; v < VECTORS; v++) {
                vector g[3];
                UNROLL for (int i = 0; i < 3; i++) RIGHT(g[i], 0, 0, y * 3 + i, k, chunk + v);
                plane[k * VECTORS + v] = row.x * g[0] + row.y * g[1] + row.z * g[2];
            }
#endif
            ROLLED for (int top = 0; top < count; top += HELD) {
                vector sums[HELD][VECTORS];
                CLEAR(sums);
                local const float *const left = (local const float *)(factors + e * FACTOR_PLANE + top * DEEP);
#if HALF_TRANSFORMED
                // Each tile prefetches its share of the next line's weights, so that memory is busy all the time.
                const int tiles = 6 * CEIL(BLOCK, HELD), own = x * CEIL(BLOCK, HELD) + top / HELD;
                const int ahead = ((panel * 6 + y + 1) * tiles + own) * (long)(DEPTH * 3 * VECTORS * LANES) / tiles;
                _Pragma("unroll 2") for (int k = 0; k < DEPTH; k++) {
                    PREFETCH(WEIGHTS + ahead + k * CEIL(3 * VECTORS * LANES, tiles));
                    UNROLL for (int r = 0; r < HELD; r++) UNROLL for (int v = 0; v < VECTORS; v++)
                        sums[r][v] += left[r * DEEP * LANES + k] * plane[k * VECTORS + v];
                }
#else
                MULTIPLY(sums, left, DEEP * LANES, 0, 0, e, chunk)
#endif
                UNROLL for (int r = 0; r < HELD; r++) UNROLL for (int v = 0; v < VECTORS; v++)
                    products[e * PRODUCT_PLANE + (top + r) * VECTORS + v] = sums[r][v];
            }
        }
#endif
        ROLLED for (int p = 0; p < count; p++) {
            const uint number = first + p, position = number / PATCHES, patch = number % PATCHES;
            const int top = patch / ACROSS * 4, side = patch % ACROSS * 4;
            ROLLED for (int v = 0; v < min(VECTORS, CHUNKS - chunk); v++) {
                vector patch_of[4][6], line[4];
                UNROLL for (int x = 0; x < 6; x++) WINOGRAD_BACK(vector, PRODUCT, COLUMN)
                ROLLED for (int y = 0; y < (HEIGHT % 4 ? min(4, HEIGHT - top) : 4); y++) {
                    WINOGRAD_BACK(vector, ROW, LINE)
                    UNROLL for (int x = 0; x < 4; x++)
                        if (WIDTH % 4 == 0 || side + x < WIDTH)
                            EPILOGUE(line[x], position, 0, (top + y) * WIDTH + side + x, chunk + v);
                }
            }
        }
    }
}
