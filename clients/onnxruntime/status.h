/* Statuses, which are NULL for success, and the allocations that can end in one. */

struct OrtStatus {
    OrtErrorCode code;
    const char *message;
};

static OrtStatus no_memory = {ORT_FAIL, "clpool: out of memory"};

#define TRY(call)                    \
    do {                             \
        OrtStatus *failure = (call); \
        if (failure) return failure; \
    } while (0)

static OrtStatus *CreateStatus(OrtErrorCode code, const char *message) {
    if (!message) message = "";
    OrtStatus *status = malloc(sizeof *status + strlen(message) + 1);
    if (!status) return &no_memory;
    *status = (OrtStatus){code, strcpy((char *)(status + 1), message)};
    return status;
}

static OrtErrorCode GetErrorCode(const OrtStatus *status) { return status ? status->code : ORT_OK; }
static const char *GetErrorMessage(const OrtStatus *status) { return status ? status->message : ""; }

static void ReleaseStatus(OrtStatus *status) {
    if (status != &no_memory) free(status);
}

static OrtStatus *fail(OrtErrorCode code, const char *format, ...) {
    char message[2048] = "clpool: ";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message + strlen(message), sizeof message - strlen(message), format, arguments);
    va_end(arguments);
    return CreateStatus(code, message);
}

static OrtStatus *unsupported(const char *what) {
    return fail(ORT_NOT_IMPLEMENTED, "its ONNX Runtime library does not support %s", what);
}

/* Points `place` to so many zeroed items. */
#define ALLOCATE(place, count) (((place) = calloc((count) + 1, sizeof *(place))) ? NULL : &no_memory)

/* Adds a zeroed item to the end of an array. */
#define EXTEND(items, count) extend((void **)&(items), &(count), sizeof *(items))

static OrtStatus *extend(void **items, size_t *count, size_t size) {
    char *grown = realloc(*items, (*count + 1) * size);
    if (!grown) return &no_memory;
    memset(grown + (*count)++ * size, 0, size);
    *items = grown;
    return NULL;
}

/* Replaces `*place`, which is NULL or from here, with a copy of the text. */
static OrtStatus *set_text(char **place, const char *text, size_t size) {
    char *copy = calloc(size + 1, 1);
    if (!copy) return &no_memory;
    if (size) memcpy(copy, text, size);
    free(*place);
    *place = copy;
    return NULL;
}

static OrtStatus *set_string(char **place, const char *text) { return set_text(place, text, text ? strlen(text) : 0); }
static const char *or_empty(const char *text) { return text ? text : ""; }

/* Bytes that grow. A zero byte follows them. */
typedef struct {
    char *data;
    size_t size, capacity;
} Buffer;

static OrtStatus *reserve(Buffer *buffer, size_t more) {
    if (more < buffer->capacity - buffer->size) return NULL;
    char *grown = more < SIZE_MAX / 4 ? realloc(buffer->data, 2 * buffer->size + more + 1) : NULL;
    if (!grown) return &no_memory;
    *buffer = (Buffer){grown, buffer->size, 2 * buffer->size + more + 1};
    return NULL;
}

static OrtStatus *append(Buffer *buffer, const void *data, size_t size) {
    TRY(reserve(buffer, size));
    if (size) memcpy(buffer->data + buffer->size, data, size);
    buffer->data[buffer->size += size] = 0;
    return NULL;
}

static OrtStatus *append_string(Buffer *buffer, const char *text) { return append(buffer, text, strlen(text)); }
