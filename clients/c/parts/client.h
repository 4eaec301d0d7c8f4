/* ---- Connecting and closing, and a fork's own connection. ---- */

/* A network that clpool_add has made. */
typedef struct clpool_added_ {
    struct clpool_added_ *next;
    clpool_network network;
    char *texts;
} clpool_added_;

static inline void clpool_free_added_(clpool_added_ *added) {
    clpool_free_network_(&added->network);
    free(added->texts);
    free(added);
}

/* Sets `session->segment` if the server offers shared memory. */
static inline int clpool_share_memory_(clpool_client *client, clpool_thread_ *thread, double deadline) {
#ifdef __linux__
    const char *json = "{\"call\":\"negotiate\",\"features\":[\"shared_memory\",\"single_greeting\"]}";
    clpool_session_ *session = client->session_;
    char *offer; /* it names the server */
    int status = clpool_call_json_(client, thread, json, NULL, 0, deadline, &offer);
    if (!status && strstr(offer, "\"shared_memory\"") && !(session->segment = clpool_join_segment_(offer, NULL)))
        session->segment = clpool_join_segment_(offer, clpool_request_segment_(&session->channel, deadline));
    free(offer);
    if (status || !*session->channel.ended) return status;
    return clpool_fail_(client, thread, clpool_dial_status_("", deadline), session->channel.ended, "");
#else
    (void)client, (void)thread, (void)deadline;
    return CLPOOL_OK;
#endif
}

static inline int clpool_greet_(clpool_client *client, clpool_thread_ *thread) {
    static const uint8_t hello[] = {'C', 'L', 'P', 'L', CLPOOL_PROTOCOL_VERSION, 0, 0, 0};
    clpool_session_ *session = client->session_;
    const clpool_buffer_ *token = &session->token;
    const char *address = (const char *)session->address.data, *why = "";
    double deadline = clpool_deadline_(session->timeout);
    clpool_call_ *call = NULL;
    int status = clpool_open_(address, deadline, &session->channel.socket, &why);
    if (status) return clpool_fail_(client, thread, status, address, why);
    uint8_t *to = clpool_add_call_(session, thread, CLPOOL_HELLO_, 0, sizeof hello + token->size, deadline, &call);
    if (to) clpool_put_(clpool_put_(to, hello, sizeof hello), token->data, token->size);
    if ((status = clpool_complete_(client, thread, call))) return status;
    if ((status = clpool_take_(client, thread, call, CLPOOL_GREETING_))) return status;
    if (!session->greeting.data) { /* a fork keeps the networks that the program already points to */
        session->greeting = thread->payload;
        memset(&thread->payload, 0, sizeof thread->payload);
        if (!clpool_decode_greeting_(client, &session->greeting, &session->max_swap_bytes))
            return clpool_fail_(client, thread, CLPOOL_CLOSED, "cannot read the server's greeting", "");
    }
    return strncmp(address, "unix:", 5) ? CLPOOL_OK : clpool_share_memory_(client, thread, deadline);
}

/* Forgets the connection, and frees nothing: in a fork, a thread of the parent may have left any of it half changed. */
static inline void clpool_reset_session_(clpool_session_ *session) {
    memset(session, 0, offsetof(clpool_session_, process));
    clpool_mutex_init_(&session->own_lock);
    session->channel.socket = CLPOOL_NO_SOCKET_;
    session->channel.lock = &session->own_lock;
    session->channel.read = clpool_read_frames_;
}

/* After a fork, lets go of the parent's connection and returns true. clpool_own_ must follow. */
static inline int clpool_leave_parent_(clpool_session_ *session) {
    if (!clpool_adopt_(&session->process)) return 0;
    int was_receiving = session->unreceived || session->parent_was_receiving;
    if (session->channel.socket != CLPOOL_NO_SOCKET_) clpool_close_socket_(session->channel.socket);
    clpool_reset_session_(session);
    session->parent_was_receiving = was_receiving;
    return 1;
}

static inline int clpool_open_session_(clpool_client *client) {
    clpool_session_ *session = client->session_;
    clpool_thread_ *thread = clpool_lock_session_(client);
    int status = thread ? clpool_greet_(client, thread) : CLPOOL_CLOSED;
    if (status) clpool_end_(&session->channel, "not connected: ", client->error);
    if (thread) clpool_leave_(client, thread, status);
    if (session->segment) session->channel.lock = &session->segment->lock;
    clpool_own_(&session->process);
    return status;
}

/* Begins every call on a client, as clpool_lock_session_ does. */
static inline clpool_thread_ *clpool_enter_(clpool_client *client) {
    if (!client->session_) {
        clpool_fail_(client, NULL, CLPOOL_CLOSED, "not connected", "");
        return NULL;
    }
    int cancel_state = clpool_defer_cancellation_();
    if (clpool_leave_parent_(client->session_)) clpool_open_session_(client);
    clpool_restore_cancellation_(cancel_state);
    return clpool_lock_session_(client);
}

static inline int clpool_connect_within(clpool_client *client, const char *address, const char *token, double timeout) {
    memset(client, 0, sizeof *client);
    clpool_session_ *session = client->session_ = (clpool_session_ *)calloc(1, sizeof *session);
    if (!session) return clpool_fail_(client, NULL, CLPOOL_CLOSED, "out of memory", "");
    if (!token && !(token = getenv("CLPOOL_TOKEN"))) token = "";
    clpool_reset_session_(session);
    clpool_own_(&session->process);
    session->timeout = timeout;
    if (clpool_append_(&session->address, address, strlen(address)) &&
        clpool_append_(&session->token, token, strlen(token)))
        return clpool_open_session_(client);
    clpool_close(client);
    return clpool_fail_(client, NULL, CLPOOL_CLOSED, "out of memory", "");
}

static inline int clpool_connect(clpool_client *client, const char *address, const char *token) {
    return clpool_connect_within(client, address, token, 30);
}

static inline void clpool_close_session_(clpool_session_ *session) {
    int cancel_state = clpool_defer_cancellation_();
    clpool_leave_parent_(session);
    if (session->segment) {
        clpool_lock_(session->channel.lock);
        clpool_cancel_shared_(session, 0);
        for (clpool_call_ *call; (call = session->inbox); clpool_release_(session->segment, call))
            session->inbox = call->next;
        clpool_unlock_(session->channel.lock);
        clpool_leave_segment_(session->segment);
    }
    clpool_free_calls_(session->inbox);
    clpool_close_channel_(&session->channel);
    for (int i = 0; i < CLPOOL_BUCKETS_; i++)
        for (clpool_thread_ *thread; (thread = session->threads[i]); free(thread)) {
            session->threads[i] = thread->next_in_bucket;
            clpool_event_free_(&thread->woken);
            free(thread->payload.data);
        }
    clpool_mutex_free_(&session->own_lock);
    for (clpool_added_ *added; (added = session->added); clpool_free_added_(added)) session->added = added->next;
    free(session->address.data);
    free(session->token.data);
    free(session->greeting.data);
    free(session);
    clpool_restore_cancellation_(cancel_state);
}

static inline void clpool_close(clpool_client *client) {
    for (uint32_t i = 0; i < client->network_count; i++) clpool_free_network_(&client->networks[i]);
    free(client->networks);
    if (client->session_) clpool_close_session_(client->session_);
    memset(client, 0, sizeof *client);
}

static inline const char *clpool_error(clpool_client *client) {
    clpool_thread_ *thread = client->session_ ? clpool_enter_(client) : NULL;
    if (thread) clpool_leave_(client, thread, CLPOOL_OK);
    return thread ? thread->error : client->error;
}
