/* What a program may ask a session about its model. */

static OrtStatus *SessionGetInputCount(const OrtSession *session, size_t *out) {
    *out = session->inputs.count;
    return NULL;
}

static OrtStatus *SessionGetOutputCount(const OrtSession *session, size_t *out) {
    *out = session->outputs.count;
    return NULL;
}

/* Weights are fixed at load. */
static OrtStatus *SessionGetOverridableInitializerCount(const OrtSession *session, size_t *out) {
    (void)session;
    *out = 0;
    return NULL;
}

static OrtStatus *check_index(const Declarations *declared, size_t index) {
    return index < declared->count ? NULL : fail(ORT_INVALID_ARGUMENT, "the model has no tensor of that index");
}

static OrtStatus *SessionGetInputName(const OrtSession *session, size_t index, OrtAllocator *allocator, char **out) {
    TRY(check_index(&session->inputs, index));
    return give_text(allocator, session->inputs.items[index].name, out);
}

static OrtStatus *SessionGetOutputName(const OrtSession *session, size_t index, OrtAllocator *allocator, char **out) {
    TRY(check_index(&session->outputs, index));
    return give_text(allocator, session->outputs.items[index].name, out);
}

static OrtStatus *SessionGetInputTypeInfo(const OrtSession *session, size_t index, OrtTypeInfo **out) {
    TRY(check_index(&session->inputs, index));
    return give_type(&session->inputs.items[index].type, out);
}

static OrtStatus *SessionGetOutputTypeInfo(const OrtSession *session, size_t index, OrtTypeInfo **out) {
    TRY(check_index(&session->outputs, index));
    return give_type(&session->outputs.items[index].type, out);
}

static OrtStatus *SessionGetMemoryInfoForInputs(const OrtSession *session, const OrtMemoryInfo **out, size_t count) {
    for (size_t i = 0; i < count; i++) out[i] = &host_memory;
    (void)session;
    return NULL;
}

static OrtStatus *SessionGetMemoryInfoForOutputs(const OrtSession *session, const OrtMemoryInfo **out, size_t count) {
    return SessionGetMemoryInfoForInputs(session, out, count);
}

static OrtStatus *SessionGetModelMetadata(const OrtSession *session, OrtModelMetadata **out) {
    (*out = session->metadata)->holders++;
    return NULL;
}

#define METADATA_TEXT(name, field)                                                                  \
    static OrtStatus *name(const OrtModelMetadata *metadata, OrtAllocator *allocator, char **out) { \
        return give_text(allocator, metadata->field, out);                                          \
    }
METADATA_TEXT(ModelMetadataGetProducerName, producer)
METADATA_TEXT(ModelMetadataGetGraphName, graph_name)
METADATA_TEXT(ModelMetadataGetDomain, domain)
METADATA_TEXT(ModelMetadataGetDescription, description)
METADATA_TEXT(ModelMetadataGetGraphDescription, graph_description)

static OrtStatus *ModelMetadataGetVersion(const OrtModelMetadata *metadata, int64_t *out) {
    *out = metadata->version;
    return NULL;
}

static OrtStatus *ModelMetadataLookupCustomMetadataMap(const OrtModelMetadata *metadata, OrtAllocator *allocator,
                                                       const char *key, char **out) {
    const char *value = GetKeyValue(&metadata->custom, key);
    *out = NULL;
    return value ? give_text(allocator, value, out) : NULL;
}

static OrtStatus *ModelMetadataGetCustomMetadataMapKeys(const OrtModelMetadata *metadata, OrtAllocator *allocator,
                                                        char ***out, int64_t *count) {
    const OrtKeyValuePairs *pairs = &metadata->custom;
    *out = NULL;
    if (pairs->count) TRY(AllocatorAlloc(allocator, pairs->count * sizeof **out, (void **)out));
    for (size_t i = 0; i < pairs->count; i++) TRY(give_text(allocator, pairs->keys[i], &(*out)[i]));
    *count = (int64_t)pairs->count;
    return NULL;
}
