// Reductions, pooling, depthwise convolution and small inner products: each result COMBINEs TERMS vectors.
//
// With ALONG, the vectors' LANES lie along the reduced axis, DEEP vectors to a row, and are combined at the end.
// Without it, they are neighbouring results. PARTS work-items share a result's terms, and meet in scratch.
// A work-group takes PASSES x THREADS / PARTS results at a time.
#define SLOTS (THREADS / PARTS)
const int count = rows * ROWS * CHUNKS;
const int part = ALONG ? THREAD % PARTS : THREAD / SLOTS, slot = ALONG ? THREAD / PARTS : THREAD % SLOTS;
for (int first = group * PASSES * SLOTS; first < count; first += groups * PASSES * SLOTS) {
    ROLLED for (int pass = 0; pass < PASSES && first + pass * SLOTS < count; pass++) {
        const int wanted = first + pass * SLOTS + slot;
        const uint item = min(wanted, count - 1), position = item / (ROWS * CHUNKS);
        const uint m = item / CHUNKS % ROWS, j = item % CHUNKS;
        vector sums = (vector)(IDENTITY);
#if THREADS > 1 && PARTS == 1 && TERMS <= 9
        // Unrolled, a 3x3 window's offsets are constants, and all its loads are under way at once.
        _Pragma("unroll")
#else
        OVERLAPPED
#endif
        for (uint i = part; i < TERMS; i += PARTS) {
            vector term;
#if ALONG
            TERM(term, position, m, i / DEEP, j, i % DEEP);
#else
            TERM(term, position, m, i, j);
#endif
            sums = COMBINE(sums, term);
        }
#if !ALONG || LANES == 1
        total sum = sums;
#else
#if LANES == 16
        const float8 sums8 = COMBINE(sums.lo, sums.hi);
#elif LANES == 8
        const float8 sums8 = sums;
#endif
#if LANES >= 8
        const float4 sums4 = COMBINE(sums8.lo, sums8.hi);
#elif LANES == 4
        const float4 sums4 = sums;
#endif
#if LANES >= 4
        const float2 sums2 = COMBINE(sums4.lo, sums4.hi);
#else
        const float2 sums2 = sums;
#endif
        total sum = COMBINE(sums2.x, sums2.y);
#endif
#if PARTS > 1
        local total *const partial = (local total *)scratch;
        partial[part * SLOTS + slot] = sum;
        barrier(CLK_LOCAL_MEM_FENCE);
        if (part == 0) {
            _Pragma("unroll 8") for (int other = 1; other < PARTS; other++)
                sum = COMBINE(sum, partial[other * SLOTS + slot]);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
#endif
        if (part == 0 && wanted < count) EPILOGUE(sum, position, 0, m, j);
    }
}
