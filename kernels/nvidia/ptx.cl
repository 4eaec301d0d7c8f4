// The PTX that the nvidia target uses. Only mma.cl has any more. Local addresses are 32-bit numbers here.
// SM is the oldest architecture that must run it: 75 for Turing, or 80.
//
// The driver compiles OpenCL C for sm_90, which lacks wgmma, but takes PTX for sm_90a as a binary. So those
// instructions are PTX comments in the first build; compiler/targets/nvidia/retarget.py uncovers them.
#define HIDDEN(text) "//@@" text
#define LOCAL_ADDRESS(pointer) ((uint)(size_t)(pointer))
// Has ptxas leave registers for so many work-groups on one multiprocessor.
#define OCCUPANCY(groups) __asm__ volatile(HIDDEN("occupancy " #groups))
// A kernel of several stages has them inlined between the two builds, by compiler/targets/nvidia/inlining.py.
#define OUTLINED static __attribute__((noinline))
// Only the PTX of the first build is wanted, and an early exit leaves its ptxas nothing to do.
#define SKIP_FIRST_BUILD __asm__ volatile("exit; " HIDDEN("first build") ::: "memory")

INLINE uint narrow2(const float2 value) {
    uint bits;
#if SM >= 80
    __asm__("cvt.rn.f16x2.f32 %0,%1,%2;" : "=r"(bits) : "f"(value.y), "f"(value.x));
#else
    __asm__("{.reg .f16 l,h; cvt.rn.f16.f32 l,%1; cvt.rn.f16.f32 h,%2; mov.b32 %0,{l,h};}"
            : "=r"(bits) : "f"(value.x), "f"(value.y));
#endif
    return bits;
}

// As narrow2, but an overflow gives NaN: h * 0 + h.
INLINE uint checked2(const float2 value) {
    uint bits;
    __asm__("fma.rn.f16x2 %0,%1,%2,%1;" : "=r"(bits) : "r"(narrow2(value)), "r"(0));
    return bits;
}

INLINE float2 widen2(const uint bits) {
    float low, high;
    __asm__("{.reg .f16 l,h; mov.b32 {l,h},%2; cvt.f32.f16 %0,l; cvt.f32.f16 %1,h;}"
            : "=f"(low), "=f"(high) : "r"(bits));
    return (float2)(low, high);
}

INLINE uint add2(const uint a, const uint b) {
    uint c;
    __asm__("add.f16x2 %0,%1,%2;" : "=r"(c) : "r"(a), "r"(b));
    return c;
}

INLINE uint subtract2(const uint a, const uint b) {
    uint c;
    __asm__("sub.f16x2 %0,%1,%2;" : "=r"(c) : "r"(a), "r"(b));
    return c;
}

// a + b and a - b, in place. Written in C, this would take a second set of registers.
#define BUTTERFLY(a, b) __asm__ volatile("add.f32 %0,%0,%1; fma.rn.f32 %1,%1,0fC0000000,%0;" : "+f"(a), "+f"(b))
#define INVERSE_BUTTERFLY(a, b) \
    __asm__ volatile("add.f32 %0,%0,%1; mul.f32 %0,%0,0f3F000000; sub.f32 %1,%0,%1;" : "+f"(a), "+f"(b))
#define CLEAR_IF(a, wanted) \
    __asm__ volatile("{.reg .pred p; setp.ne.u32 p,%1,0; @p mov.f32 %0,0f00000000;}" : "+f"(a) : "r"((uint)(wanted)))

// One instruction each, within 2 ulp, with subnormal numbers taken as zero.
INLINE float exp2_float(const float x) {
    float y;
    __asm__("ex2.approx.ftz.f32 %0,%1;" : "=f"(y) : "f"(x));
    return y;
}

INLINE float recip_float(const float x) {
    float y;
    __asm__("rcp.approx.ftz.f32 %0,%1;" : "=f"(y) : "f"(x));
    return y;
}

// One instruction, about as precise as a half.
INLINE float rough_tanh_float(const float x) {
    float y;
    __asm__("tanh.approx.f32 %0,%1;" : "=f"(y) : "f"(x));
    return y;
}

// From Ampere on, one instruction keeps a NaN.
INLINE float relu_float(const float x) {
#if SM >= 80
    float y;
    __asm__("max.NaN.f32 %0,%1,0f00000000;" : "=f"(y) : "f"(x));
    return y;
#else
    return x < 0.0f ? 0.0f : x;
#endif
}

