/* ---- Finding, adding and describing networks. ---- */

static inline const clpool_network *clpool_find(const clpool_client *client, const char *name) {
    const clpool_network *found = NULL;
    uint32_t count = client->network_count;
    for (uint32_t i = 0; i < count; i++)
        if (name ? !strcmp(name, client->networks[i].name) : count == 1) return &client->networks[i];
    clpool_client shared; /* the same session, but an error leaves the caller's client as it is */
    shared.session_ = client->session_;
    clpool_thread_ *thread = name || !count ? clpool_enter_(&shared) : NULL;
    if (!thread) return NULL;
    for (const clpool_added_ *added = shared.session_->added; added && !found; added = added->next)
        if (name ? !strcmp(name, added->network.name) : added == shared.session_->added && !added->next)
            found = &added->network;
    clpool_leave_(&shared, thread, CLPOOL_OK);
    return found;
}

static inline uint32_t clpool_find_tensor_(const clpool_tensor *tensors, uint32_t count, const char *name) {
    for (uint32_t i = 0; i < count; i++)
        if (!strcmp(tensors[i].name, name)) return i;
    return CLPOOL_NOT_FOUND;
}

static inline uint32_t clpool_find_input(const clpool_network *network, const char *name) {
    return clpool_find_tensor_(network->inputs, network->input_count, name);
}

static inline uint32_t clpool_find_output(const clpool_network *network, const char *name) {
    return clpool_find_tensor_(network->outputs, network->output_count, name);
}

/* Returns whether the list could be read. */
static inline int clpool_json_tensors_(const char *list, char **room, clpool_tensor **tensors, uint32_t *count) {
    if (!list || !(*tensors = (clpool_tensor *)calloc(clpool_json_count_(list) + 1, sizeof **tensors))) return 0;
    for (const char *item = clpool_json_first_(list); item; item = clpool_json_next_(item)) {
        clpool_tensor *tensor = &(*tensors)[(*count)++];
        const char *shape = clpool_json_member_(item, "shape");
        uint32_t type = clpool_json_word_(clpool_json_member_(item, "type"));
        tensor->shape = (uint32_t *)calloc(clpool_json_count_(shape) + 1, sizeof *tensor->shape);
        if (!tensor->shape || type > CLPOOL_UINT64) return 0;
        tensor->name = clpool_json_text_(clpool_json_member_(item, "name"), room);
        tensor->type = (clpool_type)type;
        tensor->elements = 1;
        for (const char *extent = clpool_json_first_(shape); extent; extent = clpool_json_next_(extent))
            tensor->elements *= tensor->shape[tensor->rank++] = clpool_json_word_(extent);
    }
    return 1;
}

/* Keeps the network that a reply describes, once however often it is added. NULL if the reply cannot be read. */
static inline const clpool_network *clpool_keep_network_(clpool_session_ *session, const char *reply) {
    uint32_t id = clpool_json_word_(clpool_json_member_(reply, "id"));
    for (const clpool_added_ *known = session->added; known; known = known->next)
        if (known->network.id == id) return &known->network;
    clpool_added_ *added = (clpool_added_ *)calloc(1, sizeof *added);
    if (!added) return NULL;
    clpool_network *network = &added->network;
    char *room = added->texts = (char *)malloc(strlen(reply) + 1);
    const char *inputs = clpool_json_member_(reply, "inputs"), *outputs = clpool_json_member_(reply, "outputs");
    if (!room || !clpool_json_tensors_(inputs, &room, &network->inputs, &network->input_count) ||
        !clpool_json_tensors_(outputs, &room, &network->outputs, &network->output_count)) {
        clpool_free_added_(added);
        return NULL;
    }
    network->id = id;
    network->name = clpool_json_text_(clpool_json_member_(reply, "network"), &room);
    network->description = clpool_json_text_(clpool_json_member_(reply, "description"), &room);
    added->next = session->added;
    session->added = added;
    return network;
}

static inline const char *clpool_read_file_(const char *path, clpool_buffer_ *contents) {
    char block[1 << 14];
    const char *problem = NULL;
    FILE *file = clpool_open_for_reading_(path);
    if (!file) return strerror(errno);
    for (size_t count; !problem && (count = fread(block, 1, sizeof block, file));)
        if (!clpool_append_(contents, block, count)) problem = "out of memory";
    if (ferror(file)) problem = strerror(errno);
    fclose(file);
    return problem;
}

/* The caller's options come last, without their opening brace. Returns whether there was memory for it. */
static inline int clpool_encode_add_(const clpool_source *source, const char *options, clpool_buffer_ *json) {
    const char *start = source->name ? "{\"call\":\"add\"" : "{\"call\":\"add\",\"temporary\":true";
    const char *rest = clpool_json_first_(options);
    return clpool_append_(json, start, strlen(start)) &&
           (!source->name || clpool_json_add_(json, "network", source->name)) &&
           (!source->path || clpool_json_add_(json, "label", source->path)) &&
           clpool_append_(json, rest ? "," : "}", 1) && (!rest || clpool_append_(json, rest, strlen(rest)));
}

