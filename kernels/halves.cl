// Vectors of halves as plain bits, and their conversions. It needs no cl_khr_fp16.
//
// The bits are moved as integers and converted in private memory: given a global address, NVIDIA's vloada_half and
// vstorea_half move one element at a time. `narrow` rounds, and `checked` also turns an overflow into NaN.
#define HALVES(n, bits)                                                                                          \
    typedef bits halves##n;                                                                                      \
    INLINE float##n widen##n(const bits x) { return vloada_half##n(0, (const half *)&x); }                       \
    INLINE bits narrow##n(const float##n x) {                                                                    \
        bits rounded;                                                                                            \
        vstorea_half##n(x, 0, (half *)&rounded);                                                                 \
        return rounded;                                                                                          \
    }                                                                                                            \
    INLINE bits checked##n(const float##n x) { return narrow##n(OR_NAN(float##n, x)); }
HALVES(2, ushort2)
HALVES(4, uint2)
HALVES(8, uint4)
HALVES(16, uint8)
