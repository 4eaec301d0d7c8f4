/* ---- The GREETING, which lists the networks. ---- */

/* Reads a count, and allocates so many items. Each takes at least a word of the message, which bounds them. */
static inline void *clpool_items_(clpool_reader_ *reader, uint32_t *count, size_t size) {
    uint32_t wanted = clpool_word_(reader);
    void *items = wanted <= (size_t)(reader->end - reader->at) / 4 ? calloc((size_t)wanted + 1, size) : NULL;
    if (!items) reader->bad = 1;
    *count = items ? wanted : 0;
    return items;
}

static inline clpool_tensor *clpool_tensors_(clpool_reader_ *reader, uint32_t *count) {
    clpool_tensor *tensors = (clpool_tensor *)clpool_items_(reader, count, sizeof *tensors);
    for (uint32_t i = 0; i < *count; i++) {
        clpool_tensor *tensor = &tensors[i];
        tensor->name = clpool_text_(reader);
        uint32_t type = clpool_word_(reader);
        if (type > CLPOOL_UINT64) reader->bad = 1;
        tensor->type = reader->bad ? CLPOOL_FLOAT32 : (clpool_type)type;
        tensor->shape = (uint32_t *)clpool_items_(reader, &tensor->rank, sizeof *tensor->shape);
        tensor->elements = 1;
        for (uint32_t axis = 0; axis < tensor->rank; axis++)
            tensor->elements *= tensor->shape[axis] = clpool_word_(reader);
    }
    return tensors;
}

/* The networks' names point into the payload. Returns whether it could be read. */
static inline int clpool_decode_greeting_(clpool_client *client, const clpool_buffer_ *payload,
                                          uint32_t *max_swap_bytes) {
    clpool_reader_ reader = clpool_read_payload_(payload);
    if (clpool_word_(&reader) != CLPOOL_PROTOCOL_VERSION) return 0;
    client->max_rows = clpool_word_(&reader);
    client->max_bytes = clpool_word_(&reader);
    client->max_request_bytes = clpool_word_(&reader);
    *max_swap_bytes = clpool_word_(&reader);
    client->networks = (clpool_network *)clpool_items_(&reader, &client->network_count, sizeof *client->networks);
    for (uint32_t i = 0; i < client->network_count; i++) {
        clpool_network *network = &client->networks[i];
        network->id = clpool_word_(&reader);
        network->name = clpool_text_(&reader);
        network->description = clpool_text_(&reader);
        network->inputs = clpool_tensors_(&reader, &network->input_count);
        network->outputs = clpool_tensors_(&reader, &network->output_count);
    }
    return !reader.bad;
}

static inline void clpool_free_network_(clpool_network *network) {
    for (uint32_t i = 0; i < network->input_count; i++) free(network->inputs[i].shape);
    for (uint32_t i = 0; i < network->output_count; i++) free(network->outputs[i].shape);
    free(network->inputs);
    free(network->outputs);
}
