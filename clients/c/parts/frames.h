/* ---- The socket transport. ---- */

/* Goes on reading a frame, without the lock. Returns whether it is whole, and ends the channel if it cannot be. */
static inline int clpool_receive_frame_(clpool_channel_ *channel, int patience) {
    clpool_header_ *header = &channel->header;
    clpool_unlock_(channel->lock);
    const char *problem = clpool_read_(channel->socket, header, sizeof *header, &channel->header_read, patience);
    if (!problem && channel->header_read == sizeof *header) {
        uint32_t kind = header->kind;
        clpool_buffer_ *payload = &channel->payload;
        if (kind != CLPOOL_GREETING_ && kind != CLPOOL_RESULT_ && kind != CLPOOL_ERROR_ && kind != CLPOOL_REPLY_)
            problem = "the other end is not a clpool server";
        else if (!payload->data && !clpool_grow_(payload, header->size))
            problem = "out of memory";
        else
            problem = clpool_read_(channel->socket, payload->data, header->size, &channel->payload_read, patience);
    }
    clpool_lock_(channel->lock);
    if (problem) clpool_end_(channel, "cannot receive: ", problem);
    if (problem || channel->header_read < sizeof *header || channel->payload_read < header->size) return 0;
    channel->header_read = channel->payload_read = 0;
    return 1;
}

/* Without shared memory, only the leader adds to the inbox, so nothing need interrupt it. */
static inline void clpool_read_frames_(clpool_channel_ *channel, int interruptible, int patience) {
    (void)interruptible;
    while (clpool_receive_frame_(channel, patience)) {
        clpool_call_ *call = clpool_claim_(channel, channel->header.id);
        if (call && call->session) {
            call->kind = channel->header.kind;
            call->payload = channel->payload;
            channel->payload.data = NULL;
            clpool_deliver_(channel, call);
        } else if (call) {
            free(call);
        } else if (channel->header.kind == CLPOOL_ERROR_) {
            clpool_reader_ reader = clpool_read_payload_(&channel->payload);
            clpool_word_(&reader);
            clpool_end_(channel, "the server says: ", clpool_text_(&reader));
        }
        clpool_free_buffer_(&channel->payload);
        if (patience) break; /* with none, the caller has more to send, and the server waits until all is read */
    }
}

/* Adds a frame to `unsent`, and returns the room for its payload. NULL if there is no memory. */
static inline uint8_t *clpool_add_frame_(clpool_channel_ *channel, uint32_t kind, uint64_t id, size_t size) {
    clpool_header_ header = {(uint32_t)size, kind, id};
    uint8_t *to = clpool_grow_(&channel->unsent, sizeof header + size);
    return to ? clpool_put_(to, &header, sizeof header) : NULL;
}

/* Adds a frame that will be answered, as `*call`. */
static inline uint8_t *clpool_add_call_(clpool_session_ *session, clpool_thread_ *thread, uint32_t kind, uint64_t id,
                                        size_t size, double deadline, clpool_call_ **call) {
    clpool_call_ *made = (clpool_call_ *)calloc(1, sizeof *made);
    uint8_t *to = made ? clpool_add_frame_(&session->channel, kind, id, size) : NULL;
    if (!to) {
        free(made);
        return NULL;
    }
    made->session = session;
    made->thread = thread;
    made->deadline = deadline;
    made->id = made->key = id;
    clpool_expect_(&session->channel, *call = made);
    return to;
}
