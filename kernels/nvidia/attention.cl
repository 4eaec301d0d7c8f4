// softmax(SCALE * QUERY KEY' + BIAS) VALUE on tensor cores. The scores never leave the registers.
//
// A work-group takes HEADS heads of one position, with WARPS warps for each. A warp takes a strip of 16 queries in each
// of PASSES passes. STAGE keys and their values are in local memory at a time; if those are all the KEYS, they stay
// there for every pass. A stage is multiplied in blocks: FIRST_BLOCK keys, and then BLOCK at a time.
//
// With narrow heads, exp2 and the instructions round it take longer than the products. So the queries carry the scale,
// scores are in bits, and they start from the bias. A row's weights are relative to its `peak`, which follows the
// greatest score only when a weight would otherwise overflow a half.
//
// Keys and values: [key / 8][channel / 8][8 keys][8 channels] half, which both ldmatrix and wgmma can read.
// Tensor cores give a lane two neighbours out of every 8 columns. Channels and keys are permuted so that those make up
// one vector in memory: DEPTH_VECTOR channels of a query, WIDTH_VECTOR of a result, and the bias of four keys.
#define PASS_ROWS (WARPS * 16)
#define ROW_TILES CEIL(ROWS, PASS_ROWS * PASSES)
#define KEY_MATRICES (CEIL(DEPTH, 16) * 2)
#define VALUE_MATRICES (CEIL(WIDTH, 16) * 2)
#define MOST_WEIGHT 60000.0f
#define FLOATS(n) float##n
#define PAIRS(name, n) union { FLOATS(n) all; float2 pairs[n / 2]; } name
#define QUERY_AT(lower) min(strip + (lower) * 8 + lane / 4, ROWS - 1u)

// This lane's share of a row, as a word for each matrix. WORD(i) is where to put it.
#define READ_ROW(WORD, READ, row, extent, vector, factor)                                              \
    UNROLL for (int i = 0; i < CEIL(extent, 16) * 2; i += vector / 2) {                                \
        const uint j = i * 8 / vector + lane % 4;                                                      \
        PAIRS(piece, vector);                                                                          \
        READ(piece.all, position, g, row, extent % 16 ? min(j, (extent - 1u) / vector) : j);           \
        if (extent % 16 && j > (extent - 1u) / vector) piece.all = 0.0f;                               \
        UNROLL for (int w = 0; w < vector / 2; w++) WORD(i + w) = checked2(piece.pairs[w] * (factor)); \
    }
#define QUERY_WORD(i) query[(i) * 2 + lower]
#define KEY_WORD(i) keys[(eight * KEY_MATRICES + (i)) * 32 + lane]
#define VALUE_WORD(i) values[(eight * VALUE_MATRICES + (i)) * 32 + lane]

// In bits, for keys 4 j and up. A finite bias stays finite, since it may be all that a row has.
#define READ_BIAS(four, row, j)                                                   \
    BIAS(four, position, g, row, KEYS % STAGE ? min(j, (KEYS - 1u) / 4) : j);     \
    four = four < -FLT_MAX / 2 && four > -INFINITY ? -FLT_MAX : four * M_LOG2E_F; \
    if (KEYS % STAGE && (j) > (KEYS - 1u) / 4) four = -INFINITY;
#if BIAS_BY_ROW
#define START_SCORES(first, count)                                                                 \
    UNROLL for (int s = 0; s < (count) / 16; s++) UNROLL for (int lower = 0; lower < 2; lower++) { \
        const uint j = (first_key + (first)) / 4 + s * 4 + lane % 4;                               \
        float4 four;                                                                               \
        READ_BIAS(four, QUERY_AT(lower), j)                                                        \
        float *const own = scores + s * 8 + lower * 2;                                             \
        own[0] = four.x, own[1] = four.y, own[4] = four.z, own[5] = four.w;                        \
    }
#else
#define START_SCORES(first, count)                                          \
    UNROLL for (int s = 0; s < (count) / 8; s++) {                          \
        const float4 four = bias[(first) / 2 + s * 4 + lane % 4];           \
        float *const own = scores + s * 4;                                  \
        own[0] = four.x, own[1] = four.y, own[2] = four.z, own[3] = four.w; \
    }
#endif

#define FOUR(words) (uint4)((words)[0], (words)[1], (words)[2], (words)[3])
#if WGMMA
// The compiler must not move work on these registers past a fence or a wait.
#define PIN(array, kind, count) UNROLL for (int i = 0; i < (count); i++) __asm__ volatile("" : kind(array[i]) :: "memory");
#define AWAIT_PRODUCTS                                                         \
    __asm__ volatile(HIDDEN("wgmma.wait_group.sync.aligned 0;") ::: "memory"); \
    PIN(sums, "+f", VALUE_MATRICES * 4)
