// Matrix instructions in software.
//
// Each vendor's file gives the layout that its documents give, as the lane and the slot that hold an element. A slot
// counts the halves of a lane's operand, or the floats of its result. They know nothing of the kernels' own orders.
#define EMULATED __attribute__((noinline, overloadable))

// d += a * b, with a depth of 16, for `count` results in each lane. The layouts are in terms of the variables here.
#define PRODUCT(a, b, d, count)                                                         \
    const uint lane = (uint)THREAD % SUBGROUP;                                          \
    ROLLED for (uint slot = 0; slot < (count); slot++) {                                \
        const uint row = D_ROW, column = D_COLUMN;                                      \
        ROLLED for (uint k = 0; k < 16; k++) {                                          \
            const float from_a = as_float(SHUFFLE(as_uint(((const float *)&a)[A_SLOT]), A_LANE)); \
            const float from_b = as_float(SHUFFLE(as_uint(((const float *)&b)[B_SLOT]), B_LANE)); \
            ((float *)&d)[slot] += from_a * from_b;                                     \
        }                                                                               \
    }
