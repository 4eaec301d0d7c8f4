// A dense layer of b2b_gemm.cl whose source, of K_TILES x 16 held channels, stays in registers.
//
// It computes BLOCKS x 32 columns at a time. If GATED, the same instructions compute those columns of a second layer,
// which the epilogue sees as `gate`. If it FEEDS the next layer, each 64 columns go straight into that one's totals.
#if FEEDS
START_TOTALS
#endif
{
    uint4 left[K_TILES];
    WARP_BARRIER;
    UNROLL for (int k = 0; k < K_TILES; k++) left[k] = LOAD_SLICE(0, k);
    WARP_BARRIER;
    ROLLED for (uint first_block = 0; first_block < CHUNKS / 4; first_block += BLOCKS) {
        float sums[(1 + GATED) * BLOCKS * 16];
        START_BLOCKS
        UNROLL for (int first = 0; first < K_TILES; first += 4)
            MULTIPLY(OWN_, sums, left + first, K_TILES - first < 4 ? K_TILES - first : 4, first == 0, first)
        WGMMA_AWAIT_OF(OWN_, sums);
        LEAVE_STAGE
        FINISH_BLOCKS(EIGHT_SUMS(sums + b * 16 + 2 * r), EIGHT_SUMS(sums + (GATED * BLOCKS + b) * 16 + 2 * r), FEEDS ? 0 : first_block)
#if FEEDS
        ADD_TO_TOTALS(0, )
#endif
    }
}