// Four 8x8 matrices; each lane names one row of one of them.
#define MATRIX_LOADER(name, suffix)                                                               \
    INLINE uint4 name(const uint address) {                                                       \
        uint a, b, c, d;                                                                          \
        __asm__ volatile("ldmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 {%0,%1,%2,%3},[%4];" \
                     : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(address) : "memory");             \
        return (uint4)(a, b, c, d);                                                               \
    }
MATRIX_LOADER(load_matrices, "")
MATRIX_LOADER(load_matrices_transposed, ".trans")

#include "nvidia/mma.cl"

// Starts sums (64 x SHAPE's columns, over four warps) += a * b, where `b` is the descriptor of a matrix in local
// memory. The sums lie in each warp as for mma. So does `a` in WGMMA_ADD, while in WGMMA_ADD_LOCAL it is a descriptor.
// The compiler writes SHAPE, SUMS and the lists of operands for the width.
// A function with several widths gives those names a prefix, WIDTH. Where KEEP is "0", the sums start from zero.
#define WGMMA_ADD(sums, a, b) WGMMA_OF(, "1", sums, a, b)
#define WGMMA_OF(WIDTH, KEEP, sums, a, b)                                                                  \
    __asm__ volatile(HIDDEN("wgmma.mma_async.sync.aligned." WIDTH##SHAPE ".f32.f16.f16 " WIDTH##OPERANDS "," KEEP ",1,1,0;") \
                     : WIDTH##SUMS(sums) : "r"((a).x), "r"((a).y), "r"((a).z), "r"((a).w), "l"(b))
#define WGMMA_ADD_LOCAL(sums, a, b)                                                                        \
    __asm__ volatile(HIDDEN("wgmma.mma_async.sync.aligned." SHAPE ".f32.f16.f16 " LOCAL_OPERANDS ",1,1,1,0,0;") \
                     : SUMS(sums) : "l"(a), "l"(b))
#define WGMMA_FENCE __asm__ volatile(HIDDEN("wgmma.fence.sync.aligned;") ::: "memory")
#define WGMMA_COMMIT __asm__ volatile(HIDDEN("wgmma.commit_group.sync.aligned;") ::: "memory")
#define WGMMA_AWAIT_PREVIOUS __asm__ volatile(HIDDEN("wgmma.wait_group.sync.aligned 1;") ::: "memory")
#define WGMMA_AWAIT(sums) WGMMA_AWAIT_OF(, sums)
#define WGMMA_AWAIT_OF(WIDTH, sums) __asm__ volatile(HIDDEN("wgmma.wait_group.sync.aligned 0;") : WIDTH##SUMS(sums) :: "memory")

// Starts copying 16 bytes to local memory, or zeros unless `wanted`. Turing can only copy at once.
INLINE void copy_async(const uint to, global const void *from) {
#if SM >= 80
    __asm__ volatile("cp.async.cg.shared.global [%0],[%1],16;" :: "r"(to), "l"(from) : "memory");
#else
    __asm__ volatile("{.reg .b32 a,b,c,d; ld.global.cg.v4.b32 {a,b,c,d},[%1]; st.shared.v4.b32 [%0],{a,b,c,d};}"
                     :: "r"(to), "l"(from) : "memory");
#endif
}

INLINE void copy_async_or_zeros(const uint to, global const void *from, const bool wanted) {
    __asm__ volatile("{.reg .pred p; setp.eq.u32 p,%2,0; cp.async.cg.shared.global [%0],[%1],16,p;}"
                     :: "r"(to), "l"(from), "r"((uint)wanted) : "memory");
}

#if SM >= 80
#define COMMIT_COPIES __asm__ volatile("cp.async.commit_group;" ::: "memory")
#define AWAIT_COPIES(pending) __asm__ volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory")
#else
#define COMMIT_COPIES
#define AWAIT_COPIES(pending)
#endif
// Lets wgmma and bulk copies see what this thread has written to local memory.
#define FENCE_ASYNC __asm__ volatile("fence.proxy.async.shared::cta;" ::: "memory")
#define WARP_BARRIER __asm__ volatile("bar.warp.sync -1;" ::: "memory")

// The same value, which the compiler then knows to be the same in the whole warp.
INLINE uint from_first_lane(const uint value) {
    uint first;
    __asm__ volatile("shfl.sync.idx.b32 %0,%1,0,31,-1;" : "=r"(first) : "r"(value));
    return first;
}

INLINE bool in_any_lane(const bool truth) {
    uint any;
    __asm__ volatile("{.reg .pred p; setp.ne.u32 p,%1,0; vote.sync.any.pred p,p,-1; selp.u32 %0,1,0,p;}"
                     : "=r"(any) : "r"((uint)truth));
    return any;
}

// The same value, but nothing computed from it is lifted out of the loops round this call, to sit in registers.
INLINE uint fresh(uint value) {
    __asm__ volatile("" : "+r"(value));
    return value;
}

// A zero that is made here, and not among the products that start from it, where it would make them wait.
INLINE float zero_now(void) {
    float zero;
    __asm__ volatile("mov.b32 %0,0;" : "=f"(zero));
    return zero;
}

INLINE void prefetch_to_l2(global const void *at) { __asm__ volatile("prefetch.global.L2 [%0];" :: "l"(at)); }

INLINE void prefetch_bulk(global const void *from, const uint bytes) {
    __asm__ volatile("cp.async.bulk.prefetch.L2.global [%0],%1;" :: "l"(from), "r"(bytes));
}

INLINE uint load_acquire(global const uint *at) {
    uint value;
    __asm__ volatile("ld.acquire.gpu.global.u32 %0,[%1];" : "=r"(value) : "l"(at) : "memory");
    return value;
}

// Adds 1 where `wanted`, and returns the old value. Nothing waits for that until it is used.
INLINE uint increment_if(const bool wanted, global uint *at) {
    uint old = 0;
    __asm__ volatile("{.reg .pred p; setp.ne.u32 p,%2,0; @p atom.relaxed.gpu.global.inc.u32 %0,[%1],0xFFFFFFFF;}"
                     : "+r"(old) : "l"(at), "r"((uint)wanted) : "memory");
    return old;
}

// Adds 1 to a number in local memory, or clears it if it was `last`. Returns the old value.
INLINE uint count_up_to(const uint at, const uint last) {
    uint old;
    __asm__ volatile("atom.relaxed.cta.shared.inc.u32 %0,[%1],%2;" : "=r"(old) : "r"(at), "r"(last) : "memory");
    return old;
}

INLINE void add_release(global uint *at, const uint value) {
    __asm__ volatile("red.release.gpu.global.add.u32 [%0],%1;" :: "l"(at), "r"(value) : "memory");
}

// Hopper's mbarriers. One changes phase once it has had its `arrivals`, and all the bytes that it was told to expect.
INLINE void init_mbarrier(const uint at, const uint arrivals) {
    __asm__ volatile("mbarrier.init.shared::cta.b64 [%0],%1;" :: "r"(at), "r"(arrivals) : "memory");
}

INLINE void invalidate_mbarrier(const uint at) {
    __asm__ volatile("mbarrier.inval.shared::cta.b64 [%0];" :: "r"(at) : "memory");
}

// True in one lane. Unlike a test of the lane's number, it lets ptxas start a bulk copy without a loop over the lanes.
INLINE bool elected(void) {
    uint chosen;
    __asm__ volatile("{.reg .pred p; elect.sync _|p,-1; selp.u32 %0,1,0,p;}" : "=r"(chosen));
    return chosen;
}

INLINE void arrive(const uint mbarrier) {
    __asm__ volatile("mbarrier.arrive.shared::cta.b64 _,[%0];" :: "r"(mbarrier) : "memory");
}

INLINE void expect_bytes(const uint mbarrier, const uint bytes) {
    __asm__ volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _,[%0],%1;" :: "r"(mbarrier), "r"(bytes) : "memory");
}

INLINE void copy_bulk(const uint to, global const void *from, const uint bytes, const uint mbarrier) {
    __asm__ volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0],[%1],%2,[%3];"
                     :: "r"(to), "l"(from), "r"(bytes), "r"(mbarrier) : "memory");
}

INLINE void await_phase(const uint mbarrier, const uint phase) {
    __asm__ volatile("{.reg .pred p; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p,[%0],%1; @!p bra AGAIN;}"
                     :: "r"(mbarrier), "r"(phase) : "memory");
}
