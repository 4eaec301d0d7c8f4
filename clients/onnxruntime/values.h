/* Tensors. A binding shares them with the program, so they count their holders. */

struct OrtValue {
    ONNXTensorElementDataType type;
    Shape shape;
    void *data;
    OrtMemoryInfo memory;
    OrtAllocator *owner; /* frees the data; NULL if that is the program's job */
    _Atomic size_t holders;
};

static size_t count_bytes(const OrtValue *value) {
    return (size_t)count_elements(&value->shape) * element(value->type).size;
}

static OrtValue *hold(const OrtValue *value) {
    OrtValue *shared = (OrtValue *)value;
    shared->holders++;
    return shared;
}

static void ReleaseValue(OrtValue *value) {
    if (!value || --value->holders) return;
    if (value->owner && value->data) value->owner->Free(value->owner, value->data);
    free(value);
}

static OrtStatus *CreateTensorWithDataAsOrtValue(const OrtMemoryInfo *memory, void *data, size_t size,
                                                 const int64_t *extents, size_t rank, ONNXTensorElementDataType type,
                                                 OrtValue **out) {
    OrtValue value = {.type = type, .data = data, .memory = memory ? *memory : host_memory, .holders = 1};
    if (!element(type).size) return fail(ORT_NOT_IMPLEMENTED, "CreateTensor: ONNX's type %d is not supported", type);
    TRY(set_shape(&value.shape, extents, rank));
    if (count_elements(&value.shape) == FREE)
        return fail(ORT_INVALID_ARGUMENT, "no tensor can have the shape %s", show(&value.shape).text);
    if (size < count_bytes(&value))
        return fail(ORT_INVALID_ARGUMENT, "the buffer is too small for the shape %s", show(&value.shape).text);
    TRY(ALLOCATE(*out, 0));
    **out = value;
    return NULL;
}

static OrtStatus *CreateTensorWithDataAndDeleterAsOrtValue(OrtAllocator *deleter, void *data, size_t size,
                                                           const int64_t *extents, size_t rank,
                                                           ONNXTensorElementDataType type, OrtValue **out) {
    TRY(CreateTensorWithDataAsOrtValue(NULL, data, size, extents, rank, type, out));
    (*out)->owner = deleter;
    return NULL;
}

static OrtStatus *CreateTensorAsOrtValue(OrtAllocator *allocator, const int64_t *extents, size_t rank,
                                         ONNXTensorElementDataType type, OrtValue **out) {
    OrtValue *value;
    TRY(CreateTensorWithDataAndDeleterAsOrtValue(allocator, NULL, SIZE_MAX, extents, rank, type, &value));
    OrtStatus *status = AllocatorAlloc(allocator, count_bytes(value), &value->data);
    if (status) ReleaseValue(value);
    else *out = value;
    return status;
}

static OrtStatus *check_value(const OrtValue *value) {
    return value ? NULL : fail(ORT_INVALID_ARGUMENT, "the value is null");
}

static OrtStatus *IsTensor(const OrtValue *value, int *out) {
    *out = value != NULL;
    return NULL;
}

static OrtStatus *HasValue(const OrtValue *value, int *out) { return IsTensor(value, out); }

static OrtStatus *IsSparseTensor(const OrtValue *value, int *out) {
    (void)value;
    *out = 0;
    return NULL;
}

static OrtStatus *GetValueType(const OrtValue *value, ONNXType *out) {
    *out = value ? ONNX_TYPE_TENSOR : ONNX_TYPE_UNKNOWN;
    return NULL;
}

static OrtStatus *GetTensorData(const OrtValue *value, const void **out) {
    TRY(check_value(value));
    *out = value->data;
    return NULL;
}

static OrtStatus *GetTensorMutableData(OrtValue *value, void **out) { return GetTensorData(value, (const void **)out); }

static OrtStatus *GetTensorSizeInBytes(const OrtValue *value, size_t *out) {
    TRY(check_value(value));
    *out = count_bytes(value);
    return NULL;
}

static OrtStatus *GetTensorMemoryInfo(const OrtValue *value, const OrtMemoryInfo **out) {
    TRY(check_value(value));
    *out = &value->memory;
    return NULL;
}

static OrtStatus *GetTensorTypeAndShape(const OrtValue *value, Info **out) {
    TRY(check_value(value));
    TRY(ALLOCATE(*out, 0));
    **out = (Info){value->type, true, value->shape, {NULL}};
    return NULL;
}

static OrtStatus *GetTypeInfo(const OrtValue *value, OrtTypeInfo **out) {
    TRY(check_value(value));
    return give_type(&(OrtTypeInfo){{value->type, true, value->shape, {NULL}}, true, NULL}, out);
}

static OrtStatus *GetTensorElementTypeAndShapeDataReference(const OrtValue *value, ONNXTensorElementDataType *type,
                                                            const int64_t **extents, size_t *rank) {
    TRY(check_value(value));
    *type = value->type;
    *extents = value->shape.extents;
    *rank = value->shape.rank;
    return NULL;
}

static OrtStatus *TensorAt(OrtValue *value, const int64_t *indices, size_t count, void **out) {
    int64_t offset = 0;
    TRY(check_value(value));
    if (count != value->shape.rank) return fail(ORT_INVALID_ARGUMENT, "TensorAt needs an index for each axis");
    for (size_t i = 0; i < count; i++) {
        if (indices[i] < 0 || indices[i] >= value->shape.extents[i])
            return fail(ORT_INVALID_ARGUMENT, "TensorAt: an index is outside the shape %s", show(&value->shape).text);
        offset = offset * value->shape.extents[i] + indices[i];
    }
    *out = (char *)value->data + (size_t)offset * element(value->type).size;
    return NULL;
}