#define MULTIPLY_KEYS(first, count, ADD)                                                                       \
    PIN(scores, "+f", (count) / 2)                                                                             \
    WGMMA_FENCE;                                                                                               \
    UNROLL for (int k = 0; k < KEY_MATRICES / 2; k++)                                                          \
        ADD(scores, (query + k * 4), WEIGHTS_AT(keys_at + (first) * KEY_MATRICES + k * 16, KEY_MATRICES * 8)); \
    WGMMA_COMMIT;                                                                                              \
    AWAIT_PRODUCTS                                                                                             \
    PIN(scores, "+f", (count) / 2)
// Values are read transposed, so the descriptor's two strides change places.
#define VALUES_AT(start) (8UL << 32 | (start) + (VALUE_MATRICES * 8 << 16))
#define MULTIPLY_VALUES(first, count)                                                                    \
    PIN(weights, "+r", (count) / 4)                                                                      \
    PIN(sums, "+f", VALUE_MATRICES * 4)                                                                  \
    WGMMA_FENCE;                                                                                         \
    UNROLL for (int s = 0; s < (count) / 16; s++)                                                        \
        ADD_VALUES(sums, (weights + s * 4), VALUES_AT(values_at + ((first) + s * 16) * VALUE_MATRICES)); \
    WGMMA_COMMIT;
#else
#define AWAIT_PRODUCTS
#define MULTIPLY_KEYS(first, count, ADD)                                                              \
    UNROLL for (int k = 0; k < KEY_MATRICES / 2; k++) UNROLL for (int s = 0; s < (count) / 16; s++) { \
        const uint row = ((first) + s * 16 + lane / 16 * 8) * KEY_MATRICES + k * 16 + lane % 16;      \
        const uint4 right = load_matrices(LOCAL_ADDRESS(keys) + row * 16);                            \
        mma(scores + s * 8, FOUR(query + k * 4), right.lo);                                           \
        mma(scores + s * 8 + 4, FOUR(query + k * 4), right.hi);                                       \
    }
#define MULTIPLY_VALUES(first, count)                                                                       \
    UNROLL for (int s = 0; s < (count) / 16; s++) UNROLL for (int n = 0; n < VALUE_MATRICES; n += 2) {      \
        const uint row = ((first) + s * 16 + (lane & 8)) * VALUE_MATRICES + (n + lane / 16) * 8 + lane % 8; \
        const uint4 right = load_matrices_transposed(LOCAL_ADDRESS(values) + row * 16);                     \
        mma(sums + n * 4, FOUR(weights + s * 4), right.lo);                                                 \
        mma(sums + n * 4 + 4, FOUR(weights + s * 4), right.hi);                                             \
    }
#endif

// Brings each row's peak up to its greatest score, and scales down what the row has summed.
#define RAISE_PEAKS(count)                                                                                       \
    UNROLL for (int lower = 0; lower < 2; lower++) {                                                             \
        float top = peak[lower];                                                                                 \
        UNROLL for (int i = lower * 2; i < (count) / 2; i += 4) top = fmax(top, fmax(scores[i], scores[i + 1])); \
        top = fmax(top, exchange(top, 1));                                                                       \
        top = fmax(top, exchange(top, 2));                                                                       \
        const float fade = exp2_float(peak[lower] - top);                                                        \
        peak[lower] = top;                                                                                       \
        total[lower] *= fade;                                                                                    \
        UNROLL for (int n = 0; n < VALUE_MATRICES * 2; n++) sums[n / 2 * 4 + lower * 2 + n % 2] *= fade;         \
    }
// Makes the weights, and in `part` this lane's sum of them for each row.
#define WEIGH(count)                                                                                 \
    UNROLL for (int i = 0; i < (count) / 4; i++) {                                                   \
        const float2 weight = exp2_float2((float2)(scores[i * 2], scores[i * 2 + 1]) - peak[i % 2]); \
        part[i % 2] = i < 2 ? weight.x + weight.y : part[i % 2] + (weight.x + weight.y);             \
        weights[i] = narrow2(weight);                                                                \
    }

