/* ---- Sending and receiving frames. The leader also ends overdue calls, and sends what is left over. ---- */

#define CLPOOL_SOCKET_KEY_ ((uint64_t)1 << 63) /* added to an id, so that it is no address */
#define CLPOOL_POLL_SECONDS_ 0.0004            /* a frame that is due within this time is polled for, to save a sleep */

/* Adds a frame to `unsent`, and returns the room for its payload. Without the memory, it ends the connection. */
static inline uint8_t *clpool_add_frame_(clpool_session_ *session, uint32_t kind, uint64_t key, size_t size) {
    clpool_header_ header = {(uint32_t)size, kind, key};
    uint8_t *to = clpool_grow_(&session->unsent, sizeof header + size);
    if (!to) clpool_end_(session, "", "out of memory");
    return to ? clpool_put_(to, &header, sizeof header) : NULL;
}

/* Sends `unsent`. If another thread is already writing, that one sends it, with whatever else has gathered.
 * Returns 0 if the server has stopped taking it, and then the next flush goes on. */
static inline int clpool_flush_(clpool_session_ *session) {
    clpool_buffer_ *sending = &session->sending;
    if (session->writing) return 1;
    session->writing = 1;
    while (session->sent < sending->size || session->unsent.size) {
        if (session->sent == sending->size) {
            clpool_buffer_ spare = *sending;
            *sending = session->unsent;
            session->unsent = spare;
            session->unsent.size = session->sent = 0;
        }
        clpool_unlock_(&session->lock);
        const char *problem = clpool_write_(session->socket, sending->data, sending->size, &session->sent);
        if (problem) clpool_shut_down_(session->socket, 0); /* the leader then reads the server's reason, or the end */
        clpool_lock_(&session->lock);
        if (problem) session->write_problem = problem, session->sent = sending->size;
        if (session->sent < sending->size) break;
    }
    session->writing = 0;
    return session->sent == sending->size;
}

static inline void clpool_retire_(clpool_session_ *session, clpool_arena_ *arena) {
    if (!arena) return;
    clpool_add_frame_(session, CLPOOL_UNMAP_, arena->base, 0);
    clpool_close_arena_(arena);
}

static inline void clpool_release_(clpool_session_ *session, clpool_call_ *call) {
    clpool_retire_(session, clpool_free_region_(&session->allocator, call->region));
    free(call->payload.data);
    free(call);
}

/* Goes on reading a frame, without the lock. Returns whether it is whole, and ends the connection if it cannot be. */
static inline int clpool_receive_frame_(clpool_session_ *session, int patience) {
    clpool_header_ *header = &session->header;
    clpool_socket_ socket = session->socket;
    int *file = &session->file;
    clpool_unlock_(&session->lock);
    double soon = clpool_now_() + CLPOOL_POLL_SECONDS_;
    while (patience && session->was_prompt && !clpool_socket_ready_(socket, 0, 0) && clpool_now_() < soon)
        clpool_yield_();
    const char *problem = clpool_read_(socket, header, sizeof *header, &session->header_read, file, patience);
    session->was_prompt = clpool_now_() < soon;
    if (!problem && session->header_read == sizeof *header) {
        clpool_buffer_ *payload = &session->payload;
        if (header->kind > CLPOOL_DONE_ || !(CLPOOL_SERVER_KINDS_ >> header->kind & 1))
            problem = "the other end is not a clpool server";
        else if (!payload->data && !clpool_grow_(payload, header->size))
            problem = "out of memory";
        else
            problem = clpool_read_(socket, payload->data, header->size, &session->payload_read, file, patience);
    }
    clpool_lock_(&session->lock);
    if (problem) clpool_end_(session, "cannot receive: ", problem);
    if (problem || session->header_read < sizeof *header || session->payload_read < header->size) return 0;
    session->header_read = session->payload_read = 0;
    return 1;
}

