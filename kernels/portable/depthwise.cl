// Depthwise convolution. A work-item computes one vector of channels at RUN neighbouring points of a HEIGHT x WIDTH
// map, so that each weight and each element of a LINE that it loads serves several of them.
// A work-group takes SPAN such items at a time. The last run of a line starts early, and skips what is not its own.
#define RUNS CEIL(WIDTH, RUN)
const int count = rows * HEIGHT * RUNS * CHUNKS;
for (int first = group * SPAN; first < count; first += groups * SPAN) {
    const int end = min(first + SPAN, count);
    ROLLED for (uint item = first + THREAD; item < end; item += THREADS) {
        const uint j = item % CHUNKS, own = item / CHUNKS % RUNS * RUN, x = min(own, (uint)(WIDTH - RUN));
        const uint y = item / (CHUNKS * RUNS) % HEIGHT, position = item / (CHUNKS * RUNS * HEIGHT);
        vector sums[RUN];
        UNROLL for (int i = 0; i < RUN; i++) sums[i] = (vector)(0.0f);
#if THREADS > 1 && TAPS_DOWN <= 3
        UNROLL  // so that all the loads are under way at once
#else
        ROLLED
#endif
        for (int down = 0; down < TAPS_DOWN; down++) {
            vector line[(RUN - 1) * STRIDE + (TAPS_ACROSS - 1) * DILATION + 1], weight;
            LINE(line, position, y, down, x, j);
            UNROLL for (int across = 0; across < TAPS_ACROSS; across++) {
                WEIGHT(weight, position, down * TAPS_ACROSS + across, j);
                UNROLL for (int i = 0; i < RUN; i++) sums[i] += line[i * STRIDE + across * DILATION] * weight;
            }
        }
        UNROLL for (int i = 0; i < RUN; i++)
            if (i >= RUNS * RUN - WIDTH || x + i >= own) EPILOGUE(sums[i], position, 0, y * WIDTH + x + i, j);
    }
}