const uint lane = (uint)THREAD % 32, team = HEADS == 1 ? 0 : from_first_lane((uint)THREAD / (WARPS * 32));
const uint thread = (uint)THREAD % (WARPS * 32), warp = thread / 32;
local uint *const keys = (local uint *)(scratch + team * HEAD_BYTES), *const values = keys + STAGE * KEY_MATRICES * 4;
local float4 *const bias = (local float4 *)(values + STAGE * VALUE_MATRICES * 4);
const uint keys_at = IN_SIXTEENS(LOCAL_ADDRESS(keys)), values_at = keys_at + STAGE * KEY_MATRICES;
const uint head = (uint)group / ROW_TILES * HEADS + team, g = head % GROUPS, position = head / GROUPS;
AWAIT_INPUTS;
ROLLED for (uint pass = 0; pass < PASSES; pass++) {
    const uint strip = ((uint)group % ROW_TILES * PASSES + pass) * PASS_ROWS + warp * 16;
    uint query[KEY_MATRICES * 2], weights[BLOCK / 4];
    float scores[BLOCK / 2], sums[VALUE_MATRICES * 4], part[2];
    float peak[2] = {-FLT_MAX, -FLT_MAX}, total[2] = {0.0f, 0.0f};
    UNROLL for (int lower = 0; lower < 2; lower++)
        READ_ROW(QUERY_WORD, QUERY, QUERY_AT(lower), DEPTH, DEPTH_VECTOR, SCALE * M_LOG2E_F)
    ROLLED for (uint first_key = 0; first_key < KEYS; first_key += STAGE) {
        if (BIAS_BY_ROW) START_SCORES(0, FIRST_BLOCK)
        if (pass == 0) {
            if (first_key) barrier(CLK_LOCAL_MEM_FENCE);
            if (!BIAS_BY_ROW) UNROLL for (uint u = 0; u < STAGE / 4; u += WARPS * 32) {
                const uint i = min(u + fresh(thread), STAGE / 4 - 1u);
                float4 four;
                READ_BIAS(four, 0, first_key / 4 + i)
                bias[i / 4 * 8 + i % 4] = four.xyxy, bias[i / 4 * 8 + i % 4 + 4] = four.zwzw;
            }
            const uint own_warp = fresh(warp);
            _Pragma("unroll 6") for (uint u = 0; u < STAGE / 8; u += WARPS) {
                const uint eight = min(u + own_warp, STAGE / 8 - 1u);
                const uint key = min(first_key + eight / 2 * 16 + eight % 2 * 2 + lane / 8 * 4 + lane / 4 % 2, KEYS - 1u);
                READ_ROW(KEY_WORD, KEY, key, DEPTH, DEPTH_VECTOR, 1.0f)
                READ_ROW(VALUE_WORD, VALUE, key, WIDTH, WIDTH_VECTOR, 1.0f)
            }
#if WGMMA
            FENCE_ASYNC;
#endif
            barrier(CLK_LOCAL_MEM_FENCE);
        }
        if (first_key == 0) UNROLL for (int i = 0; i < VALUE_MATRICES * 4; i++) sums[i] = zero_now();
        if (!BIAS_BY_ROW) START_SCORES(0, FIRST_BLOCK)
        MULTIPLY_KEYS(0, FIRST_BLOCK, ADD_FIRST_SCORES)
        RAISE_PEAKS(FIRST_BLOCK)
        WEIGH(FIRST_BLOCK)
        total[0] += part[0], total[1] += part[1];
        MULTIPLY_VALUES(0, FIRST_BLOCK)
        ROLLED for (uint first = FIRST_BLOCK; first < STAGE; first += BLOCK) {
            START_SCORES(first, BLOCK)
            MULTIPLY_KEYS(first, BLOCK, ADD_SCORES)
            WEIGH(BLOCK)
            if (__builtin_expect(in_any_lane(fmax(part[0], part[1]) > MOST_WEIGHT), 0)) {
                RAISE_PEAKS(BLOCK)
                WEIGH(BLOCK)
            }
            total[0] += part[0], total[1] += part[1];
            MULTIPLY_VALUES(first, BLOCK)
        }
        AWAIT_PRODUCTS
    }
    if (pass == PASSES - 1) DRAW_NEXT_TASK;
    UNROLL for (int lower = 0; lower < 2; lower++) {
        const uint row = strip + lower * 8 + lane / 4;
        float all = total[lower] + exchange(total[lower], 1);
        all += exchange(all, 2);
        UNROLL for (int i = 0; i < VALUE_MATRICES; i += WIDTH_VECTOR / 2) {
            const uint j = i * 8 / WIDTH_VECTOR + lane % 4;
            PAIRS(piece, WIDTH_VECTOR);
            UNROLL for (int w = 0; w < WIDTH_VECTOR / 2; w++)
                piece.pairs[w] = (float2)(sums[(i + w) * 4 + lower * 2], sums[(i + w) * 4 + lower * 2 + 1]);
            if (row < ROWS && j < CHUNKS) EPILOGUE(piece.all * recip_float(all), position, g, row, j);
        }
    }
}
