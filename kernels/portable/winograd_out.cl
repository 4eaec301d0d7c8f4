// The last of Winograd's three steps. A work-item turns two channels of one patch's 36 products, ELEMENT,
// into 4x4 points of a HEIGHT x WIDTH map, and finishes them.
#define ROW(x) patch_of[line][x]
#define COLUMN(y) patch_of[y][line]
const uint item = group * THREADS + THREAD, j = item % CHUNKS;
const uint patch = item / CHUNKS % PATCHES, position = item / (CHUNKS * PATCHES);
if (position < rows) {
    float2 patch_of[6][6];
    UNROLL for (int line = 0; line < 6; line++) {
        UNROLL for (int y = 0; y < 6; y++) ELEMENT(COLUMN(y), position, y * 6 + line, patch, j);
        WINOGRAD_BACK(float2, COLUMN, COLUMN)
    }
    UNROLL for (int line = 0; line < 4; line++) {
        WINOGRAD_BACK(float2, ROW, ROW)
        const uint y = patch / ACROSS * 4 + line, x = patch % ACROSS * 4;
        UNROLL for (int i = 0; i < 4; i++)
            if (y < HEIGHT && x + i < WIDTH) EPILOGUE(ROW(i), position, 0, y * WIDTH + x + i, j);
    }
}
