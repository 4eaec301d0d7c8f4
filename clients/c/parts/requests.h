/* ---- Forward requests. ---- */

/* Inputs up to this size are copied under the lock. Threads' frames then leave in the order of their regions, so that a
 * batch's regions lie side by side. */
enum { CLPOOL_LOCKED_COPY_BYTES_ = 1 << 14 };

/* Fills in the reply from an answered request. */
static inline int clpool_finish_(clpool_client *client, clpool_thread_ *thread, clpool_call_ *call,
                                 clpool_reply *reply) {
    int status;
    reply->id = call->id;
    if ((status = clpool_take_(client, thread, call, CLPOOL_RESULT_))) return status;
    if (clpool_decode_result_(reply, &thread->payload)) return CLPOOL_OK;
    return clpool_fail_(client, thread, CLPOOL_CLOSED, "cannot read the server's result", "");
}

/* Adds a request to `unsent`, as `*call`. Its inputs go in the arena if that has room, and otherwise in its frame. */
static inline void clpool_add_request_(clpool_session_ *session, clpool_thread_ *thread, const clpool_request *request,
                                       clpool_call_ **call) {
    clpool_region_ region = clpool_allocate_(&session->allocator, clpool_region_size_(request));
    clpool_buffer_ result = {NULL, 0, 0};
    double deadline = clpool_deadline_(request->timeout);
    uint64_t id = ++session->last_id;
    uint32_t wanted = clpool_wanted_size_(&session->allocator, !region.arena);
    size_t size = clpool_record_size_(request);
    size_t inputs_size = (size_t)clpool_inputs_size_(request, CLPOOL_REGION_ALIGNMENT_);
    uint8_t *to = wanted ? clpool_add_frame_(session, CLPOOL_MAP_, 0, 4) : NULL;
    if (to) clpool_put_word_(to, wanted), session->allocator.asking = wanted;
    *call = NULL;
    if (region.arena) {
        uint64_t address = region.arena->base + region.offset;
        int is_large = inputs_size > CLPOOL_LOCKED_COPY_BYTES_;
        if (is_large) clpool_unlock_(&session->lock);
        clpool_encode_inputs_(request, region.arena->memory + region.offset, CLPOOL_REGION_ALIGNMENT_);
        int begun = clpool_begin_result_(request, &result);
        if (is_large) clpool_lock_(&session->lock);
        to = begun ? clpool_add_call_(session, thread, CLPOOL_INFER_SHARED_, address, size, deadline, call) : NULL;
        if (to) clpool_encode_record_(request, to);
    } else {
        size += (size_t)clpool_inputs_size_(request, CLPOOL_FRAME_ALIGNMENT_);
        to = clpool_add_call_(session, thread, CLPOOL_INFER_, CLPOOL_SOCKET_KEY_ + id, size, deadline, call);
        if (to) clpool_encode_inputs_(request, clpool_encode_record_(request, to), CLPOOL_FRAME_ALIGNMENT_);
    }
    if (*call) {
        (*call)->id = id;
        (*call)->region = region;
        (*call)->payload = result;
        (*call)->outputs_offset = inputs_size;
    } else {
        clpool_retire_(session, clpool_free_region_(&session->allocator, region));
        free(result.data);
    }
}

