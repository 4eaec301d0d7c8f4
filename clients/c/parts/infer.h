/* ---- The payloads of INFER and RESULT, and the same tensors in a region of an arena. ---- */

enum { CLPOOL_FRAME_ALIGNMENT_ = 8, CLPOOL_REGION_ALIGNMENT_ = 64 };

static inline size_t clpool_type_size_(clpool_type type) {
    static const uint8_t sizes[] = {4, 2, 1, 1, 1, 2, 4, 8, 2, 4, 8};
    return sizes[type];
}

static inline uint64_t clpool_input_bytes_(const clpool_request *request, uint32_t index) {
    uint64_t elements = (uint64_t)request->rows * request->network->inputs[index].elements;
    return elements * clpool_type_size_(request->inputs[index].type);
}

/* 0 if it is not wanted. */
static inline uint64_t clpool_output_bytes_(const clpool_request *request, uint32_t index) {
    const clpool_tensor *output = &request->network->outputs[index];
    if (request->wanted && !request->wanted[index]) return 0;
    return (uint64_t)request->rows * output->elements * clpool_type_size_(output->type);
}

static inline uint64_t clpool_inputs_size_(const clpool_request *request, uint64_t alignment) {
    uint64_t size = 0;
    for (uint32_t i = 0; i < request->network->input_count; i++)
        size += clpool_round_up_(clpool_input_bytes_(request, i), alignment);
    return size;
}

static inline uint64_t clpool_region_size_(const clpool_request *request) {
    uint64_t size = clpool_inputs_size_(request, CLPOOL_REGION_ALIGNMENT_);
    for (uint32_t i = 0; i < request->network->output_count; i++)
        size += clpool_round_up_(clpool_output_bytes_(request, i), CLPOOL_REGION_ALIGNMENT_);
    return size;
}

/* Of an INFER up to its first input. */
static inline size_t clpool_record_size_(const clpool_request *request) {
    size_t tensors = (size_t)request->network->input_count + request->network->output_count;
    return (size_t)clpool_round_up_(32 + tensors + (request->options ? strlen(request->options) : 0), 8);
}

/* Returns its end. */
static inline uint8_t *clpool_encode_record_(const clpool_request *request, uint8_t *start) {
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
    return clpool_pad_(clpool_put_(to, request->options, options), start);
}

static inline void clpool_encode_inputs_(const clpool_request *request, uint8_t *to, uint64_t alignment) {
    for (uint32_t i = 0; i < request->network->input_count; i++) {
        size_t size = (size_t)clpool_input_bytes_(request, i), padded = (size_t)clpool_round_up_(size, alignment);
        memset(clpool_put_(to, request->inputs[i].data, size), 0, padded - size);
        to += padded;
    }
}

/* Makes the request's RESULT up to its first output, with no version yet. Returns whether there was memory for it. */
static inline int clpool_begin_result_(const clpool_request *request, clpool_buffer_ *result) {
    uint32_t count = request->network->output_count;
    uint8_t *to = clpool_grow_(result, 8 + 8 * (size_t)count);
    if (!to) return 0;
    to = clpool_put_word_(clpool_put_word_(to, 0), count);
    for (uint32_t i = 0; i < count; i++) {
        uint64_t size = clpool_output_bytes_(request, i);
        to = clpool_put_(to, &size, 8);
    }
    return 1;
}

/* Makes the whole RESULT from that beginning and the outputs in a region. Returns whether there was memory for it. */
static inline int clpool_copy_result_(const clpool_buffer_ *beginning, const uint8_t *outputs, clpool_buffer_ *result) {
    result->size = 0;
    if (!clpool_append_(result, (const char *)beginning->data, beginning->size)) return 0;
    for (size_t at = 8; at < beginning->size; at += 8) {
        uint64_t size;
        memcpy(&size, beginning->data + at, 8);
        if (!clpool_append_(result, (const char *)outputs, (size_t)clpool_round_up_(size, CLPOOL_FRAME_ALIGNMENT_)))
            return 0;
        outputs += clpool_round_up_(size, CLPOOL_REGION_ALIGNMENT_);
    }
    return 1;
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
