/* Sessions. Each has a connection of its own, and the server keeps its networks for as long as that lasts. */

/* The model as the server has loaded it, for one set of shapes of a position. */
typedef struct Variant {
    struct Variant *next;
    char *options; /* of clpool_add */
    const clpool_network *network;
    Layout *inputs, *outputs; /* in the network's order */
} Variant;

struct OrtSession {
    clpool_client client;
    Declarations inputs, outputs;
    OrtModelMetadata *metadata;
    char *label;       /* for messages */
    Variant *variants; /* one, unless `model` is kept */
    Buffer model;      /* kept if only the inputs of a run can tell the shapes */
    Mutex lock;        /* of `variants`, if `model` is kept */
};

static void free_variant(Variant *variant) {
    free(variant->options);
    free(variant->inputs);
    free(variant->outputs);
    free(variant);
}

static void ReleaseSession(OrtSession *session) {
    if (!session) return;
    clpool_close(&session->client);
    for (Variant *variant; (variant = session->variants); free_variant(variant)) session->variants = variant->next;
    free_declarations(&session->inputs);
    free_declarations(&session->outputs);
    ReleaseModelMetadata(session->metadata);
    free(session->label);
    free(session->model.data);
    free(session);
}

static OrtStatus *append_json_text(Buffer *json, const char *text) {
    TRY(append_string(json, "\""));
    for (; *text; text++) {
        char escape[8];
        snprintf(escape, sizeof escape, "\\u%04x", (uint8_t)*text);
        TRY((uint8_t)*text < ' ' || *text == '"' || *text == '\\' ? append_string(json, escape)
                                                                  : append(json, text, 1));
    }
    return append_string(json, "\"");
}

/* The options of clpool_add, for the shapes of these values or with NULL the declared ones. With `whole`, no input has
 * a batch axis. */
static OrtStatus *write_options(const OrtSession *session, const OrtValue *const *values, bool whole, Buffer *json) {
    const char *separator = "";
    TRY(append_string(json, "{\"label\": "));
    TRY(append_json_text(json, session->label));
    TRY(append_string(json, ", \"shapes\": {"));
    for (size_t i = 0; i < session->inputs.count; i++) {
        const Declared *input = &session->inputs.items[i];
        const Shape *shape = values ? &values[i]->shape : &input->type.tensor.shape;
        Shape position = {0};
        for (size_t axis = 0; axis < shape->rank; axis++)
            if (whole || axis != input->batch) position.extents[position.rank++] = shape->extents[axis];
        if (!whole && !input->open) continue;
        TRY(append_string(json, separator));
        TRY(append_json_text(json, input->name));
        TRY(append_string(json, ": "));
        TRY(append_string(json, show(&position).text));
        separator = ", ";
    }
    return append_string(json, "}}");
}

static OrtStatus *read_layouts(const clpool_details *details, const clpool_tensor *tensors, uint32_t count,
                               const Declarations *declared, Layout **layouts) {
    TRY(ALLOCATE(*layouts, count));
    for (uint32_t i = 0; i < count; i++) {
        size_t index = find_declared(declared, tensors[i].name);
        Element type = element(index < declared->count ? declared->items[index].type.tensor.type : ELEMENT(UNDEFINED));
        if (!type.size || type.served != tensors[i].type)
            return fail(ORT_INVALID_GRAPH, "%s is declared as %s, which it is not", tensors[i].name, type.name);
        TRY(read_layout(details, &tensors[i], &(*layouts)[i]));
    }
    return NULL;
}

/* It waits for the fastest kernels, so that an engine's first search or benchmark runs at full speed. */
static OrtStatus *load_variant(OrtSession *session, Bytes model, Variant *variant) {
    clpool_client *client = &session->client;
    clpool_source source = {.data = model.at, .size = count_of(model), .options = variant->options};
    clpool_details details;
    TRY(client_failure(client, clpool_add(client, &source, &variant->network)));
    TRY(client_failure(client, clpool_wait_ready(client)));
    const clpool_network *net = variant->network;
    OrtStatus *status = client_failure(client, clpool_describe(client, net, &details));
    if (!status) status = read_layouts(&details, net->inputs, net->input_count, &session->inputs, &variant->inputs);
    if (!status) status = read_layouts(&details, net->outputs, net->output_count, &session->outputs, &variant->outputs);
    if (!status) announce(&details);
    clpool_free_details(&details);
    return status;
}

/* Finds the variant for the arguments of write_options, and loads it if it is new. */
static OrtStatus *find_variant(OrtSession *session, Bytes model, const OrtValue *const *values, bool whole,
                               const Variant **out) {
    Buffer options = {0};
    Variant *variant = session->variants;
    OrtStatus *status = write_options(session, values, whole, &options);
    while (!status && variant && strcmp(variant->options, options.data)) variant = variant->next;
    if (status || variant || (status = ALLOCATE(variant, 0))) {
        free(options.data);
        *out = variant;
        return status;
    }
    *variant = (Variant){.next = session->variants, .options = options.data};
    if ((status = load_variant(session, model, variant))) free_variant(variant);
    else *out = session->variants = variant;
    return status;
}

