// The register tile of the CPU kernels: HELD rows by VECTORS vectors of sums.
// It adds left[row * pitch + k] * RIGHT[tap][k][chunk + v] for all k below DEPTH.
#define CLEAR(sums) UNROLL for (int r = 0; r < HELD; r++) UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = 0.0f
#define MULTIPLY(sums, left, pitch, position, g, tap, chunk)                           \
    _Pragma("unroll 2") for (int k = 0; k < DEPTH; k++) {                              \
        vector right[VECTORS];                                                         \
        UNROLL for (int v = 0; v < VECTORS; v++) {                                     \
            const int j = RIGHT_CHUNKS % VECTORS ? min(chunk + v, RIGHT_CHUNKS - 1) : chunk + v; \
            RIGHT(right[v], position, g, tap, k, j);                                   \
        }                                                                              \
        UNROLL for (int r = 0; r < HELD; r++) {                                        \
            const float factor = (left)[r * (pitch) + k];                              \
            UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] += factor * right[v];  \
        }                                                                              \
    }

// OpenCL's own prefetch gains nothing on PoCL or Intel's runtime. Clang's needs a compiler that targets a CPU.
#if defined(__x86_64__) || defined(__aarch64__) || defined(cl_intel_vec_len_hint)
#define PREFETCH(at) __builtin_prefetch((const void *)(size_t)(at), 0, 2)
#else
#define PREFETCH(at)
#endif
