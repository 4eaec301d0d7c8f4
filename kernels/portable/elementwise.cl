// Pointwise work and data movement: EPILOGUE on each of a position's ROWS x CHUNKS vectors.
// A work-group takes SPAN vectors at a time. ROWS_FIRST puts neighbouring work-items on neighbouring rows.
const int count = rows * ROWS * CHUNKS;
for (int first = group * SPAN; first < count; first += groups * SPAN) {
    const int end = min(first + SPAN, count);
    ROLLED for (int i = first + THREAD; i < end; i += THREADS) {
        const uint position = (uint)i / (ROWS * CHUNKS), item = (uint)i % (ROWS * CHUNKS);
        EPILOGUE(0.0f, position, 0, ROWS_FIRST ? item % ROWS : item / CHUNKS, ROWS_FIRST ? item / ROWS : item % CHUNKS);
    }
}
