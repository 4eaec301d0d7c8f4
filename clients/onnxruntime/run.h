/* Runs a session: checks the program's tensors, sends their positions, and puts the results in place. */

typedef struct {
    OrtSession *session;
    const Variant *variant;
    size_t rows;
    const OrtValue **given; /* in the model's order */
    /* The rest is in the network's order. */
    const OrtValue **inputs;
    OrtValue **outputs; /* held, or NULL if not wanted */
    uint8_t *wanted;
    clpool_input *sent;
    char **staging; /* for each input, in the form that is sent */
} Job;

static void free_job(Job *job) {
    const clpool_network *network = job->variant ? job->variant->network : NULL;
    for (uint32_t i = 0; job->staging && i < network->input_count; i++) free(job->staging[i]);
    for (uint32_t i = 0; job->outputs && i < network->output_count; i++) ReleaseValue(job->outputs[i]);
    free(job->given);
    free(job->inputs);
    free(job->outputs);
    free(job->wanted);
    free(job->sent);
    free(job->staging);
}

static OrtStatus *check_tensor(const char *name, const OrtValue *value, ONNXTensorElementDataType type,
                               const Shape *shape) {
    if (!value || (!value->data && count_bytes(value))) return fail(ORT_INVALID_ARGUMENT, "%s has no data", name);
    if (value->type != type)
        return fail(ORT_INVALID_ARGUMENT, "%s must be of %s, not %s", name, element(type).name,
                    element(value->type).name);
    if (!shape || fits(&value->shape, shape)) return NULL;
    return fail(ORT_INVALID_ARGUMENT, "%s must have the shape %s, not %s", name, show(shape).text,
                show(&value->shape).text);
}

static OrtStatus *take_inputs(Job *job, const char *const *names, const OrtValue *const *values, size_t count) {
    const Declarations *declared = &job->session->inputs;
    TRY(ALLOCATE(job->given, declared->count));
    for (size_t i = 0; i < count; i++) {
        size_t index = find_declared(declared, names[i]);
        if (index == declared->count)
            return fail(ORT_INVALID_ARGUMENT, "the model has no input %s", or_empty(names[i]));
        const Info *info = &declared->items[index].type.tensor;
        TRY(check_tensor(names[i], job->given[index] = values[i], info->type, info->has_shape ? &info->shape : NULL));
    }
    for (size_t i = 0; i < declared->count; i++)
        if (!job->given[i]) return fail(ORT_INVALID_ARGUMENT, "the input %s is missing", declared->items[i].name);
    return NULL;
}

static OrtStatus *choose_variant(Job *job) {
    OrtSession *session = job->session;
    if (!session->model.data) {
        job->variant = session->variants;
        return NULL;
    }
    Bytes model = {session->model.data, session->model.data + session->model.size};
    lock(&session->lock);
    OrtStatus *status = find_variant(session, model, job->given, false, &job->variant);
    unlock(&session->lock);
    return status;
}

/* An input with a fixed batch of 1, or with no batch axis, goes with every position of the others. */
static OrtStatus *count_rows(Job *job) {
    const clpool_network *network = job->variant->network;
    const Declarations *declared = &job->session->inputs;
    int64_t rows = FREE;
    TRY(ALLOCATE(job->inputs, network->input_count));
    for (uint32_t i = 0; i < network->input_count; i++) {
        const Layout *layout = &job->variant->inputs[i];
        size_t index = find_declared(declared, network->inputs[i].name);
        const OrtValue *value = job->inputs[i] = job->given[index];
        const Info *info = &declared->items[index].type.tensor;
        bool repeats = !layout->batched || (info->has_shape && info->shape.extents[layout->axis] == 1);
        Shape expected = shape_for(layout, repeats ? 1 : rows);
        TRY(check_tensor(network->inputs[i].name, value, value->type, &expected));
        if (!repeats) rows = value->shape.extents[layout->axis];
    }
    for (size_t i = 0; i < declared->count; i++)
        if (clpool_find_input(network, declared->items[i].name) == CLPOOL_NOT_FOUND && count_bytes(job->given[i]))
            return fail(ORT_INVALID_ARGUMENT, "the input %s must be empty", declared->items[i].name);
    job->rows = rows == FREE ? 1 : (size_t)rows;
    return NULL;
}

/* Uses the program's tensor for an output, or makes one if that is NULL. */
static OrtStatus *prepare_output(Job *job, const char *name, OrtValue *given) {
    const Declarations *declared = &job->session->outputs;
    size_t index = find_declared(declared, name);
    if (index == declared->count) return fail(ORT_INVALID_ARGUMENT, "the model has no output %s", or_empty(name));
    uint32_t i = clpool_find_output(job->variant->network, name);
    if (i == CLPOOL_NOT_FOUND) return fail(ORT_NOT_IMPLEMENTED, "the output %s is sampled at random, or empty", name);
    if (job->outputs[i]) return fail(ORT_INVALID_ARGUMENT, "the output %s is asked for twice", name);
    ONNXTensorElementDataType type = declared->items[index].type.tensor.type;
    Shape shape = shape_for(&job->variant->outputs[i], (int64_t)job->rows);
    job->wanted[i] = 1;
    if (!given) return CreateTensorAsOrtValue(&host_allocator, shape.extents, shape.rank, type, &job->outputs[i]);
    return check_tensor(name, job->outputs[i] = hold(given), type, &shape);
}

