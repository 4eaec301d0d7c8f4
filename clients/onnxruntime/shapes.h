/* Element types and shapes, and the objects that describe them to the program. */

enum { MAX_RANK = 16, FREE = -1 };

#define ELEMENT(name) ONNX_TENSOR_ELEMENT_DATA_TYPE_##name

typedef struct {
    const char *name;
    size_t size;        /* 0 if clpool does not take the type */
    clpool_type served; /* what clpool computes with in its place */
} Element;

static Element element(ONNXTensorElementDataType type) {
    switch ((int)type) {
    case ELEMENT(FLOAT): return (Element){"float", 4, CLPOOL_FLOAT32};
    case ELEMENT(FLOAT16): return (Element){"float16", 2, CLPOOL_FLOAT32};
    case ELEMENT(BFLOAT16): return (Element){"bfloat16", 2, CLPOOL_FLOAT32};
    case ELEMENT(DOUBLE): return (Element){"double", 8, CLPOOL_FLOAT32};
    case ELEMENT(BOOL): return (Element){"bool", 1, CLPOOL_BOOL};
    case ELEMENT(INT8): return (Element){"int8", 1, CLPOOL_INT8};
    case ELEMENT(INT16): return (Element){"int16", 2, CLPOOL_INT16};
    case ELEMENT(INT32): return (Element){"int32", 4, CLPOOL_INT32};
    case ELEMENT(INT64): return (Element){"int64", 8, CLPOOL_INT64};
    case ELEMENT(UINT8): return (Element){"uint8", 1, CLPOOL_UINT8};
    case ELEMENT(UINT16): return (Element){"uint16", 2, CLPOOL_UINT16};
    case ELEMENT(UINT32): return (Element){"uint32", 4, CLPOOL_UINT32};
    case ELEMENT(UINT64): return (Element){"uint64", 8, CLPOOL_UINT64};
    default: return (Element){"an unsupported type", 0, CLPOOL_FLOAT32};
    }
}

typedef struct {
    size_t rank;
    int64_t extents[MAX_RANK];
} Shape;

static OrtStatus *set_shape(Shape *shape, const int64_t *extents, size_t rank) {
    if (rank > MAX_RANK) return fail(ORT_INVALID_ARGUMENT, "a tensor may have at most %d axes", MAX_RANK);
    for (size_t i = 0; i < rank; i++) shape->extents[i] = extents[i];
    shape->rank = rank;
    return NULL;
}

/* FREE if an extent is, or if no memory could hold them. */
static int64_t count_elements(const Shape *shape) {
    int64_t count = 1;
    for (size_t i = 0; i < shape->rank; i++) {
        int64_t extent = shape->extents[i];
        if (extent < 0 || (extent && count > INT64_MAX / 16 / extent)) return FREE;
        count *= extent;
    }
    return count;
}

static bool fits(const Shape *shape, const Shape *expected) {
    bool same = shape->rank == expected->rank;
    for (size_t i = 0; same && i < shape->rank; i++)
        same = expected->extents[i] == FREE || expected->extents[i] == shape->extents[i];
    return same;
}

typedef struct {
    char text[22 * MAX_RANK + 4];
} ShapeText;

/* As JSON. */
static ShapeText show(const Shape *shape) {
    ShapeText shown = {"["};
    for (size_t i = 0; i < shape->rank; i++)
        snprintf(shown.text + strlen(shown.text), 23, i ? ", %lld" : "%lld", (long long)shape->extents[i]);
    strcat(shown.text, "]");
    return shown;
}

struct OrtTensorTypeAndShapeInfo {
    ONNXTensorElementDataType type;
    bool has_shape;
    Shape shape;
    char *symbols[MAX_RANK]; /* the names of free axes, or NULL */
};

typedef OrtTensorTypeAndShapeInfo Info;

struct OrtTypeInfo {
    Info tensor;
    bool is_tensor;
    char *denotation;
};

static void free_symbols(Info *info) {
    for (size_t i = 0; i < MAX_RANK; i++) free(info->symbols[i]);
}

static void ReleaseTensorTypeAndShapeInfo(Info *info) {
    if (info) free_symbols(info);
    free(info);
}

static void ReleaseTypeInfo(OrtTypeInfo *info) {
    if (info) free_symbols(&info->tensor), free(info->denotation);
    free(info);
}

static OrtStatus *give_type(const OrtTypeInfo *type, OrtTypeInfo **out) {
    const Info *tensor = &type->tensor;
    TRY(ALLOCATE(*out, 0));
    **out = (OrtTypeInfo){{tensor->type, tensor->has_shape, tensor->shape, {NULL}}, type->is_tensor, NULL};
    for (size_t i = 0; i < tensor->shape.rank; i++) TRY(set_string(&(*out)->tensor.symbols[i], tensor->symbols[i]));
    return set_string(&(*out)->denotation, type->denotation);
}

static OrtStatus *CastTypeInfoToTensorInfo(const OrtTypeInfo *type, const Info **out) {
    *out = type->is_tensor ? &type->tensor : NULL;
    return NULL;
}

static OrtStatus *GetOnnxTypeFromTypeInfo(const OrtTypeInfo *type, ONNXType *out) {
    *out = type->is_tensor ? ONNX_TYPE_TENSOR : ONNX_TYPE_UNKNOWN;
    return NULL;
}

static OrtStatus *GetDenotationFromTypeInfo(const OrtTypeInfo *type, const char **out, size_t *size) {
    *size = strlen(*out = or_empty(type->denotation));
    return NULL;
}

static OrtStatus *CreateTensorTypeAndShapeInfo(Info **out) { return ALLOCATE(*out, 0); }

static OrtStatus *SetTensorElementType(Info *info, ONNXTensorElementDataType type) {
    info->type = type;
    return NULL;
}

static OrtStatus *GetDimensionsCount(const Info *info, size_t *out) {
    *out = info->shape.rank;
    return NULL;
}

static bool TensorTypeAndShape_HasShape(const Info *info) { return info->has_shape; }

static OrtStatus *GetTensorElementType(const Info *info, ONNXTensorElementDataType *out) {
    *out = info->type;
    return NULL;
}

static OrtStatus *SetDimensions(Info *info, const int64_t *extents, size_t rank) {
    info->has_shape = true;
    return set_shape(&info->shape, extents, rank);
}

static OrtStatus *GetDimensions(const Info *info, int64_t *out, size_t room) {
    for (size_t i = 0; i < room && i < info->shape.rank; i++) out[i] = info->shape.extents[i];
    return NULL;
}

static OrtStatus *GetSymbolicDimensions(const Info *info, const char **out, size_t room) {
    for (size_t i = 0; i < room && i < info->shape.rank; i++) out[i] = or_empty(info->symbols[i]);
    return NULL;
}

static OrtStatus *SetSymbolicDimensions(Info *info, const char **symbols, size_t count) {
    for (size_t i = 0; i < count && i < MAX_RANK; i++) TRY(set_string(&info->symbols[i], symbols[i]));
    return NULL;
}

static OrtStatus *GetTensorShapeElementCount(const Info *info, size_t *out) {
    *out = (size_t)count_elements(&info->shape);
    return NULL;
}
