/* Converts elements between a model's types and those of clpool's requests. The loops are written to be vectorised. */

static uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return bits;
}

static float float_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

/* Both round to the nearest, and ties to even. */
static uint16_t to_bfloat16(float x) {
    uint32_t bits = bits_of(x);
    return (uint16_t)(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static uint16_t to_float16(float x) {
    const uint32_t infinity = 0x7f800000, smallest_normal = 113u << 23, too_large = 143u << 23;
    uint32_t size = bits_of(x) & 0x7fffffff;
    uint32_t normal = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f); /* floats from 0.5 up are 2^-24 apart */
    uint32_t half = size > infinity           ? 0x7e00
                    : size >= too_large       ? 0x7c00
                    : size >= smallest_normal ? normal
                                              : subnormal;
    return (uint16_t)(half | (bits_of(x) >> 16 & 0x8000));
}

/* Engines hold planes of small whole numbers as floats. As bytes, they cost a quarter as much to move.
 * Returns whether every one is exactly a byte. */
static bool narrow_to_bytes(uint8_t *restrict to, const float *restrict from, size_t count) {
    enum { LINE = 16, BLOCK = 256, AHEAD = 1024 }; /* in floats; a processor's own prefetching stops at each page */
    uint32_t differences = 0;
    for (size_t start = 0; start < count && !differences; start += BLOCK) {
        if (start + AHEAD + BLOCK <= count)
            for (size_t i = 0; i < BLOCK; i += LINE) __builtin_prefetch(from + start + AHEAD + i);
        for (size_t i = start, end = count - start < BLOCK ? count : start + BLOCK; i < end; i++) {
            int32_t low = bits_of(from[i] + 0x1p23f) & 0xff; /* floats from 2^23 up are 1 apart */
            to[i] = (uint8_t)low;
            differences |= bits_of((float)low) ^ bits_of(from[i]);
        }
    }
    return !differences;
}

/* The type in which an input is sent, and its size. */
static clpool_type sent_type(ONNXTensorElementDataType type) {
    return type == ELEMENT(FLOAT16) ? CLPOOL_FLOAT16 : element(type).served;
}

static size_t served_size(ONNXTensorElementDataType type) {
    return element(type).served == CLPOOL_FLOAT32 ? 4 : element(type).size;
}

static size_t sent_size(ONNXTensorElementDataType type) { return type == ELEMENT(FLOAT16) ? 2 : served_size(type); }

static void convert_input(void *restrict to, const void *restrict from, size_t count, ONNXTensorElementDataType type) {
    float *floats = to;
    if (type == ELEMENT(DOUBLE))
        for (size_t i = 0; i < count; i++) floats[i] = (float)((const double *)from)[i];
    else if (type == ELEMENT(BFLOAT16))
        for (size_t i = 0; i < count; i++) floats[i] = float_of((uint32_t)((const uint16_t *)from)[i] << 16);
    else memcpy(to, from, count * element(type).size);
}

static void convert_output(void *restrict to, const void *restrict from, size_t count, ONNXTensorElementDataType type) {
    const float *floats = from;
    if (type == ELEMENT(DOUBLE))
        for (size_t i = 0; i < count; i++) ((double *)to)[i] = floats[i];
    else if (type == ELEMENT(BFLOAT16))
        for (size_t i = 0; i < count; i++) ((uint16_t *)to)[i] = to_bfloat16(floats[i]);
    else if (type == ELEMENT(FLOAT16))
        for (size_t i = 0; i < count; i++) ((uint16_t *)to)[i] = to_float16(floats[i]);
    else memcpy(to, from, count * element(type).size);
}
