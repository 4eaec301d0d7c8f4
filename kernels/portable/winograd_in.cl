// The first of Winograd's three steps. A work-item transforms two channels of one patch of ELEMENT, SPAN square.
// TARGET: [position][SPAN x SPAN][PATCHES][PITCH] float. Patches step by SIDE, ACROSS of them to a row.
#define SPAN (SIDE + 2)
#define ROW(x) patch_of[line][x]
#define COLUMN(y) patch_of[y][line]
const uint item = group * THREADS + THREAD, j = item % CHUNKS;
const uint patch = item / CHUNKS % PATCHES, position = item / (CHUNKS * PATCHES);
if (position < rows) {
    float2 patch_of[SPAN][SPAN];
    UNROLL for (int line = 0; line < SPAN; line++) {
        UNROLL for (int x = 0; x < SPAN; x++)
            ELEMENT(ROW(x), position, patch / ACROSS * SIDE + line, patch % ACROSS * SIDE + x, j);
        TRANSFORM(float2, ROW, ROW)
    }
    global float *const target = TARGET + (position * SPAN * SPAN * PATCHES + patch) * PITCH + j * 2;
    UNROLL for (int line = 0; line < SPAN; line++) {
        TRANSFORM(float2, COLUMN, COLUMN)
        UNROLL for (int y = 0; y < SPAN; y++)
            STORE_FLOAT(2, global, target + (y * SPAN + line) * PATCHES * PITCH, COLUMN(y));
    }
}
