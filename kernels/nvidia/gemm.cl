// 1x1 convolutions and dense layers with wgmma. tile.cl has the weights, and wgmma_loop.cl the method.
//
// SOURCE: [row][PITCH] half, K_TILES x 16 channels wide. A stage holds it in blocks of 64 channels, swizzled.
// The weights have zeros up to a whole step.
#define TAPS 1
#include "nvidia/tile.cl"
#define SOURCE_BYTES (SLICES * TILE_M * 32)
#define STRIP_AT(strip) ((strip) * 64 * 8)
#define LEFT_AT(start, slice) SWIZZLED_AT((start) + (slice) / 4 * TILE_M * 8 + (slice) % 4 * 2, 8, 64)
#define FIND_SOURCE                                                                                          \
    const int rows_left = rows * ROWS - (int)(first_row + thread / 8);                                       \
    const uint own_piece = thread / 8 * 128 + (thread % 8 ^ thread / 8 % 8) * 16;                            \
    global const half *const own_source = SOURCE + (uint)((first_row + thread / 8) * PITCH + thread % 8 * 8);
// Eight threads copy one row of a block. Rows past the batch are left as they are, and their results dropped.
#define FETCH_SOURCE(step, to)                                                                               \
    UNROLL for (int r = 0; r < TILE_M; r += THREADS / 8) if (r < rows_left)                                  \
    UNROLL for (int b = 0; b < SLICES / 4; b++) {                                                            \
        const uint at = (to) + own_piece + (b * TILE_M + r) * 128, k = (step) * SLICES * 16 + b * 64;        \
        const bool inside = k + thread % 8 * 8 < K_TILES * 16;                                               \
        if (K_TILES % SLICES) copy_async_or_zeros(at, inside ? own_source + k + r * PITCH : SOURCE, inside); \
        else copy_async(at, own_source + k + r * PITCH);                                                     \
    }
#define ROW_AT(r) (first_row + TILE_ROW(r))
#define IS_ROW(r) true
#include "nvidia/wgmma_loop.cl"
