// Where a row of a convolution's result, counted on through all positions, finds its taps in the source.
#define TAPS (SIZE_Y * SIZE_X)
#define TAP_ROWS(tap) ((tap) / SIZE_X * DILATION_Y * WIDTH + (tap) % SIZE_X * DILATION_X)
#define TOP(row) ((int)((row) % ROWS / ACROSS) * STRIDE_Y - BEFORE_Y)
#define SIDE(row) ((int)((row) % ROWS % ACROSS) * STRIDE_X - BEFORE_X)
#define CORNER(row) (((int)((row) / ROWS) * HEIGHT + TOP(row)) * WIDTH + SIDE(row))
// Sets a bit of `mask` for each tap that is on the map, and not in its padding.
#define FIND_TAPS(mask, row) {                                                                                \
    uint line = 0;                                                                                            \
    UNROLL for (int x = 0; x < SIZE_X; x++) line |= (uint)((uint)(SIDE(row) + x * DILATION_X) < WIDTH) << x;  \
    mask = 0;                                                                                                 \
    UNROLL for (int y = 0; y < SIZE_Y; y++)                                                                   \
        mask |= (uint)(TOP(row) + y * DILATION_Y) < HEIGHT ? line << y * SIZE_X : 0;                          \
}