/* The offset in elements of a position's `part` of `outer`. A tensor of one position stands for each. */
static size_t locate(const Layout *layout, const OrtValue *value, size_t row, size_t part) {
    size_t rows = (size_t)count_elements(&value->shape) / (layout->outer * layout->inner);
    return (part * rows + row % rows) * layout->inner;
}

static bool in_order(const Job *job, const Layout *layout, const OrtValue *value) {
    return layout->outer == 1 && (size_t)count_elements(&value->shape) == job->rows * layout->inner;
}

static OrtStatus *stage_input(Job *job, uint32_t i, size_t first, size_t rows) {
    const Layout *layout = &job->variant->inputs[i];
    const OrtValue *value = job->inputs[i];
    size_t size = element(value->type).size, count = rows * layout->outer * layout->inner;
    bool ready = in_order(job, layout, value) && size == sent_size(value->type);
    size_t gathered = ready ? 0 : count * sent_size(value->type), narrowed = value->type == ELEMENT(FLOAT) ? count : 0;
    if (!job->staging[i] && !(job->staging[i] = malloc(gathered + narrowed + 1))) return &no_memory;
    const char *data = value->data;
    char *to = job->staging[i];
    job->sent[i] = (clpool_input){ready ? data + first * layout->inner * size : to, sent_type(value->type)};
    for (size_t row = first; !ready && row < first + rows; row++)
        for (size_t part = 0; part < layout->outer; part++, to += layout->inner * sent_size(value->type))
            convert_input(to, data + locate(layout, value, row, part) * size, layout->inner, value->type);
    if (narrowed && narrow_to_bytes((uint8_t *)to, job->sent[i].data, count))
        job->sent[i] = (clpool_input){to, CLPOOL_UINT8};
    return NULL;
}

static void store_output(const Layout *layout, OrtValue *value, const char *from, size_t first, size_t rows) {
    for (size_t row = first; row < first + rows; row++)
        for (size_t part = 0; part < layout->outer; part++, from += layout->inner * served_size(value->type)) {
            char *to = (char *)value->data + locate(layout, value, row, part) * element(value->type).size;
            convert_output(to, from, layout->inner, value->type);
        }
}

/* The most positions that the server takes in one request. It counts every output, wanted or not. */
static size_t most_rows(const Job *job) {
    const clpool_network *network = job->variant->network;
    const clpool_client *client = &job->session->client;
    size_t bytes = 1, room = client->max_request_bytes - client->max_request_bytes / 16; /* for headers and padding */
    for (uint32_t i = 0; i < network->input_count; i++)
        bytes += network->inputs[i].elements * sent_size(job->inputs[i]->type);
    for (uint32_t i = 0; i < network->output_count; i++)
        bytes += network->outputs[i].elements * (network->outputs[i].type == CLPOOL_FLOAT32 ? 4 : 8);
    return room < bytes ? 1 : room / bytes < client->max_rows ? room / bytes : client->max_rows;
}

static OrtStatus *evaluate(Job *job, const OrtRunOptions *options) {
    const clpool_network *network = job->variant->network;
    clpool_client *client = &job->session->client;
    TRY(ALLOCATE(job->sent, network->input_count));
    TRY(ALLOCATE(job->staging, network->input_count));
    for (size_t first = 0, most = most_rows(job); first < job->rows; first += most) {
        size_t rows = job->rows - first < most ? job->rows - first : most;
        clpool_request request = {
            .network = network, .rows = (uint32_t)rows, .inputs = job->sent, .wanted = job->wanted};
        clpool_reply reply;
        if (options && options->terminated) return fail(ORT_FAIL, "the run's options say to terminate");
        for (uint32_t i = 0; i < network->input_count; i++) TRY(stage_input(job, i, first, rows));
        TRY(client_failure(client, clpool_forward(client, &request, &reply)));
        for (uint32_t i = 0; i < network->output_count; i++)
            if (job->wanted[i])
                store_output(&job->variant->outputs[i], job->outputs[i], clpool_output(&reply, i), first, rows);
    }
    for (uint32_t i = 0; !job->rows && i < network->output_count; i++)
        if (job->wanted[i] && count_bytes(job->outputs[i]))
            return fail(ORT_INVALID_ARGUMENT, "the output %s needs a position", network->outputs[i].name);
    return NULL;
}

static OrtStatus *prepare_outputs(Job *job, const char *const *names, OrtValue **values, size_t count) {
    TRY(ALLOCATE(job->outputs, job->variant->network->output_count));
    TRY(ALLOCATE(job->wanted, job->variant->network->output_count));
    for (size_t i = 0; i < count; i++) TRY(prepare_output(job, names[i], values[i]));
    return NULL;
}

static OrtStatus *Run(OrtSession *session, const OrtRunOptions *options, const char *const *input_names,
                      const OrtValue *const *inputs, size_t input_count, const char *const *output_names,
                      size_t output_count, OrtValue **outputs) {
    Job job = {.session = session};
    if (!session || !output_count) return fail(ORT_INVALID_ARGUMENT, "a run needs a session, and at least one output");
    OrtStatus *status = take_inputs(&job, input_names, inputs, input_count);
    if (!status) status = choose_variant(&job);
    if (!status) status = count_rows(&job);
    if (!status) status = prepare_outputs(&job, output_names, outputs, output_count);
    if (!status) status = evaluate(&job, options);
    for (size_t i = 0; !status && i < output_count; i++)
        if (!outputs[i]) outputs[i] = hold(job.outputs[clpool_find_output(job.variant->network, output_names[i])]);
    free_job(&job);
    return status;
}