static inline int clpool_add(clpool_client *client, const clpool_source *source, const clpool_network **network) {
    clpool_buffer_ file = {NULL, 0, 0}, json = {NULL, 0, 0};
    const char *options = clpool_json_space_(source->options ? source->options : "{}");
    double deadline = clpool_deadline_(source->timeout);
    const char *unreadable = source->path ? clpool_read_file_(source->path, &file) : NULL;
    const void *data = source->path ? file.data : source->data;
    size_t size = source->path ? file.size : source->size;
    char *reply = NULL;
    int status;
    *network = NULL;
    clpool_thread_ *thread = clpool_enter_(client);
    if (!thread)
        status = CLPOOL_CLOSED;
    else if (unreadable)
        status = clpool_fail_(client, thread, CLPOOL_BAD_NETWORK, source->path, unreadable);
    else if (*options != '{')
        status = clpool_fail_(client, thread, CLPOOL_BAD_REQUEST, "the options must be a JSON object", "");
    else if (!client->session_->max_swap_bytes)
        status = clpool_fail_(client, thread, CLPOOL_BAD_REQUEST, "the server takes no networks from its clients",
                              "start it with --allow-swap");
    else if (size > client->session_->max_swap_bytes)
        status = clpool_fail_(client, thread, CLPOOL_BAD_NETWORK, "the file is past the server's max_swap_bytes", "");
    else if (!clpool_encode_add_(source, options, &json))
        status = clpool_fail_(client, thread, CLPOOL_CLOSED, "out of memory", "");
    else
        status = clpool_call_json_(client, thread, (const char *)json.data, data, size, deadline, &reply);
    if (!status && !(*network = clpool_keep_network_(client->session_, reply)))
        status = clpool_fail_(client, thread, CLPOOL_CLOSED, "cannot read the server's reply", "");
    free(file.data);
    free(json.data);
    free(reply);
    return thread ? clpool_leave_(client, thread, status) : status;
}

/* Returns whether there was memory for it. */
static inline int clpool_decode_details_(const char *reply, clpool_details *details) {
    const char *metadata = clpool_json_member_(reply, "metadata");
    char *room = details->texts_ = (char *)malloc(strlen(reply) + 1);
    details->metadata = (clpool_entry *)calloc(clpool_json_count_(metadata) / 2 + 1, sizeof *details->metadata);
    if (!room || !details->metadata) return 0;
    details->digest = clpool_json_text_(clpool_json_member_(reply, "digest"), &room);
    details->precision = clpool_json_text_(clpool_json_member_(reply, "precision"), &room);
    details->device = clpool_json_text_(clpool_json_member_(reply, "device"), &room);
    details->version = clpool_json_word_(clpool_json_member_(reply, "version"));
    details->batch_size = clpool_json_word_(clpool_json_member_(reply, "batch_size"));
    for (const char *key = clpool_json_first_(metadata); key; key = clpool_json_next_(clpool_json_next_(key))) {
        clpool_entry *entry = &details->metadata[details->metadata_count++];
        entry->key = clpool_json_text_(key, &room);
        entry->value = clpool_json_text_(clpool_json_next_(key), &room);
    }
    return 1;
}

static inline int clpool_describe(clpool_client *client, const clpool_network *network, clpool_details *details) {
    static const char start[] = "{\"call\":\"describe\"";
    clpool_buffer_ json = {NULL, 0, 0};
    char *reply = NULL;
    memset(details, 0, sizeof *details);
    clpool_thread_ *thread = clpool_enter_(client);
    if (!thread) return CLPOOL_CLOSED;
    int fits = clpool_append_(&json, start, sizeof start - 1) &&
               (!network || clpool_json_add_(&json, "network", network->name)) && clpool_append_(&json, "}", 1);
    double deadline = clpool_deadline_(client->session_->timeout);
    int status = CLPOOL_OK;
    if (fits) status = clpool_call_json_(client, thread, (const char *)json.data, NULL, 0, deadline, &reply);
    if (!status && !(fits && clpool_decode_details_(reply, details)))
        status = clpool_fail_(client, thread, CLPOOL_CLOSED, "out of memory", "");
    free(json.data);
    free(reply);
    return clpool_leave_(client, thread, status);
}

static inline void clpool_free_details(clpool_details *details) {
    free(details->texts_);
    free(details->metadata);
    memset(details, 0, sizeof *details);
}

static inline const char *clpool_metadata(const clpool_details *details, const char *key) {
    for (uint32_t i = 0; i < details->metadata_count; i++)
        if (!strcmp(details->metadata[i].key, key)) return details->metadata[i].value;
    return NULL;
}

static inline int clpool_wait_ready(clpool_client *client) {
    char *reply;
    clpool_thread_ *thread = clpool_enter_(client);
    if (!thread) return CLPOOL_CLOSED;
    int status = clpool_call_json_(client, thread, "{\"call\":\"wait_ready\"}", NULL, 0, 0, &reply);
    free(reply);
    return clpool_leave_(client, thread, status);
}
