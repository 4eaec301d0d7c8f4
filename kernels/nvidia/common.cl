// What the nvidia target's kernels share, built on ptx.cl.
INLINE uint2 checked4(const float4 value) { return (uint2)(checked2(value.lo), checked2(value.hi)); }
INLINE uint4 checked8(const float8 value) { return (uint4)(checked4(value.lo), checked4(value.hi)); }
INLINE float4 widen4(const uint2 bits) { return (float4)(widen2(bits.x), widen2(bits.y)); }
INLINE float8 widen8(const uint4 bits) { return (float8)(widen4(bits.lo), widen4(bits.hi)); }
#define ON_EIGHT_HALVES(name, a, b) (uint4)(name(a.x, b.x), name(a.y, b.y), name(a.z, b.z), name(a.w, b.w))

#define ON_VECTOR(name, T, Half) INLINE T name##_##T(const T x) { return (T)(name##_##Half(x.lo), name##_##Half(x.hi)); }
#define ON_VECTORS(name) ON_VECTOR(name, float2, float) ON_VECTOR(name, float4, float2) ON_VECTOR(name, float8, float4)
ON_VECTORS(exp2)
ON_VECTORS(recip)
ON_VECTORS(rough_tanh)
ON_VECTORS(relu)

typedef uint __attribute__((may_alias)) halves2;
typedef uint2 halves4;
typedef uint4 halves8;
#undef EXP
#undef QUOTIENT
#undef OP_RELU
#undef OP_SILU
#undef OP_MISH
#define EXP(T, x) exp2_##T((x) * M_LOG2E_F)
#define QUOTIENT(T, x, y) ((x) * recip_##T(y))
#define OP_RELU(T, x) relu_##T(x)
#define OP_SILU(T, x) (0.5f * x * rough_tanh_##T(0.5f * x) + 0.5f * x)
// tanh(softplus(x)) is 1 - 2 / (e^2x + 2 e^x + 2). The subtraction loses less than storing a half does.
#define OP_MISH(T, x) (x * (1.0f - 2.0f * recip_##T(EXP(T, x) * (EXP(T, x) + 2.0f) + 2.0f)))

// Starts copying constants to scratch, where an epilogue reads them.
#define KEEP(at, from, bytes)                                       \
    ROLLED for (uint i = thread * 16; i < (bytes); i += THREADS * 16) \
        copy_async(LOCAL_ADDRESS(scratch) + (at) + i, (global const char *)(from) + i);

// One whole warp sets up a row of mbarriers.
INLINE void init_mbarriers(const uint first, const uint count, const uint arrivals, const uint lane) {
    if (lane < count) init_mbarrier(first + lane * 8, arrivals);
    FENCE_ASYNC;
    WARP_BARRIER;
}

// Descriptors for wgmma, counted in 16 bytes, where the next 8 rows or columns lie `stride` on. Weights are unswizzled:
// the other 8 channels of 8 columns lie 8 on. Activations are rows of 2, 4 or 8 `pieces`, which are permuted by the bits
// of their address above 128 bytes. Such a matrix can therefore start at any row.
#define IN_SIXTEENS(address) (((address) & 0x3FFFF) >> 4)
#define WEIGHTS_AT(start, stride) ((ulong)(stride) << 32 | (start) + (8 << 16))
#define SWIZZLED_AT(start, pieces, stride) ((3UL - (pieces) / 4) << 62 | (ulong)(stride) << 32 | (start) + (1 << 16))

// The eight consecutive channels that a lane has of one row, among its sums for 32 columns.
#define EIGHT_SUMS(s) (float8)((s)[0], (s)[1], (s)[4], (s)[5], (s)[8], (s)[9], (s)[12], (s)[13])

// The epilogue of a tile of tensor-core sums[][WARP_N / 2]. A lane holds LANE_ROWS rows of it. The template defines
// ROW_AT(r), which may be past the batch; IS_ROW(r); SUMS_AT(r); and `first_chunk`, this lane's first 8 channels.
//
// A load cannot pass a store that might alias it, so a skip connection would cost a trip to memory for each vector.
// It is loaded ahead instead: AHEAD rows at first, and two more whenever a stored row has freed its registers.
#define PRELOAD_ROW(r)                                                                               \
    if ((r) < LANE_ROWS) UNROLL for (int n = 0; n < WARP_N / 32; n++) {                              \
        const uint row = min(ROW_AT(r), (uint)rows * ROWS - 1), j = first_chunk + n * 4;             \
        PRELOAD(ahead[r][n], row / ROWS, 0, row % ROWS, CHUNKS * 8 % TILE_N ? min(j, CHUNKS - 1u) : j); \
    }
#define START_EPILOGUE                                                                               \
    uint4 ahead[LANE_ROWS][WARP_N / 32][PRELOADS + 1];                                               \
    UNROLL for (int r = 0; r < AHEAD; r++) PRELOAD_ROW(r)
#define FINISH_EPILOGUE(RESULT)                                                                      \
    DRAW_NEXT_TASK;                                                                                  \
    UNROLL for (int r = 0; r < LANE_ROWS; r++) {                                                     \
        const uint own_row = ROW_AT(r);                                                              \
        if (IS_ROW(r) && own_row < rows * ROWS) UNROLL for (int n = 0; n < WARP_N / 32; n++) {       \
            const float *const s = SUMS_AT(r) + n * 16;                                              \
            const float8 sum = EIGHT_SUMS(s);                                                         \
            const uint4 *const preloaded = ahead[r][n];                                              \
            if (CHUNKS * 8 % TILE_N == 0 || first_chunk + n * 4 < CHUNKS)                            \
                EPILOGUE(RESULT, own_row / ROWS, 0, own_row % ROWS, first_chunk + n * 4);            \
        }                                                                                            \
        PRELOAD_ROW(AHEAD + 2 * r)                                                                   \
        PRELOAD_ROW(AHEAD + 2 * r + 1)                                                               \
    }
