// v_wmma_f32_16x16x16_f16 on RDNA 4 in waves of 32, as AMD's matrix instruction calculator lays it out.
#define A_LANE (row + k / 4 % 2 * 16)
#define A_SLOT (k / 8 * 4 + k % 4)
#define B_LANE (column + k / 4 % 2 * 16)
#define B_SLOT A_SLOT
#define D_ROW (slot + lane / 16 * 8)
#define D_COLUMN (lane % 16)
#define __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12 emulated_wmma
EMULATED float8 emulated_wmma(const float8 a, const float8 b, float8 d) {
    PRODUCT(a, b, d, 8)
    return d;
}
