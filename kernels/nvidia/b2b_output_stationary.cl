// A dense layer of b2b_gemm.cl whose sums all stay in registers, while its source passes 64 channels at a time.
//
// Either the layer before has fed it, or it streams DEPTH x 64 channels of a SOURCE in global memory through the held rows.
#define PLACES (HELD / 2)
#define FETCH_SOURCE(at, place) {                                                                    \
    if ((at) < DEPTH) UNROLL for (int b = 0; b < 2; b++) FETCH_BLOCK(2 * (place) + b, SOURCE, PITCH, 2 * (at) + b) \
    COMMIT_COPIES;                                                                                   \
}
#ifdef SOURCE
WARP_BARRIER;
UNROLL for (int at = 0; at < PLACES; at++) FETCH_SOURCE(at, at)
START_TOTALS
ROLLED for (uint at = 0, place = 0; at < DEPTH; at++, place = place + 1 == PLACES ? 0 : place + 1) {
    AWAIT_COPIES(PLACES - 1);
    ADD_TO_TOTALS(2 * place, FETCH_SOURCE(at + PLACES, place))
}
#endif
const uint first_block = 0;
START_BLOCKS
FINISH_BLOCKS(EIGHT_SUMS(totals[b / (PART_N / 32)] + b % (PART_N / 32) * 16 + 2 * r), 0.0f, 0)
