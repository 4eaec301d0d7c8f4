/* ---- A thread's record, its errors, and its wait for a reply of any kind. ---- */

/* `thread` may be NULL. */
static inline int clpool_fail_(clpool_client *client, clpool_thread_ *thread, int status, const char *what,
                               const char *why) {
    snprintf(client->error, sizeof client->error, "%.300s%s%.200s", what, *why ? ": " : "", why);
    if (thread) memcpy(thread->error, client->error, sizeof thread->error);
    return status;
}

/* Takes the lock, and returns the calling thread's record. On failure it returns NULL, without the lock. */
static inline clpool_thread_ *clpool_lock_session_(clpool_client *client) {
    clpool_session_ *session = client->session_;
    uintptr_t id = clpool_thread_id_();
    clpool_lock_(&session->lock);
    clpool_thread_ **place = &session->threads[id % CLPOOL_BUCKETS_];
    while (*place && (*place)->id != id) place = &(*place)->next_in_bucket;
    if (!*place && (*place = (clpool_thread_ *)calloc(1, sizeof **place))) {
        (*place)->id = id;
        clpool_event_init_(&(*place)->woken);
    }
    if (!*place) {
        clpool_fail_(client, NULL, CLPOOL_CLOSED, "out of memory", "");
        clpool_unlock_(&session->lock);
        return NULL;
    }
    (*place)->cancel_state = clpool_defer_cancellation_();
    return *place;
}

static inline int clpool_leave_(clpool_client *client, clpool_thread_ *thread, int status) {
    clpool_unlock_(&client->session_->lock);
    clpool_restore_cancellation_(thread->cancel_state);
    return status;
}

/* Adds a frame that will be answered, as `*call`, or NULL for want of memory. Returns the room for its payload. */
static inline uint8_t *clpool_add_call_(clpool_session_ *session, clpool_thread_ *thread, uint32_t kind, uint64_t key,
                                        size_t size, double deadline, clpool_call_ **call) {
    if (!(*call = (clpool_call_ *)calloc(1, sizeof **call))) return NULL;
    (*call)->thread = thread;
    (*call)->deadline = deadline;
    (*call)->key = key;
    clpool_expect_(session, *call);
    return clpool_add_frame_(session, kind, key, size);
}

/* Flushes, and waits for an answer to `call`, which may be NULL for want of memory. On failure it releases the call. */
static inline int clpool_complete_(clpool_client *client, clpool_thread_ *thread, clpool_call_ *call) {
    clpool_session_ *session = client->session_;
    if (!call) return clpool_fail_(client, thread, CLPOOL_CLOSED, "out of memory", "");
    clpool_flush_(session);
    int answered = clpool_wait_(session, thread, call);
    if (!answered) clpool_release_(session, clpool_claim_(session, call->key));
    clpool_wake_(session);
    return answered ? CLPOOL_OK : clpool_fail_(client, thread, CLPOOL_CLOSED, session->ended, "");
}

/* Moves an answered call's reply to `thread->payload`, and releases the call. Returns the reply's status. */
static inline int clpool_take_(clpool_client *client, clpool_thread_ *thread, clpool_call_ *call, uint32_t expected) {
    clpool_session_ *session = client->session_;
    if (call->kind == CLPOOL_DONE_) {
        clpool_unlock_(&session->lock);
        clpool_copy_out_(thread, call);
        clpool_lock_(&session->lock);
    }
    uint32_t kind = call->kind == CLPOOL_COPIED_ ? (uint32_t)CLPOOL_RESULT_ : call->kind;
    if (call->kind != CLPOOL_COPIED_) {
        clpool_buffer_ last = thread->payload;
        thread->payload = call->payload;
        call->payload = last;
    }
    size_t unsent = session->unsent.size;
    clpool_release_(session, call);
    if (session->unsent.size > unsent) clpool_flush_(session); /* an arena has been given up */
    if (kind == expected) return CLPOOL_OK;
    if (kind == CLPOOL_EXPIRED_)
        return clpool_fail_(client, thread, CLPOOL_DEADLINE_EXCEEDED, "the server did not answer in time", "");
    if (kind != CLPOOL_ERROR_) return clpool_fail_(client, thread, CLPOOL_CLOSED, "cannot read the server's reply", "");
    clpool_reader_ reader = clpool_read_payload_(&thread->payload);
    int status = (int)clpool_word_(&reader);
    snprintf(thread->error, sizeof thread->error, "the server says: %.2000s", clpool_text_(&reader));
    memcpy(client->error, thread->error, sizeof client->error);
    return status > 0 ? status : CLPOOL_CLOSED;
}

/* Sends a CALL with the JSON and then the data, and waits. Sets `*reply` to the JSON of the REPLY, which the caller
 * frees. The thread's last result stays as it is, since the program may still be reading it. */
static inline int clpool_call_json_(clpool_client *client, clpool_thread_ *thread, const char *json, const void *data,
                                    size_t data_size, double deadline, char **reply) {
    clpool_session_ *session = client->session_;
    clpool_buffer_ last_result = thread->payload;
    clpool_call_ *call = NULL;
    size_t size = strlen(json);
    uint64_t id = UINT64_MAX - session->json_calls++; /* requests keep the ids 1, 2, 3... to themselves */
    memset(&thread->payload, 0, sizeof thread->payload);
    uint8_t *to = clpool_add_call_(session, thread, CLPOOL_CALL_, id, 4 + size + data_size, deadline, &call);
    if (to) clpool_put_(clpool_put_(clpool_put_word_(to, (uint32_t)size), json, size), data, data_size);
    int status = clpool_complete_(client, thread, call);
    if (!status) status = clpool_take_(client, thread, call, CLPOOL_REPLY_);
    *reply = (char *)thread->payload.data;
    thread->payload = last_result;
    if (data_size && !session->writing && session->sent == session->sending.size && !session->unsent.size) {
        clpool_free_buffer_(&session->sending); /* one of these has grown to the size of a network */
        clpool_free_buffer_(&session->unsent);
        session->sent = 0;
    }
    return status;
}
