// What Winograd's transform kernels do with one patch, SPAN square, of two channels: chunk `j` of `patch` of `position`.
// Patches step by SIDE over a HEIGHT x WIDTH map, ACROSS of them to a row.
#define SPAN (SIDE + 2)
#define PATCH_ROW(x) patch_of[line][x]
#define PATCH_COLUMN(y) patch_of[y][line]

// READ(target, position, y, x, j) counts from the first patch's corner. TARGET: [position][SPAN x SPAN][PATCHES][PITCH].
#define TRANSFORM_FORWARD(READ) {                                                                           \
    float2 patch_of[SPAN][SPAN];                                                                            \
    UNROLL for (int line = 0; line < SPAN; line++) {                                                        \
        UNROLL for (int x = 0; x < SPAN; x++)                                                               \
            READ(PATCH_ROW(x), position, patch / ACROSS * SIDE + line, patch % ACROSS * SIDE + x, j);       \
        FORWARD(float2, PATCH_ROW, PATCH_ROW)                                                               \
    }                                                                                                       \
    global float *const target = TARGET + (position * SPAN * SPAN * PATCHES + patch) * PITCH + j * 2;       \
    UNROLL for (int line = 0; line < SPAN; line++) {                                                        \
        FORWARD(float2, PATCH_COLUMN, PATCH_COLUMN)                                                         \
        UNROLL for (int y = 0; y < SPAN; y++)                                                               \
            STORE_FLOAT(2, global, target + (y * SPAN + line) * PATCHES * PITCH, PATCH_COLUMN(y));          \
    }                                                                                                       \
}

// From the products, ELEMENT, to the points of the map, each of which goes to FINISH(result, position, 0, point, j).
// The last patches hang over the map's edge. Loads do not move across a branch, so a patch takes four and not one for
// each point: what every patch has, and then what the last one across, the last one down, or either, lacks.
#define LAST_WIDTH ((WIDTH - 1) % SIDE + 1)
#define LAST_HEIGHT ((HEIGHT - 1) % SIDE + 1)
#define FINISH_PART(FINISH, top, bottom, first, end)                                                        \
    UNROLL for (int y = top; y < bottom; y++) UNROLL for (int x = first; x < end; x++)                      \
        FINISH(patch_of[y][x], position, 0, corner + y * WIDTH + x, j);
#define TRANSFORM_BACK(FINISH) {                                                                            \
    float2 patch_of[SPAN][SPAN];                                                                            \
    UNROLL for (int line = 0; line < SPAN; line++) {                                                        \
        UNROLL for (int y = 0; y < SPAN; y++) ELEMENT(PATCH_COLUMN(y), position, y * SPAN + line, patch, j); \
        BACK(float2, PATCH_COLUMN, PATCH_COLUMN)                                                            \
    }                                                                                                       \
    UNROLL for (int line = 0; line < SIDE; line++) BACK(float2, PATCH_ROW, PATCH_ROW)                       \
    const uint corner = (patch / ACROSS * WIDTH + patch % ACROSS) * SIDE;                                   \
    const bool is_wide = patch % ACROSS < ACROSS - 1, is_tall = patch < PATCHES - ACROSS;                   \
    FINISH_PART(FINISH, 0, LAST_HEIGHT, 0, LAST_WIDTH)                                                      \
    if (is_wide) FINISH_PART(FINISH, 0, LAST_HEIGHT, LAST_WIDTH, SIDE)                                      \
    if (is_tall) FINISH_PART(FINISH, LAST_HEIGHT, SIDE, 0, LAST_WIDTH)                                      \
    if (is_wide && is_tall) FINISH_PART(FINISH, LAST_HEIGHT, SIDE, LAST_WIDTH, SIDE)                        \
}
