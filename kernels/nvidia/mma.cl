// The PTX that the nvidia and matrix targets share. SM is 75 where Turing must run it.

// sums (16x8) += a (16x16) * b (16x8). Lane l holds columns 2 (l % 4) and the next, of rows l / 4 and l / 4 + 8.
INLINE void mma(float *sums, const uint4 a, const uint2 b) {
#if SM != 75
    __asm__("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5,%6,%7},{%8,%9},{%0,%1,%2,%3};"
#else
    __asm__("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%4,%5},{%8},{%0,%1,%2,%3};"
            "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3},{%6,%7},{%9},{%0,%1,%2,%3};"
#endif
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

INLINE float exchange(const float value, const int lane_mask) {
    float other;
    __asm__ volatile("shfl.sync.bfly.b32 %0,%1,%2,31,-1;" : "=f"(other) : "f"(value), "r"(lane_mask));
    return other;
}