/* Checks a request and adds it to `unsent`, as `*call`, for this thread to wait for. */
static inline int clpool_start_(clpool_client *client, clpool_thread_ *thread, const clpool_request *request,
                                clpool_call_ **call) {
    clpool_session_ *session = client->session_;
    const clpool_network *network = request->network;
    if (!network || !request->inputs)
        return clpool_fail_(client, thread, CLPOOL_BAD_REQUEST, "the request needs a network and inputs", "");
    for (uint32_t i = 0; i < network->input_count; i++) {
        const clpool_tensor *input = &network->inputs[i];
        clpool_type type = request->inputs[i].type;
        if (type != input->type && (input->type != CLPOOL_FLOAT32 || (unsigned)type > CLPOOL_UINT8))
            return clpool_fail_(client, thread, CLPOOL_BAD_REQUEST, "this input cannot be sent in that type",
                                input->name);
    }
    uint64_t size = clpool_record_size_(request) + clpool_inputs_size_(request, CLPOOL_FRAME_ALIGNMENT_);
    if (size > client->max_request_bytes)
        return clpool_fail_(client, thread, CLPOOL_BAD_REQUEST, "the request is past the server's max_request_bytes",
                            "");
    if (*session->ended) return clpool_fail_(client, thread, CLPOOL_CLOSED, session->ended, "");
    clpool_add_request_(session, thread, request, call);
    return *call ? CLPOOL_OK : clpool_fail_(client, thread, CLPOOL_CLOSED, "out of memory", "");
}

static inline int clpool_forward(clpool_client *client, const clpool_request *request, clpool_reply *reply) {
    clpool_call_ *call;
    clpool_thread_ *thread = clpool_enter_(client);
    memset(reply, 0, sizeof *reply);
    if (!thread) return CLPOOL_CLOSED;
    int status = clpool_start_(client, thread, request, &call);
    if (!status) status = clpool_complete_(client, thread, call);
    if (!status) status = clpool_finish_(client, thread, call, reply);
    return clpool_leave_(client, thread, status);
}

static inline int clpool_send(clpool_client *client, const clpool_request *request, uint64_t *id) {
    clpool_session_ *session = client->session_;
    clpool_call_ *call;
    clpool_thread_ *thread = clpool_enter_(client);
    if (!thread) return CLPOOL_CLOSED;
    int status = clpool_start_(client, thread, request, &call);
    if (status) return clpool_leave_(client, thread, status);
    *id = call->id;
    session->unreceived++;
    session->parent_was_receiving = 0;
    call->thread = NULL;
    clpool_drain_(session, thread, call->deadline);
    if (session->write_problem)
        status = clpool_fail_(client, thread, CLPOOL_CLOSED, "cannot send", session->write_problem);
    return clpool_leave_(client, thread, status);
}

static inline int clpool_receive(clpool_client *client, clpool_reply *reply) {
    clpool_session_ *session = client->session_;
    clpool_thread_ *thread = clpool_enter_(client);
    memset(reply, 0, sizeof *reply);
    if (!thread) return CLPOOL_CLOSED;
    if (session->parent_was_receiving) {
        const char *why = "the replies to what was sent before the fork go to the parent";
        return clpool_leave_(client, thread, clpool_fail_(client, thread, CLPOOL_CLOSED, why, ""));
    }
    thread->next_receiver = session->receivers;
    session->receivers = thread;
    clpool_call_ *call = clpool_wait_(session, thread, NULL) ? session->inbox : NULL;
    if (call) session->inbox = call->next, session->unreceived--;
    clpool_thread_ **place = &session->receivers;
    while (*place != thread) place = &(*place)->next_receiver;
    *place = thread->next_receiver;
    clpool_wake_(session);
    if (!call) return clpool_leave_(client, thread, clpool_fail_(client, thread, CLPOOL_CLOSED, session->ended, ""));
    return clpool_leave_(client, thread, clpool_finish_(client, thread, call, reply));
}

static inline int clpool_cancel(clpool_client *client, uint64_t id) {
    clpool_session_ *session = client->session_;
    clpool_thread_ *thread = clpool_enter_(client);
    if (!thread) return CLPOOL_CLOSED;
    for (int i = 0; i < CLPOOL_BUCKETS_; i++)
        for (const clpool_call_ *call = session->pending[i]; call; call = call->next)
            if (id && call->id == id) clpool_add_frame_(session, CLPOOL_CANCEL_, call->key, 0);
    clpool_flush_(session);
    clpool_wake_(session);
    const char *problem = session->write_problem;
    int status = problem ? clpool_fail_(client, thread, CLPOOL_CLOSED, "cannot send", problem) : CLPOOL_OK;
    return clpool_leave_(client, thread, status);
}
