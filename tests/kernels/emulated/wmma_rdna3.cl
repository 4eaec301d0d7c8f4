// v_wmma_f32_16x16x16_f16 on RDNA 3 in waves of 32, as AMD's matrix instruction calculator lays it out.
// Both halves of the wave must hold the same operands. Each reads the other's copy here, so a difference shows.
#define A_LANE (row + (lane < 16 ? 16 : 0))
#define A_SLOT k
#define B_LANE (column + (lane < 16 ? 16 : 0))
#define B_SLOT k
#define D_ROW (2 * slot + lane / 16)
#define D_COLUMN (lane % 16)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32 emulated_wmma
EMULATED float8 emulated_wmma(const float16 a, const float16 b, float8 d) {
    PRODUCT(a, b, d, 8)
    return d;
}
