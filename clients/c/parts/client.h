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

static inline int clpool_negotiate_(clpool_client *client, clpool_thread_ *thread, double deadline) {
    const char *json = "{\"call\":\"negotiate\",\"features\":[\"arenas\"]}";
    char *granted;
    int status = clpool_call_json_(client, thread, json, NULL, 0, deadline, &granted);
    client->session_->allocator.offered = !status && strstr(granted, "\"arenas\"");
    free(granted);
    return status;
}

static inline int clpool_greet_(clpool_client *client, clpool_thread_ *thread) {
    static const uint8_t hello[] = {'C', 'L', 'P', 'L', CLPOOL_PROTOCOL_VERSION, 0, 0, 0};
    clpool_session_ *session = client->session_;
    const clpool_buffer_ *token = &session->token;
    const char *address = (const char *)session->address.data, *why = "";
    double deadline = clpool_deadline_(session->timeout);
    clpool_call_ *call = NULL;
    int status = clpool_open_(address, deadline, &session->socket, &why);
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
    return strncmp(address, "unix:", 5) ? CLPOOL_OK : clpool_negotiate_(client, thread, deadline);
}

/* Forgets the connection, and frees nothing: in a fork, a thread of the parent may have left any of it half changed. */
static inline void clpool_reset_session_(clpool_session_ *session) {
    memset(session, 0, offsetof(clpool_session_, process));
    clpool_mutex_init_(&session->lock);
    session->socket = CLPOOL_NO_SOCKET_;
    session->file = -1;
}

/* After a fork, lets go of the parent's connection and returns true. clpool_own_ must follow. */
static inline int clpool_leave_parent_(clpool_session_ *session) {
    if (!clpool_adopt_(&session->process)) return 0;
    int was_receiving = session->unreceived || session->parent_was_receiving;
    if (session->socket != CLPOOL_NO_SOCKET_) clpool_close_socket_(session->socket);
    clpool_reset_session_(session);
    session->parent_was_receiving = was_receiving;
    return 1;
}

static inline int clpool_open_session_(clpool_client *client) {
    clpool_session_ *session = client->session_;
    clpool_thread_ *thread = clpool_lock_session_(client);
    int status = thread ? clpool_greet_(client, thread) : CLPOOL_CLOSED;
    if (status) clpool_end_(session, "not connected: ", client->error);
    if (thread) clpool_leave_(client, thread, status);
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

static inline void clpool_release_all_(clpool_session_ *session, clpool_call_ *call) {
    for (clpool_call_ *next; call; call = next) {
        next = call->next;
        clpool_release_(session, call);
    }
}

static inline void clpool_close_session_(clpool_session_ *session) {
    int cancel_state = clpool_defer_cancellation_();
    clpool_leave_parent_(session);
    if (session->socket != CLPOOL_NO_SOCKET_) clpool_shut_down_(session->socket, 1); /* a fork may still have it open */
    clpool_release_all_(session, session->inbox);
    for (int i = 0; i < CLPOOL_BUCKETS_; i++) clpool_release_all_(session, session->pending[i]);
    if (session->allocator.arena) clpool_close_arena_(session->allocator.arena);
    if (session->socket != CLPOOL_NO_SOCKET_) clpool_close_socket_(session->socket);
    clpool_close_file_(&session->file);
    free(session->unsent.data);
    free(session->sending.data);
    free(session->payload.data);
    for (int i = 0; i < CLPOOL_BUCKETS_; i++)
        for (clpool_thread_ *thread; (thread = session->threads[i]); free(thread)) {
            session->threads[i] = thread->next_in_bucket;
            clpool_event_free_(&thread->woken);
            free(thread->payload.data);
        }
    clpool_mutex_free_(&session->lock);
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
