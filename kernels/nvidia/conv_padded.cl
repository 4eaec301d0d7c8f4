// Convolutions of stride 1 with wgmma, over a map that is padded in local memory. tile.cl has the weights.
//
// SOURCE: [position][HEIGHT][WIDTH][PITCH] half. A stage holds STEP_K x 16 channels of it, swizzled, in a slot for each
// place. A line of the map takes LINE slots, and the zeros after one line also come before the next. A tap is then an
// offset to a descriptor, so the main loop computes no addresses. In return, the slots between lines get results too.
//
// A position has STRIPS strips of 64 results, each 8 of which start EIGHT slots after the last: a whole line if the
// results are 8 across. A tile has some strips of one position, or all those of several, in SPAN slots for each.
#define TAPS (SIZE_Y * SIZE_X)
#include "nvidia/tile.cl"
#define STEP_K (SLICES / TAPS)
#define OWN_STRIPS (TILE_M / 64 < STRIPS ? TILE_M / 64 : STRIPS)
#define SLOT (STEP_K * 2)  // pieces of 8 channels
#define SOURCE_PIECES (TILE_M / 64 / OWN_STRIPS * SPAN * SLOT)
#define SOURCE_BYTES (CEIL(SOURCE_PIECES, 64) * 1024)
#define STRIP_AT(strip) (((strip) / OWN_STRIPS * SPAN + (strip) % OWN_STRIPS * 8 * EIGHT) * SLOT)
#define TAP_AT(tap) (((tap) / SIZE_X * DILATION_Y * LINE + (tap) % SIZE_X * DILATION_X) * SLOT)
#define LEFT_AT(start, slice) SWIZZLED_AT((start) + TAP_AT((slice) % TAPS) + (slice) / TAPS * 2, SLOT, EIGHT * SLOT)
// Each thread copies the same pieces of 8 channels in every step. `from` is negative for padding.
#define FIND_SOURCE                                                                                          \
    int from[CEIL(SOURCE_PIECES, THREADS)];                                                                  \
    const uint own_piece = (thread ^ thread / 8 % SLOT) * 16;                                                \
    UNROLL for (int u = 0; u < CEIL(SOURCE_PIECES, THREADS); u++) {                                          \
        const uint slot = (u * THREADS + thread) / SLOT, position = first_position + slot / SPAN;            \
        const uint at = first_slot + slot % SPAN + (LINE - BEFORE_X), y = at / LINE - (BEFORE_Y + 1), x = at % LINE; \
        const bool inside = position < rows && y < HEIGHT && x < WIDTH;                                      \
        from[u] = fresh(inside ? ((position * HEIGHT + y) * WIDTH + x) * PITCH + thread % SLOT * 8 : -1);    \
    }
#define FETCH_SOURCE(step, to)                                                                               \
    UNROLL for (int u = 0; u < CEIL(SOURCE_PIECES, THREADS); u++)                                            \
        if ((u + 1) * THREADS <= SOURCE_PIECES || u * THREADS + thread < SOURCE_PIECES)                      \
            copy_async_or_zeros((to) + own_piece + u * THREADS * 16,                                         \
                                SOURCE + (step) * SLOT * 8 + max(from[u], 0), from[u] >= 0);
#define RESULT_SLOT(r) (first_slot + TILE_ROW(r) % (OWN_STRIPS * 64) / 8 * EIGHT + lane / 4)
#define IS_ROW(r) (RESULT_SLOT(r) % LINE < ACROSS && RESULT_SLOT(r) / LINE < ROWS / ACROSS)
#define ROW_AT(r)                                                                                            \
    ((first_position + TILE_ROW(r) / (OWN_STRIPS * 64)) * ROWS                                               \
     + min(RESULT_SLOT(r) / LINE * ACROSS + RESULT_SLOT(r) % LINE, ROWS - 1u))

const uint first_position = first_row / 64 / STRIPS;
const uint first_slot = OWN_STRIPS < STRIPS ? first_row / 64 % STRIPS * 8 * EIGHT : 0;
#include "nvidia/wgmma_loop.cl"
