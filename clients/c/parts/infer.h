/* ---- The payloads of INFER and RESULT. ---- */

static inline size_t clpool_type_size_(clpool_type type) {
    static const uint8_t sizes[] = {4, 2, 1, 1, 1, 2, 4, 8, 2, 4, 8};
    return sizes[type];
}

static inline uint64_t clpool_infer_size_(const clpool_request *request) {
    const clpool_network *network = request->network;
    uint64_t options = request->options ? strlen(request->options) : 0;
    uint64_t size = clpool_round_up_(32 + options + network->input_count + network->output_count, 8);
    for (uint32_t i = 0; i < network->input_count; i++) {
        uint64_t position = network->inputs[i].elements * clpool_type_size_(request->inputs[i].type);
        size += clpool_round_up_(request->rows * position, 8);
    }
    return size;
}

static inline uint64_t clpool_result_size_(const clpool_request *request) {
    const clpool_network *network = request->network;
    uint64_t size = 8 + 8 * (uint64_t)network->output_count;
    for (uint32_t i = 0; i < network->output_count; i++) {
        uint64_t position = network->outputs[i].elements * clpool_type_size_(network->outputs[i].type);
        if (!request->wanted || request->wanted[i]) size += clpool_round_up_(request->rows * position, 8);
    }
    return size;
}

static inline void clpool_encode_infer_(const clpool_request *request, uint8_t *start) {
    const clpool_network *network = request->network;
    size_t options = request->options ? strlen(request->options) : 0;
    uint8_t *to = clpool_put_word_(start, network->id);
    to = clpool_put_word_(to, request->rows);
    to = clpool_put_(to, &request->priority, 4);
    to = clpool_put_word_(to, 0); /* the newest version */
    to = clpool_put_(to, &request->timeout, 8);
    to = clpool_put_word_(to, 0); /* flags */
    to = clpool_put_word_(to, (uint32_t)options);
    for (uint32_t i = 0; i < network->input_count; i++)
        *to++ = (uint8_t)(network->inputs[i].type == CLPOOL_FLOAT32 ? request->inputs[i].type : 0);
    for (uint32_t i = 0; i < network->output_count; i++) *to++ = !request->wanted || request->wanted[i];
    to = clpool_pad_(clpool_put_(to, request->options, options), start);
    for (uint32_t i = 0; i < network->input_count; i++) {
        const clpool_input *input = &request->inputs[i];
        to = clpool_put_(to, input->data, request->rows * network->inputs[i].elements * clpool_type_size_(input->type));
        to = clpool_pad_(to, start);
    }
}

static inline int clpool_decode_result_(clpool_reply *reply, const clpool_buffer_ *payload) {
    clpool_reader_ reader = clpool_read_payload_(payload);
    reply->version = clpool_word_(&reader);
    uint64_t count = clpool_word_(&reader), size = 8 + 8 * count;
    for (uint64_t i = 0; i < count && !reader.bad; i++) {
        size += clpool_round_up_(clpool_word_(&reader), 8);
        if (clpool_word_(&reader)) reader.bad = 1; /* the high half: no frame is that large */
    }
    if (!reader.bad && size == payload->size) reply->payload_ = payload->data;
    return reply->payload_ != NULL;
}

static inline const void *clpool_output(const clpool_reply *reply, uint32_t index) {
    uint32_t count = 0;
    uint64_t size = 0;
    if (reply->payload_) memcpy(&count, reply->payload_ + 4, 4);
    if (index >= count) return NULL;
    const uint8_t *data = reply->payload_ + 8 + 8 * (size_t)count;
    for (uint32_t i = 0; i <= index; i++) {
        data += (size + 7) / 8 * 8;
        memcpy(&size, reply->payload_ + 8 + 8 * (size_t)i, 8);
    }
    return size ? data : NULL;
}
