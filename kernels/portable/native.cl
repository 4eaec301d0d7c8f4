// A GPU's own exponential and quotient, for networks in fp16. They lose far less than storing a half does.
#undef EXP
#undef QUOTIENT
#define EXP(T, x) native_exp(x)
#define QUOTIENT(T, x, y) native_divide((T)(x), y)
