// The last of Winograd's three steps. A work-item turns two channels of one patch's products, ELEMENT,
// into SIDE x SIDE points of a HEIGHT x WIDTH map, and finishes them.
#define SPAN (SIDE + 2)
#define ROW(x) patch_of[line][x]
#define COLUMN(y) patch_of[y][line]
const uint item = group * THREADS + THREAD, j = item % CHUNKS;
const uint patch = item / CHUNKS % PATCHES, position = item / (CHUNKS * PATCHES);
if (position < rows) {
    float2 patch_of[SPAN][SPAN];
    UNROLL for (int line = 0; line < SPAN; line++) {
        UNROLL for (int y = 0; y < SPAN; y++) ELEMENT(COLUMN(y), position, y * SPAN + line, patch, j);
        TRANSFORM(float2, COLUMN, COLUMN)
    }
    UNROLL for (int line = 0; line < SIDE; line++) {
        TRANSFORM(float2, ROW, ROW)
        const uint y = patch / ACROSS * SIDE + line, x = patch % ACROSS * SIDE;
        UNROLL for (int i = 0; i < SIDE; i++)
            if (y < HEIGHT && x + i < WIDTH) EPILOGUE(ROW(i), position, 0, y * WIDTH + x + i, j);
    }
}
