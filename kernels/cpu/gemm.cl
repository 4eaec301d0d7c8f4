// Convolutions and matrix products: result[m][n] = sum over taps t and depth k of LEFT[m][t][k] * RIGHT[t][k][n].
//
// The rows of all positions form one tall matrix, STRIDE rows to a position. A work-item gathers BLOCK rows into
// scratch, padding and all, and then multiplies them by one of PARTS ranges of the columns.
#define PADDED (CEIL(DEPTH, LANES) * LANES)
#define PANELS CEIL(CHUNKS, VECTORS)
local float *const left = (local float *)scratch;  // [BLOCK][TAPS][PADDED]
const int blocks = CEIL(rows * STRIDE, BLOCK);
for (int tile = group; tile < blocks * GROUPS * PARTS; tile += groups) {
    const int part = tile % PARTS, first = tile / PARTS % blocks * BLOCK, g = GROUPS > 1 ? tile / PARTS / blocks : 0;
    const int count = min(BLOCK, STRIDE == ROWS ? rows * ROWS - first : ROWS - first % STRIDE);
    ROLLED for (int r = 0; r < CEIL(count, HELD) * HELD; r++) {
        const uint row = first + min(r, count - 1);
        ROLLED for (int t = 0; t < TAPS; t++) {
            for (int j = 0; j < PADDED / LANES; j++)
                LEFT(((local vector *)(left + (r * TAPS + t) * PADDED))[j], row / STRIDE, g, row % STRIDE, t, j);
        }
    }
    ROLLED for (int panel = part * PANELS / PARTS; panel < (part + 1) * PANELS / PARTS; panel++) {
        const int chunk = panel * VECTORS;
        ROLLED for (int top = 0; top < count; top += HELD) {
            vector sums[HELD][VECTORS], done[HELD][VECTORS];
            CLEAR(sums);
            ROLLED for (int t = 0; t < TAPS; t++)
                MULTIPLY(sums, left + (top * TAPS + t) * PADDED, TAPS * PADDED, first / STRIDE, g, t, chunk)
            // A copy that loops may index: the sums themselves stay in registers, and EPILOGUE is compiled once.
            UNROLL for (int r = 0; r < HELD; r++) UNROLL for (int v = 0; v < VECTORS; v++) done[r][v] = sums[r][v];
            ROLLED for (int r = 0; r < min(HELD, count - top); r++) {
                const uint row = first + top + r;
                ROLLED for (int v = 0; v < min(VECTORS, CHUNKS - chunk); v++)
                    EPILOGUE(done[r][v], row / STRIDE, g, row % STRIDE, chunk + v);
            }
        }
    }
}
