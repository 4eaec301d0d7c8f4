/* What an ONNX model declares: its inputs and outputs, and its metadata. The server reads all the rest. */

/* The numbers of the fields, from onnx.proto. */
enum { MODEL_PRODUCER = 2, MODEL_DOMAIN = 4, MODEL_VERSION = 5, MODEL_DOC = 6, MODEL_GRAPH = 7, MODEL_METADATA = 14 };
enum { GRAPH_NODE = 1, GRAPH_NAME = 2, GRAPH_INITIALIZER = 5, GRAPH_DOC = 10, GRAPH_INPUT = 11, GRAPH_OUTPUT = 12 };
enum { NODE_ATTRIBUTE = 5, ATTRIBUTE_TENSOR = 5, ATTRIBUTE_GRAPH = 6 };
enum { TENSOR_NAME = 8, TENSOR_RAW_DATA = 9, TENSOR_EXTERNAL_DATA = 13, TENSOR_DATA_LOCATION = 14 };
enum { VALUE_NAME = 1, VALUE_TYPE = 2, TYPE_TENSOR = 1, TYPE_DENOTATION = 6, TYPE_ELEMENT = 1, TYPE_SHAPE = 2 };
enum { SHAPE_AXIS = 1, AXIS_EXTENT = 1, AXIS_SYMBOL = 2, AXIS_DENOTATION = 3 };

typedef struct {
    char *name;
    OrtTypeInfo type; /* with the session's sizes for free dimensions */
    bool open;        /* the model alone does not settle the shape of a position */
    size_t batch;     /* the axis that is likeliest to be the batch */
} Declared;

typedef struct {
    Declared *items;
    size_t count;
} Declarations;

struct OrtModelMetadata {
    char *producer, *graph_name, *domain, *description, *graph_description;
    int64_t version;
    OrtKeyValuePairs custom;
    _Atomic size_t holders; /* the program may keep it for longer than the session */
};

/* `count` if there is none of that name. */
static size_t find_declared(const Declarations *declared, const char *name) {
    size_t i = 0;
    while (i < declared->count && strcmp(declared->items[i].name, or_empty(name))) i++;
    return i;
}

static bool names_a_batch(const char *symbol) {
    return strstr(symbol, "batch") || strstr(symbol, "Batch") || strstr(symbol, "BATCH");
}

static OrtStatus *read_shape(Bytes shape, const OrtSessionOptions *options, Declared *declared) {
    Info *info = &declared->type.tensor;
    size_t free_axes = 0;
    bool named = false;
    for (Field axis; next_numbered(&shape, SHAPE_AXIS, &axis); info->shape.rank++) {
        size_t i = info->shape.rank;
        if (i == MAX_RANK) return fail(ORT_INVALID_GRAPH, "%s has more than %d axes", declared->name, MAX_RANK);
        Field extent = find_field(axis.content, AXIS_EXTENT);
        info->shape.extents[i] = (int64_t)extent.integer;
        if (extent.number && info->shape.extents[i] >= 0) continue;
        char *denotation = NULL;
        TRY(read_text(axis.content, AXIS_SYMBOL, &info->symbols[i]));
        TRY(read_text(axis.content, AXIS_DENOTATION, &denotation));
        if (!named && (!free_axes || names_a_batch(info->symbols[i]))) declared->batch = i;
        named |= names_a_batch(info->symbols[i]);
        free_axes++;
        const char *size = GetKeyValue(&options->sizes_by_name, info->symbols[i]);
        if (!size) size = GetKeyValue(&options->sizes_by_denotation, denotation);
        free(denotation);
        info->shape.extents[i] = size ? strtoll(size, NULL, 10) : FREE;
        if (size) *info->symbols[i] = 0;
    }
    declared->open = !info->has_shape || free_axes > 1;
    if (declared->open && !named && info->shape.extents[0] == 1) declared->batch = 0;
    return NULL;
}

static bool is_initializer(Bytes graph, Bytes name) {
    for (Field tensor; next_numbered(&graph, GRAPH_INITIALIZER, &tensor);) {
        Bytes other = find_field(tensor.content, TENSOR_NAME).content;
        if (name.at && other.at && count_of(other) == count_of(name) && !memcmp(other.at, name.at, count_of(name)))
            return true;
    }
    return false;
}

/* Old models list their weights among the inputs. */
static OrtStatus *read_declarations(Bytes graph, uint64_t number, const OrtSessionOptions *options, Declarations *out) {
    Bytes rest = graph;
    for (Field value; next_numbered(&rest, number, &value);) {
        if (number == GRAPH_INPUT && is_initializer(graph, find_field(value.content, VALUE_NAME).content)) continue;
        TRY(EXTEND(out->items, out->count));
        Declared *declared = &out->items[out->count - 1];
        Bytes type = find_field(value.content, VALUE_TYPE).content;
        Field tensor = find_field(type, TYPE_TENSOR), shape = find_field(tensor.content, TYPE_SHAPE);
        declared->type.is_tensor = tensor.number;
        declared->type.tensor.type = (ONNXTensorElementDataType)find_field(tensor.content, TYPE_ELEMENT).integer;
        declared->type.tensor.has_shape = shape.number;
        TRY(read_text(value.content, VALUE_NAME, &declared->name));
        TRY(read_text(type, TYPE_DENOTATION, &declared->type.denotation));
        TRY(read_shape(shape.content, options, declared));
    }
    return NULL;
}

static void free_declarations(Declarations *declared) {
    for (size_t i = 0; i < declared->count; i++) {
        free(declared->items[i].name);
        free(declared->items[i].type.denotation);
        free_symbols(&declared->items[i].type.tensor);
    }
    free(declared->items);
}

static OrtStatus *read_metadata(Bytes model, Bytes graph, OrtModelMetadata **out) {
    TRY(ALLOCATE(*out, 0));
    OrtModelMetadata *metadata = *out;
    Field version = find_field(model, MODEL_VERSION);
    metadata->holders = 1;
    metadata->version = version.number ? (int64_t)version.integer : INT64_MAX; /* as ONNX Runtime has it */
    TRY(read_text(model, MODEL_PRODUCER, &metadata->producer));
    TRY(read_text(model, MODEL_DOMAIN, &metadata->domain));
    TRY(read_text(model, MODEL_DOC, &metadata->description));
    TRY(read_text(graph, GRAPH_NAME, &metadata->graph_name));
    TRY(read_text(graph, GRAPH_DOC, &metadata->graph_description));
    return read_pairs(model, MODEL_METADATA, &metadata->custom);
}

static void ReleaseModelMetadata(OrtModelMetadata *metadata) {
    if (!metadata || --metadata->holders) return;
    free(metadata->producer);
    free(metadata->graph_name);
    free(metadata->domain);
    free(metadata->description);
    free(metadata->graph_description);
    free_pairs(&metadata->custom);
    free(metadata);
}