static inline void clpool_take_map_(clpool_session_ *session) {
    clpool_allocator_ *allocator = &session->allocator;
    clpool_reader_ reader = clpool_read_payload_(&session->payload);
    uint64_t base = session->header.id;
    uint32_t size = clpool_word_(&reader);
    clpool_arena_ *old = allocator->arena;
    clpool_arena_ *arena = base ? clpool_open_arena_(base, size, clpool_text_(&reader), session->file) : NULL;
    if (arena || (old && allocator->asking < old->size)) { /* one that is too large goes even without a successor */
        allocator->arena = arena;
        if (old && !old->regions) clpool_retire_(session, old);
    }
    allocator->asking = 0;
    if (arena) return;
    allocator->refused_until = clpool_deadline_(CLPOOL_REVIEW_SECONDS_);
    if (base) clpool_add_frame_(session, CLPOOL_UNMAP_, base, 0);
}

static inline void clpool_take_done_(clpool_session_ *session) {
    const clpool_buffer_ *payload = &session->payload;
    for (size_t at = 8; at + 8 <= payload->size; at += 8) {
        uint64_t address;
        memcpy(&address, payload->data + at, 8);
        clpool_call_ *call = clpool_claim_(session, address);
        if (call && call->abandoned) {
            clpool_release_(session, call);
        } else if (call && call->region.arena) {
            memcpy(call->payload.data, payload->data, 4); /* the version */
            clpool_deliver_(session, call, CLPOOL_DONE_);
        } else {
            if (call) clpool_expect_(session, call);
            clpool_end_(session, "", "the server answered a request that was not sent");
        }
    }
}

/* Any frame that answers one request. In an arena that is an ERROR, and a DONE is still to come. */
static inline void clpool_take_answer_(clpool_session_ *session) {
    uint32_t kind = session->header.kind;
    clpool_call_ *call = clpool_claim_(session, session->header.id);
    if (!call) {
        clpool_reader_ reader = clpool_read_payload_(&session->payload);
        clpool_word_(&reader);
        if (kind == CLPOOL_ERROR_) clpool_end_(session, "the server says: ", clpool_text_(&reader));
    } else if (call->abandoned) {
        if (call->region.arena) clpool_expect_(session, call);
        else clpool_release_(session, call);
    } else {
        clpool_buffer_ unused = call->payload;
        call->payload = session->payload;
        session->payload = unused;
        if (call->region.arena) clpool_deliver_early_(session, call, kind);
        else clpool_deliver_(session, call, kind);
    }
}

/* For the leader. With no patience it has more to send, and reads all that has come, which the server waits for. */
static inline void clpool_read_frames_(clpool_session_ *session, int patience) {
    while (clpool_receive_frame_(session, patience)) {
        if (session->header.kind == CLPOOL_DONE_) clpool_take_done_(session);
        else if (session->header.kind == CLPOOL_MAP_) clpool_take_map_(session);
        else clpool_take_answer_(session);
        clpool_free_buffer_(&session->payload);
        clpool_close_file_(&session->file);
        if (patience) break;
    }
}

/* Flushes until the deadline. It reads meanwhile, since a server whose replies are not read stops reading too. */
static inline void clpool_drain_(clpool_session_ *session, clpool_thread_ *thread, double deadline) {
    while (!clpool_flush_(session) && !*session->ended && !clpool_overdue_(deadline)) {
        if (session->leader) continue;
        session->leader = thread;
        clpool_read_frames_(session, 0);
        clpool_resign_(session);
        clpool_wake_(session);
    }
}

/* Waits for the call's answer, or with NULL for the inbox. Returns 0 if the connection ends first. */
static inline int clpool_wait_(clpool_session_ *session, clpool_thread_ *thread, clpool_call_ *call) {
    for (;;) {
        int ready = call ? call->answered : session->inbox != NULL;
        if (ready || *session->ended) {
            if (session->leader == thread) clpool_resign_(session);
            return ready;
        }
        if (session->waking.first) {
            clpool_wake_(session);
        } else if (!session->leader || session->leader == thread) {
            session->leader = thread;
            clpool_read_frames_(session, clpool_flush_(session) ? CLPOOL_TICK_MS_ : 0);
            clpool_expire_(session);
        } else {
            clpool_follow_(session, thread);
        }
    }
}
