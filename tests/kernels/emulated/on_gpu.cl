// An NVIDIA GPU runs whole networks under emulation far sooner. A sub-group is all or part of a warp.
#define EMULATION_ATTRIBUTES
#define SHUFFLE(x, lane) shuffle_in_warp(x, THREAD % 32 / SUBGROUP * SUBGROUP + (lane))
INLINE uint shuffle_in_warp(const uint x, const uint lane) {
    uint y;
    __asm__ volatile("shfl.sync.idx.b32 %0,%1,%2,31,-1;" : "=r"(y) : "r"(x), "r"(lane));
    return y;
}

#define STRIDED(i) at[THREAD % SUBGROUP + (i) * SUBGROUP]
#define BLOCK_READ(name, T)                                                                                      \
    T##8 __attribute__((overloadable)) name(local const T *at) {                                                 \
        return (T##8)(STRIDED(0), STRIDED(1), STRIDED(2), STRIDED(3), STRIDED(4), STRIDED(5), STRIDED(6), STRIDED(7)); \
    }
BLOCK_READ(intel_sub_group_block_read8, uint)
BLOCK_READ(intel_sub_group_block_read_us8, ushort)
