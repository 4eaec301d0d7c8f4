/* ---- Forward requests, over either transport. ---- */

/* Fills in the reply from an answered INFER. One that was declined in shared memory first goes by the socket. */
static inline int clpool_finish_(clpool_client *client, clpool_thread_ *thread, clpool_call_ *call,
                                 clpool_reply *reply) {
    clpool_session_ *session = client->session_;
    int status;
    if (!call->kind) {
        clpool_call_ *again = NULL;
        uint8_t *to = clpool_add_call_(session, thread, CLPOOL_INFER_, call->id, call->size, call->deadline, &again);
        if (to) clpool_put_(to, session->segment->memory + call->key, call->size);
        clpool_release_(session->segment, call);
        if ((status = clpool_complete_(client, thread, call = again))) return status;
    }
    reply->id = call->id;
    if ((status = clpool_take_(client, thread, call, CLPOOL_RESULT_))) return status;
    if (clpool_decode_result_(reply, &thread->payload)) return CLPOOL_OK;
    return clpool_fail_(client, thread, CLPOOL_CLOSED, "cannot read the server's result", "");
}

/* Checks a request and adds it to a channel's `unsent`, as `*call`, for this thread to wait for. */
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
    uint64_t size = clpool_infer_size_(request);
    if (size > client->max_request_bytes)
        return clpool_fail_(client, thread, CLPOOL_BAD_REQUEST, "the request is past the server's max_request_bytes",
                            "");
    const char *ended = session->segment ? session->segment->doorbell.ended : session->channel.ended;
    if (*ended) return clpool_fail_(client, thread, CLPOOL_CLOSED, ended, "");

    uint64_t id = ++session->last_id;
    if (session->segment && (*call = clpool_add_shared_(session, request, size))) {
        (*call)->id = id;
        (*call)->thread = thread;
        return CLPOOL_OK;
    }
    double deadline = clpool_deadline_(request->timeout);
    uint8_t *to = clpool_add_call_(session, thread, CLPOOL_INFER_, id, (size_t)size, deadline, call);
    if (!to) return clpool_fail_(client, thread, CLPOOL_CLOSED, "out of memory", "");
    clpool_encode_infer_(request, to);
    return CLPOOL_OK;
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
    clpool_channel_ *channel = session->segment ? &session->segment->doorbell : &session->channel;
    if (session->segment && !call->size_class) {
        /* Shared memory is full. Receivers watch only the doorbell, so this thread reads the reply for them. */
        if ((status = clpool_complete_(client, thread, call))) return clpool_leave_(client, thread, status);
        call->thread = NULL;
        clpool_deliver_(channel, call);
        clpool_interrupt_(session->segment);
    } else {
        call->thread = NULL;
        clpool_drain_(channel, thread, call->deadline);
        if (channel->write_problem)
            status = clpool_fail_(client, thread, CLPOOL_CLOSED, "cannot send", channel->write_problem);
    }
    clpool_wake_(channel);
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
    clpool_channel_ *channel = session->segment ? &session->segment->doorbell : &session->channel;
    thread->next_receiver = session->receivers;
    session->receivers = thread;
    clpool_call_ *call = clpool_wait_(channel, session, thread, NULL) ? session->inbox : NULL;
    if (call) session->inbox = call->next, session->unreceived--;
    clpool_thread_ **place = &session->receivers;
    while (*place != thread) place = &(*place)->next_receiver;
    *place = thread->next_receiver;
    clpool_wake_(channel);
    if (!call) return clpool_leave_(client, thread, clpool_fail_(client, thread, CLPOOL_CLOSED, channel->ended, ""));
    return clpool_leave_(client, thread, clpool_finish_(client, thread, call, reply));
}

static inline int clpool_cancel(clpool_client *client, uint64_t id) {
    clpool_session_ *session = client->session_;
    clpool_thread_ *thread = clpool_enter_(client);
    if (!thread) return CLPOOL_CLOSED;
    clpool_channel_ *channel = &session->channel;
    if (session->segment && id) clpool_cancel_shared_(session, id);
    const char *problem = clpool_add_frame_(channel, CLPOOL_CANCEL_, id, 0) ? NULL : "out of memory";
    clpool_flush_(channel);
    if (!problem) problem = channel->write_problem;
    int status = problem ? clpool_fail_(client, thread, CLPOOL_CLOSED, "cannot send", problem) : CLPOOL_OK;
    return clpool_leave_(client, thread, status);
}
