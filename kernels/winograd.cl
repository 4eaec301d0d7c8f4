// The data transforms of Winograd's F(4x4, 3x3), along one line of a patch, for the points 0, 1, -1, 2, -2 and
// infinity. IN(i) and OUT(i) name the elements, of type T; they may be the same ones.

// Six inputs to six factors.
#define WINOGRAD_FORWARD(T, IN, OUT) {                                              \
    const T d0 = IN(0), d1 = IN(1), d2 = IN(2), d3 = IN(3), d4 = IN(4), d5 = IN(5); \
    const T even4 = d4 - 4.0f * d2, odd4 = d3 - 4.0f * d1;                          \
    const T even1 = d4 - d2, odd1 = d3 - d1;                                        \
    OUT(0) = 4.0f * d0 + (even4 - d2);                                              \
    OUT(1) = even4 + odd4;                                                          \
    OUT(2) = even4 - odd4;                                                          \
    OUT(3) = even1 + 2.0f * odd1;                                                   \
    OUT(4) = even1 - 2.0f * odd1;                                                   \
    OUT(5) = (d5 - d3) - 4.0f * odd1;                                               \
}

// Six products to four results.
#define WINOGRAD_BACK(T, IN, OUT) {                                                 \
    const T m0 = IN(0), m1 = IN(1), m2 = IN(2), m3 = IN(3), m4 = IN(4), m5 = IN(5); \
    const T sum1 = m1 + m2, gap1 = m1 - m2, sum2 = m3 + m4, gap2 = m3 - m4;         \
    OUT(0) = m0 + sum1 + sum2;                                                      \
    OUT(1) = gap1 + 2.0f * gap2;                                                    \
    OUT(2) = sum1 + 4.0f * sum2;                                                    \
    OUT(3) = gap1 + 8.0f * gap2 + m5;                                               \
}

// F(5x5, 3x3) has a seventh point, 1/2. It multiplies the other points' polynomials by (x - 1/2), which is the same as
// giving them those differences of the inputs.
#define DIFFERENCE(i) differences[i]
#define WINOGRAD_FORWARD_5(T, IN, OUT) {                                            \
    T differences[6];                                                               \
    UNROLL for (int i = 0; i < 6; i++) differences[i] = IN(i + 1) - 0.5f * IN(i);   \
    OUT(6) = (IN(5) - IN(3)) - 4.0f * (IN(3) - IN(1));                              \
    WINOGRAD_FORWARD(T, DIFFERENCE, OUT)                                            \
}

#define WINOGRAD_BACK_5(T, IN, OUT) {                                               \
    const T m0 = IN(0), m1 = IN(1), m2 = IN(2), m3 = IN(3), m4 = IN(4), m5 = IN(5), m6 = IN(6); \
    const T sum1 = m1 + m2, gap1 = m1 - m2, sum2 = m3 + m4, gap2 = m3 - m4;         \
    OUT(0) = m0 + sum1 + sum2 + m6;                                                 \
    OUT(1) = gap1 + 2.0f * gap2 + 0.5f * m6;                                        \
    OUT(2) = sum1 + 4.0f * sum2 + 0.25f * m6;                                       \
    OUT(3) = gap1 + 8.0f * gap2 + 0.125f * m6;                                      \
    OUT(4) = sum1 + 16.0f * sum2 + 0.0625f * m6 + m5;                               \
}
