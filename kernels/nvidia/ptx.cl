// The PTX that the nvidia family uses, for sm_80 and later. Local addresses are 32-bit numbers here.
//
// The driver compiles OpenCL C for sm_90, which lacks wgmma, but takes PTX for sm_90a as a binary. So those
// instructions are PTX comments in the first build; clpool/device/programs.py uncovers them and retargets.
#define HOPPER(text) "//@@" text
#define LOCAL_ADDRESS(pointer) ((uint)(size_t)(pointer))

INLINE uint narrow2(const float2 value) {
    uint bits;
    __asm__("cvt.rn.f16x2.f32 %0,%1,%2;" : "=r"(bits) : "f"(value.y), "f"(value.x));
    return bits;
}

INLINE float2 widen2(const uint bits) {
    float low, high;
    __asm__("{.reg .f16 l,h; mov.b32 {l,h},%2; cvt.f32.f16 %0,l; cvt.f32.f16 %1,h;}"
            : "=f"(low), "=f"(high) : "r"(bits));
    return (float2)(low, high);
}

INLINE uint2 narrow4(const float4 value) { return (uint2)(narrow2(value.lo), narrow2(value.hi)); }
INLINE uint4 narrow8(const float8 value) { return (uint4)(narrow4(value.lo), narrow4(value.hi)); }
INLINE float4 widen4(const uint2 bits) { return (float4)(widen2(bits.x), widen2(bits.y)); }
INLINE float8 widen8(const uint4 bits) { return (float8)(widen4(bits.lo), widen4(bits.hi)); }

// Arithmetic on eight halves.
#define ON_HALVES(name, instruction)                                                                \
    INLINE uint name##2(const uint a, const uint b) {                                               \
        uint c;                                                                                     \
        __asm__(instruction ".f16x2 %0,%1,%2;" : "=r"(c) : "r"(a), "r"(b));                         \
        return c;                                                                                   \
    }                                                                                               \
    INLINE uint4 name##8(const uint4 a, const uint4 b) {                                            \
        return (uint4)(name##2(a.x, b.x), name##2(a.y, b.y), name##2(a.z, b.z), name##2(a.w, b.w)); \
    }
ON_HALVES(add, "add")
ON_HALVES(subtract, "sub")

typedef uint __attribute__((may_alias)) halves2;
typedef uint2 halves4;
typedef uint4 halves8;
#undef LOAD_HALF
#undef STORE_HALF
#undef EXP
#define LOAD_HALF(n, space, at) widen##n(*(space const halves##n *)(at))
#define STORE_HALF(n, space, at, value) *(space halves##n *)(at) = narrow##n(value)
#define EXP(x) native_exp(x)

// Four 8x8 matrices; each lane names one row of one of them.
#define MATRIX_LOADER(name, suffix)                                                         \
    INLINE uint4 name(const uint address) {                                                 \
        uint a, b, c, d;                                                                    \
        __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0,%1,%2,%3},[%4];" \
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(address) : "memory");       \
        return (uint4)(a, b, c, d);                                                         \
    }
MATRIX_LOADER(load_matrices, "")
MATRIX_LOADER(load_matrices_transposed, ".trans")

// sums (16x8) += a (16x16) * b (16x8). Lane l holds columns 2 (l % 4) and the next, of rows l / 4 and l / 4 + 8.
INLINE void mma(float *sums, const uint4 a, const uint2 b) {
    __asm__("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Starts sums (64 x SHAPE's columns, over four warps) += a * b. The sums and `a` lie in each warp as for mma.
// `b` is in local memory, unswizzled. In units of 16 bytes, it is at `start`, the other 8 channels of 8 columns
// are 8 on, and the next 8 columns `stride` on. The compiler writes SHAPE, SLOTS and SUMS for the width.
#define WGMMA_ADD(sums, a, start, stride)                                                                 \
    __asm__ volatile(HOPPER("wgmma.mma_async.sync.aligned." SHAPE ".f32.f16.f16 " SLOTS ",1,1,1,0;")      \
                     : SUMS(sums)                                                                         \
                     : "r"((a).x), "r"((a).y), "r"((a).z), "r"((a).w), "l"((ulong)(stride) << 32 | (start) + (8 << 16)))

// Starts copying 16 bytes to local memory.
INLINE void copy_async(const uint to, global const void *from) {
    __asm__ volatile("cp.async.cg.shared.global [%0],[%1],16;" :: "r"(to), "l"(from) : "memory");
}
#define KEEP(at, from, bytes)                                       \
    for (uint i = thread * 16; i < (bytes); i += THREADS * 16)      \
        copy_async(LOCAL_ADDRESS(scratch) + (at) + i, (global const char *)(from) + i);
#define COMMIT_COPIES __asm__ volatile("cp.async.commit_group;" ::: "memory")
#define AWAIT_COPIES(pending) __asm__ volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory")

INLINE float exchange(const float value, const int lane_mask) {
    float other;
    __asm__ volatile("shfl.sync.bfly.b32 %0,%1,%2,31,-1;" : "=f"(other) : "f"(value), "r"(lane_mask));
    return other;
}

// The same value, which the compiler then knows to be the same in the whole warp.
INLINE uint from_first_lane(const uint value) {
    uint first;
    __asm__ volatile("shfl.sync.idx.b32 %0,%1,0,31,-1;" : "=r"(first) : "r"(value));
    return first;
}

// The same value, but nothing computed from it is lifted out of the loops round this call, to sit in registers.
INLINE uint fresh(uint value) {
    __asm__ volatile("" : "+r"(value));
    return value;
}

// Hopper's bulk copies. Each counts its bytes on a flag (an mbarrier), whose phase turns when all have arrived.
// A flag with no copy turns once so many `raisers` have raised it. One whole warp opens or closes a row of flags.
INLINE void open_flags(const uint flags, const uint count, const uint raisers, const uint lane) {
    if (lane < count)
        __asm__ volatile("mbarrier.init.shared::cta.b64 [%0],%1;" :: "r"(flags + lane * 8), "r"(raisers) : "memory");
    __asm__ volatile("fence.proxy.async.shared::cta; bar.warp.sync -1;" ::: "memory");
}

INLINE void close_flags(const uint flags, const uint count, const uint lane) {
    if (lane < count) __asm__ volatile("mbarrier.inval.shared::cta.b64 [%0];" :: "r"(flags + lane * 8) : "memory");
}

INLINE void raise_flag(const uint flag) {
    __asm__ volatile("mbarrier.arrive.shared::cta.b64 _,[%0];" :: "r"(flag) : "memory");
}

INLINE void expect_bytes(const uint flag, const uint bytes) {
    __asm__ volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _,[%0],%1;" :: "r"(flag), "r"(bytes) : "memory");
}

INLINE void copy_bulk(const uint to, global const void *from, const uint bytes, const uint flag) {
    __asm__ volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0],[%1],%2,[%3];"
                     :: "r"(to), "l"(from), "r"(bytes), "r"(flag) : "memory");
}

INLINE void await_flag(const uint flag, const uint phase) {
    __asm__ volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p,[%0],%1; @!p bra AGAIN;}"
                     :: "r"(flag), "r"(phase) : "memory");
}
