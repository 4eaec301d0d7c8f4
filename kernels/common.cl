// The start of every program. THREADS, the work-group size, is defined before it.
//
// The other files are headers like this one, or the bodies of device functions (see clpool/compiler/function.py).
// A body sees `rows` positions, takes share `group` of `groups`, and may use the local bytes at `scratch`.
// It reaches buffers through macros that the compiler writes for the layer, so fusion costs it nothing:
//   NAME(target, position, indices..., j)  reads vector j of an operand; lanes past the end are zero
//   EPILOGUE(result, position, g, m, j)      applies bias, skip and activation to vector j of row m, and stores it
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")
#define CEIL(count, unit) (((count) + (unit) - 1) / (unit))
#define INLINE static inline __attribute__((always_inline))
#define KERNEL_ATTRIBUTES
// A loop over this work-group's share of `count` items for each position.
#define FOR_OWN_SHARE(i, count) for (int i = group * THREADS + THREAD; i < rows * (count); i += groups * THREADS)
// Only a persistent kernel gives these a meaning. A body that says when to await its inputs also says when to draw.
#define ENTER_FUNCTION
#define AWAIT_INPUTS
#define DRAW_NEXT_TASK
#define LEAVE_FUNCTION

#if THREADS == 1
#define THREAD 0
#define GROUP_BARRIER
#define OVERLAPPED ROLLED
#else
#define THREAD ((int)get_local_id(0))
#define OVERLAPPED _Pragma("unroll 4")  // a GPU needs several loads under way; a CPU looks ahead by itself
#define GROUP_BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#endif

// Aligned vectors of n elements. Arithmetic is always in float, so no device needs cl_khr_fp16.
// The conversions come from halves.cl, or from a target's own header.
#define LOAD_FLOAT(n, space, at) (*(space const float##n *)(at))
#define STORE_FLOAT(n, space, at, value) *(space float##n *)(at) = (value)
#define LOAD_HALF(n, space, at) widen##n(*(space const halves##n *)(at))
// An overflow is stored as NaN. An infinity would not do, since tanh or ReLU would turn it into an ordinary number.
#define OR_NAN(T, x) (fabs(x) < 65520.0f ? (x) : (T)NAN)
#define STORE_HALF(n, space, at, value) *(space halves##n *)(at) = checked##n(value)
#define STORE_ONE_HALF(at, value) vstore_half(OR_NAN(float, value), 0, at)

// Pointwise functions of float or a vector T of floats. A NaN goes through them, so that the pool can see it.
#define EXP(T, x) exp(x)
#define QUOTIENT(T, x, y) ((x) / (y))  // inside an activation, where y is at least 1
// OpenCL lets a quotient or a root be a few ulp off, so that floor(6 / 3) could be 1. One Newton step makes it exact.
#define CORRECTED(guess, step) (fabs(step) > 0.0f && fabs(step) < INFINITY ? (guess) + (step) : (guess))
#define OP_DIV(T, x, y) CORRECTED(x / y, fma(-(x / y), y, x) / y)
#define OP_SQRT(T, x) CORRECTED(sqrt(x), fma(-sqrt(x), sqrt(x), x) / (2.0f * sqrt(x)))
#define OP_FMOD(T, x, y) fmod(x, y)
#define OP_MAX(T, x, y) (x < y || y != y ? y : x)
#define OP_MIN(T, x, y) (y < x || y != y ? y : x)
#define OP_NEG(T, x) (-x)
#define OP_ABS(T, x) fabs(x)
#define OP_SIGN(T, x) (x != x ? x : sign(x))
#define OP_POW(T, x, y) pow(x, y)
#define OP_EXP(T, x) EXP(T, x)
#define OP_LOG(T, x) log(x)
#define OP_SIN(T, x) sin(x)
#define OP_COS(T, x) cos(x)
#define OP_TAN(T, x) tan(x)
#define OP_ASIN(T, x) asin(x)
#define OP_ACOS(T, x) acos(x)
#define OP_ATAN(T, x) atan(x)
#define OP_SINH(T, x) sinh(x)
#define OP_COSH(T, x) cosh(x)
#define OP_ASINH(T, x) asinh(x)
#define OP_ACOSH(T, x) acosh(x)
#define OP_ATANH(T, x) atanh(x)
#define OP_EXPM1(T, x) expm1(x)
#define OP_LOG1P(T, x) log1p(x)
#define OP_ERF(T, x) erf(x)
#define OP_FLOOR(T, x) floor(x)
#define OP_CEIL(T, x) ceil(x)
#define OP_ROUND(T, x) rint(x)
#define OP_RELU(T, x) (x < 0.0f ? (T)0.0f : x)
#define OP_PRELU(T, x, slope) (x < 0.0f ? x * slope : x)
#define OP_ELU(T, x, alpha) (x < 0.0f ? alpha * (EXP(T, x) - 1.0f) : x)
#define OP_TANH(T, x) tanh(x)
#define OP_SIGMOID(T, x) QUOTIENT(T, 1.0f, 1.0f + EXP(T, -x))
#define OP_SILU(T, x) QUOTIENT(T, x, 1.0f + EXP(T, -x))
#define OP_SOFTPLUS(T, x) (OP_RELU(T, x) + log1p(EXP(T, -fabs(x))))
// tanh(softplus(x)) is n / (n + 2), where n = e^x (e^x + 2).
#define MISH_N(T, x) (EXP(T, fmin(x, 20.0f)) * (EXP(T, fmin(x, 20.0f)) + 2.0f))
#define OP_MISH(T, x) (x * QUOTIENT(T, MISH_N(T, x), MISH_N(T, x) + 2.0f))
#define OP_GELU(T, x) (0.5f * x * (1.0f + erf(x * M_SQRT1_2_F)))
#define OP_GELU_TANH(T, x) QUOTIENT(T, x, 1.0f + EXP(T, -1.5957691216f * (x + 0.044715f * x * x * x)))

#define COMBINE_SUM(x, y) ((x) + (y))
#define COMBINE_PROD(x, y) ((x) * (y))
#define COMBINE_MAX(x, y) ((x) < (y) || (y) != (y) ? (y) : (x))
#define COMBINE_MIN(x, y) ((y) < (x) || (y) != (y) ? (y) : (x))
