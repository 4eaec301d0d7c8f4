/* ---- Connecting, reading and writing. No wait lasts longer than a tick, so that deadlines can be checked. ---- */

enum { CLPOOL_TICK_MS_ = 50 };

static inline double clpool_deadline_(double timeout) { return timeout > 0 ? clpool_now_() + timeout : 0; }
static inline int clpool_overdue_(double deadline) { return deadline > 0 && clpool_now_() >= deadline; }

/* Goes on from `*done`, until all is written or the socket has taken nothing for a tick. */
static inline const char *clpool_write_(clpool_socket_ socket, const void *data, size_t size, size_t *done) {
    while (*done < size) {
        ptrdiff_t count = clpool_send_some_(socket, (const uint8_t *)data + *done, size - *done);
        if (count >= 0) *done += (size_t)count;
        else if (!clpool_would_block_()) return clpool_socket_problem_();
        else if (!clpool_socket_ready_(socket, 1, CLPOOL_TICK_MS_)) break;
    }
    return NULL;
}

/* Goes on from `*done`, until all is read or nothing has come for so many milliseconds. Sets `*file` if one comes. */
static inline const char *clpool_read_(clpool_socket_ socket, void *into, size_t size, size_t *done, int *file,
                                       int patience) {
    while (*done < size) {
        ptrdiff_t count = clpool_receive_some_(socket, (uint8_t *)into + *done, size - *done, file);
        if (count > 0) *done += (size_t)count;
        else if (count == 0) return "the server closed the connection";
        else if (!clpool_would_block_()) return clpool_socket_problem_();
        else if (!clpool_socket_ready_(socket, 0, patience)) break;
    }
    return NULL;
}

static inline const char *clpool_await_connection_(clpool_socket_ socket, const struct sockaddr *place, size_t size,
                                                   double deadline) {
    const char *late = "the server did not answer in time";
    int error = 0;
    socklen_t error_size = sizeof error;
    while (connect(socket, place, (socklen_t)size) && !clpool_connecting_()) {
        if (!clpool_would_block_()) return clpool_socket_problem_();
        if (clpool_overdue_(deadline)) return late;
        clpool_pause_(); /* a Unix socket's backlog is full */
    }
    while (!clpool_socket_ready_(socket, 1, CLPOOL_TICK_MS_))
        if (clpool_overdue_(deadline)) return late;
    getsockopt(socket, SOL_SOCKET, SO_ERROR, (char *)&error, &error_size);
    clpool_set_socket_error_(error);
    return error ? clpool_socket_problem_() : NULL;
}

static inline const char *clpool_dial_(const struct sockaddr *place, size_t size, double deadline,
                                       clpool_socket_ *connected) {
    int on = 1;
    clpool_socket_ made = clpool_new_socket_(place->sa_family);
    if (made == CLPOOL_NO_SOCKET_) return clpool_socket_problem_();
    const char *problem = clpool_await_connection_(made, place, size, deadline);
    if (problem) {
        clpool_close_socket_(made);
        return problem;
    }
    if (place->sa_family != AF_UNIX) setsockopt(made, IPPROTO_TCP, TCP_NODELAY, (const char *)&on, sizeof on);
    *connected = made;
    return NULL;
}

static inline const char *clpool_dial_path_(const char *path, double deadline, clpool_socket_ *connected) {
    struct sockaddr_storage place;
    char secret[CLPOOL_SECRET_BYTES_ + 1] = {0};
    size_t size = 0, sent = 0;
    memset(&place, 0, sizeof place);
    const char *problem = clpool_resolve_path_(path, &place, &size, secret);
    if (!problem) problem = clpool_dial_((struct sockaddr *)&place, size, deadline, connected);
    return problem ? problem : clpool_write_(*connected, secret, strlen(secret), &sent);
}

static inline int clpool_dial_status_(const char *problem, double deadline) {
    return !problem ? CLPOOL_OK : clpool_overdue_(deadline) ? CLPOOL_DEADLINE_EXCEEDED : CLPOOL_CLOSED;
}

/* Sets `connected` on success, and `why` on failure. */
static inline int clpool_open_(const char *address, double deadline, clpool_socket_ *connected, const char **why) {
    struct addrinfo hints, *found;
    char host[256];
    const char *colon = strrchr(address, ':');
    if ((*why = clpool_start_sockets_())) return CLPOOL_CLOSED;
    if (!strncmp(address, "unix:", 5))
        return clpool_dial_status_(*why = clpool_dial_path_(address + 5, deadline, connected), deadline);
    if (strncmp(address, "tcp://", 6) || colon <= address + 6 || (size_t)(colon - address) >= sizeof host) {
        *why = "expected unix:PATH or tcp://HOST:PORT";
        return CLPOOL_BAD_REQUEST;
    }
    int bracket = address[6] == '[' && colon[-1] == ']';
    snprintf(host, sizeof host, "%.*s", (int)(colon - address) - 6 - 2 * bracket, address + 6 + bracket);
    memset(&hints, 0, sizeof hints);
    hints.ai_socktype = SOCK_STREAM;
    int problem = getaddrinfo(host, colon + 1, &hints, &found);
    if (problem) {
        *why = clpool_lookup_problem_(problem);
        return CLPOOL_CLOSED;
    }
    for (struct addrinfo *each = found; each; each = each->ai_next)
        if (!(*why = clpool_dial_(each->ai_addr, each->ai_addrlen, deadline, connected))) break;
    freeaddrinfo(found);
    return clpool_dial_status_(*why, deadline);
}