/* Whether every extent of the inputs is known, but perhaps for that of the batch. */
static bool knows_shapes(const OrtSession *session, bool but_for_batch) {
    for (size_t i = 0; i < session->inputs.count; i++) {
        const Declared *input = &session->inputs.items[i];
        const Info *info = &input->type.tensor;
        if (input->type.is_tensor && !info->has_shape) return false;
        for (size_t axis = 0; axis < info->shape.rank; axis++)
            if (info->shape.extents[axis] == FREE && !(but_for_batch && axis == input->batch)) return false;
    }
    return true;
}

/* Fills in the extents of outputs that the model leaves unsaid, as ONNX Runtime's shape inference does. */
static void complete_outputs(OrtSession *session, const Variant *variant) {
    for (uint32_t i = 0; i < variant->network->output_count; i++) {
        size_t index = find_declared(&session->outputs, variant->network->outputs[i].name);
        Info *info = &session->outputs.items[index].type.tensor;
        Shape found = shape_for(&variant->outputs[i], FREE);
        if (!info->has_shape) info->has_shape = true, info->shape = found;
        for (size_t axis = 0; found.rank == info->shape.rank && axis < found.rank; axis++) {
            if (info->shape.extents[axis] != FREE || found.extents[axis] == FREE) continue;
            info->shape.extents[axis] = found.extents[axis];
            if (info->symbols[axis]) *info->symbols[axis] = 0;
        }
    }
}

static OrtStatus *load_model(OrtSession *session, Bytes model, const OrtSessionOptions *options) {
    Field graph = find_field(model, MODEL_GRAPH);
    const Variant *variant;
    if (!graph.number) return fail(ORT_INVALID_PROTOBUF, "%s is not an ONNX model, or is cut short", session->label);
    TRY(read_declarations(graph.content, GRAPH_INPUT, options, &session->inputs));
    TRY(read_declarations(graph.content, GRAPH_OUTPUT, options, &session->outputs));
    TRY(read_metadata(model, graph.content, &session->metadata));
    TRY(connect_to_server(&session->client));
    if (!knows_shapes(session, true)) return append(&session->model, model.at, count_of(model));
    OrtStatus *refusal = find_variant(session, model, NULL, false, &variant);
    if (GetErrorCode(refusal) == ORT_INVALID_GRAPH && knows_shapes(session, false)) {
        /* The axis that was taken for the batch may be none, as with a sequence of an overridden length. */
        OrtStatus *second = find_variant(session, model, NULL, true, &variant);
        ReleaseStatus(second ? second : refusal);
        if (!second) refusal = NULL;
    }
    if (!refusal) complete_outputs(session, variant);
    return refusal;
}

/* `folder` is that of any external data, or NULL. */
static OrtStatus *create_session(Bytes model, const char *label, const char *folder, const OrtSessionOptions *options,
                                 OrtSession **out) {
    static const OrtSessionOptions defaults;
    Buffer whole = {0};
    OrtSession *session;
    *out = NULL;
    TRY(ALLOCATE(session, 0));
    session->lock = (Mutex)MUTEX_INITIALIZER;
    OrtStatus *status = set_string(&session->label, label);
    for (char *at = session->label; !status && *at; at++)
        if (*at & 0x80) *at = '?'; /* a file's name need not be in UTF-8, but JSON must */
    if (!status && folder && !(status = append_whole(&whole, model, MODEL, folder, 0)))
        model = (Bytes){whole.data, whole.data + whole.size};
    if (!status) status = load_model(session, model, options ? options : &defaults);
    free(whole.data);
    if (status) ReleaseSession(session);
    else *out = session;
    return status;
}

static OrtStatus *CreateSessionFromArray(const OrtEnv *env, const void *data, size_t size,
                                         const OrtSessionOptions *options, OrtSession **out) {
    const char *key = "session.model_external_initializers_file_folder_path", *bytes = data;
    Bytes model = {bytes, bytes ? bytes + size : NULL};
    (void)env;
    return create_session(model, "the model", options ? GetKeyValue(&options->entries, key) : NULL, options, out);
}

static OrtStatus *CreateSession(const OrtEnv *env, const ORTCHAR_T *file, const OrtSessionOptions *options,
                                OrtSession **out) {
    Buffer path = {0}, folder = {0}, model = {0};
    OrtStatus *status = file ? append_path(&path, file) : fail(ORT_INVALID_ARGUMENT, "the model's path is null");
    (void)env;
    if (!status) status = append_file(&model, path.data, 0, -1);
    if (!status) status = append_string(&folder, path.data);
    drop_file_name(&folder);
    if (!status)
        status = create_session((Bytes){model.data, model.data + model.size}, path.data, folder.data, options, out);
    free(path.data);
    free(folder.data);
    free(model.data);
    return status;
}

static OrtStatus *CreateSessionWithPrepackedWeightsContainer(const OrtEnv *env, const ORTCHAR_T *file,
                                                             const OrtSessionOptions *options,
                                                             OrtPrepackedWeightsContainer *weights, OrtSession **out) {
    (void)weights;
    return CreateSession(env, file, options, out);
}

static OrtStatus *CreateSessionFromArrayWithPrepackedWeightsContainer(const OrtEnv *env, const void *data, size_t size,
                                                                      const OrtSessionOptions *options,
                                                                      OrtPrepackedWeightsContainer *weights,
                                                                      OrtSession **out) {
    (void)weights;
    return CreateSessionFromArray(env, data, size, options, out);
}
