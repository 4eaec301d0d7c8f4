/* ---- The shared-memory transport. ---- */

/* A call with a region of at least that size, or NULL if there is no room. */
static inline clpool_call_ *clpool_allocate_(clpool_segment_ *segment, uint64_t size) {
    uint32_t size_class = 0;
    if (size > segment->size) return NULL;
    while ((uint64_t)1 << size_class < size) size_class++;
    size = (uint64_t)1 << size_class;
    clpool_call_ *call = segment->unused[size_class];
    if (call) {
        segment->unused[size_class] = call->next;
    } else {
        if (!segment->regions && segment->top + size > segment->size) {
            for (int i = 0; i < CLPOOL_SIZE_CLASSES_; i++) clpool_free_calls_(segment->unused[i]);
            memset(segment->unused, 0, sizeof segment->unused);
            segment->top = 0;
        }
        if (segment->top + size > segment->size || !(call = (clpool_call_ *)calloc(1, sizeof *call))) return NULL;
        call->key = segment->top;
        call->size_class = size_class;
        segment->top += size;
    }
    segment->regions++;
    return call;
}

static inline void clpool_release_(clpool_segment_ *segment, clpool_call_ *call) {
    call->next = NULL;
    if (!call->size_class) {
        clpool_free_calls_(call);
        return;
    }
    call->next = segment->unused[call->size_class];
    segment->unused[call->size_class] = call;
    segment->regions--;
}

/* Adds a notice to `unsent`. A size of 0 cancels the call. */
static inline void clpool_add_notice_(clpool_segment_ *segment, const clpool_call_ *call, uint32_t size) {
    uint8_t *to = clpool_grow_(&segment->doorbell.unsent, 8);
    if (to) clpool_put_word_(clpool_put_word_(to, (uint32_t)call->key), size);
    if (!to) clpool_end_(&segment->doorbell, "", "out of memory");
}

/* Puts the request in shared memory, with the lock released. NULL if there is no room. */
static inline clpool_call_ *clpool_add_shared_(clpool_session_ *session, const clpool_request *request, uint64_t size) {
    clpool_segment_ *segment = session->segment;
    uint64_t reply = sizeof(clpool_header_) + clpool_result_size_(request);
    clpool_call_ *call = clpool_allocate_(segment, clpool_round_up_(size, 64) + (reply < 2048 ? 2048 : reply));
    if (!call) return NULL;
    clpool_unlock_(&segment->lock);
    clpool_encode_infer_(request, segment->memory + call->key);
    clpool_lock_(&segment->lock);
    call->session = session;
    call->size = (uint32_t)size;
    call->deadline = clpool_deadline_(request->timeout);
    clpool_expect_(&segment->doorbell, call);
    clpool_add_notice_(segment, call, call->size);
    return call;
}

/* Copies the reply into `payload`, with the lock released, and returns its kind. 0 if it cannot. */
static inline uint32_t clpool_copy_reply_(clpool_segment_ *segment, const clpool_call_ *call, clpool_buffer_ *payload) {
    clpool_header_ header;
    uint64_t start = clpool_round_up_(call->size, 64) + sizeof header;
    const uint8_t *region = segment->memory + call->key;
    clpool_unlock_(&segment->lock);
    memcpy(&header, region + start - sizeof header, sizeof header);
    payload->size = 0;
    int copied = start + header.size <= (uint64_t)1 << call->size_class && clpool_grow_(payload, header.size);
    if (copied) clpool_put_(payload->data, region + start, header.size);
    clpool_lock_(&segment->lock);
    return copied ? header.kind : 0;
}

/* Cancels the session's call with that id. With 0 it cancels them all, and the next leader frees their regions. */
static inline void clpool_cancel_shared_(clpool_session_ *session, uint64_t id) {
    clpool_segment_ *segment = session->segment;
    for (int i = 0; i < CLPOOL_BUCKETS_; i++)
        for (clpool_call_ *call = segment->doorbell.pending[i]; call; call = call->next) {
            if (call->session != session || (id && call->id != id)) continue;
            clpool_add_notice_(segment, call, 0);
            if (!id) call->session = NULL;
        }
    clpool_flush_(&segment->doorbell);
    clpool_wake_(&segment->doorbell);
}

#ifdef __linux__

typedef struct clpool_registry_ {
    clpool_mutex_ lock;
    clpool_segment_ *segments;
} clpool_registry_;

static inline void clpool_read_notices_(clpool_channel_ *doorbell, int interruptible, int patience) {
    clpool_segment_ *segment = (clpool_segment_ *)doorbell;
    struct pollfd files[] = {{doorbell->socket, POLLIN, 0}, {segment->interrupt, POLLIN, 0}};
    uint8_t *bytes = (uint8_t *)segment->notices;
    size_t size = segment->notice_bytes;
    const char *problem = NULL;
    eventfd_t interrupts;
    clpool_unlock_(doorbell->lock);
    if (poll(files, interruptible ? 2 : 1, patience) > 0 && files[1].revents)
        eventfd_read(segment->interrupt, &interrupts);
    if (files[0].revents) {
        ssize_t count = recv(doorbell->socket, bytes + size, sizeof segment->notices - size, 0);
        if (count > 0) size += (size_t)count;
        if (count == 0) problem = "the server closed the connection";
        if (count < 0 && !clpool_would_block_()) problem = strerror(errno);
    }
    clpool_lock_(doorbell->lock);
    if (problem) clpool_end_(doorbell, "cannot receive: ", problem);
    for (size_t i = 0; i < size / 4; i++) {
        uint32_t declined = segment->notices[i] & CLPOOL_DECLINED_;
        clpool_call_ *call = clpool_claim_(doorbell, segment->notices[i] - declined);
        if (!call) {
            clpool_end_(doorbell, "", "the server answered a request that was not sent");
        } else if (!call->session) {
            clpool_release_(segment, call);
        } else {
            call->kind = declined ? 0 : CLPOOL_RESULT_;
            clpool_deliver_(doorbell, call);
        }
    }
    segment->notice_bytes = size % 4;
    memmove(bytes, bytes + size - size % 4, size % 4);
}

static inline void clpool_interrupt_(clpool_segment_ *segment) { eventfd_write(segment->interrupt, 1); }

static inline void clpool_free_segment_(clpool_segment_ *segment) {
    clpool_close_channel_(&segment->doorbell);
    for (int i = 0; i < CLPOOL_SIZE_CLASSES_; i++) clpool_free_calls_(segment->unused[i]);
    if (segment->memory != MAP_FAILED) munmap(segment->memory, (size_t)segment->size);
    if (segment->interrupt >= 0) close(segment->interrupt);
    clpool_mutex_free_(&segment->lock);
    free(segment);
}

/* Takes the two files. NULL if it cannot use them. */
static inline clpool_segment_ *clpool_map_segment_(const int files[2], uint64_t size) {
    clpool_segment_ *segment = (clpool_segment_ *)calloc(1, sizeof *segment);
    if (segment) segment->memory = (uint8_t *)mmap(NULL, (size_t)size, PROT_READ | PROT_WRITE, MAP_SHARED, files[0], 0);
    close(files[0]);
    if (!segment) {
        close(files[1]);
        return NULL;
    }
    clpool_mutex_init_(&segment->lock);
    segment->size = size;
    segment->interrupt = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    segment->doorbell.socket = files[1];
    segment->doorbell.lock = &segment->lock;
    segment->doorbell.read = clpool_read_notices_;
    clpool_set_up_socket_(files[1]);
    if (segment->memory != MAP_FAILED && segment->interrupt >= 0) return segment;
    clpool_free_segment_(segment);
    return NULL;
}

/* Asks the server for a segment, whose files come with the first byte of the reply. NULL if there is none. */
static inline clpool_segment_ *clpool_request_segment_(clpool_channel_ *channel, double deadline) {
    static const char json[] = "{\"call\":\"share_memory\"}";
    union {
        size_t alignment;
        char bytes[CMSG_SPACE(2 * sizeof(int))];
    } control;
    struct iovec first_byte = {&channel->header, 1};
    struct msghdr message;
    int files[] = {-1, -1};
    ssize_t count;
    uint8_t *to = clpool_add_frame_(channel, CLPOOL_CALL_, UINT64_MAX, 4 + sizeof json - 1);
    if (!to) return NULL;
    clpool_put_(clpool_put_word_(to, sizeof json - 1), json, sizeof json - 1);
    clpool_flush_(channel);

    memset(&message, 0, sizeof message);
    message.msg_iov = &first_byte;
    message.msg_iovlen = 1;
    message.msg_control = control.bytes;
    message.msg_controllen = sizeof control.bytes;
    while (!clpool_socket_ready_(channel->socket, 0, CLPOOL_TICK_MS_) && !clpool_overdue_(deadline)) continue;
    count = recvmsg(channel->socket, &message, MSG_CMSG_CLOEXEC);
    struct cmsghdr *rights = count > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    if (rights && rights->cmsg_type == SCM_RIGHTS) memcpy(files, CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
    int whole = 0;
    channel->header_read = count > 0;
    while (!whole && !*channel->ended && !clpool_overdue_(deadline))
        whole = clpool_receive_frame_(channel, CLPOOL_TICK_MS_);
    if (!whole) clpool_end_(channel, "", "the server did not answer in time");
    const char *size = whole && files[1] >= 0 ? strstr((const char *)channel->payload.data, "\"size\":") : NULL;
    clpool_segment_ *segment = size ? clpool_map_segment_(files, strtoull(size + 7, NULL, 10)) : NULL;
    for (int i = 0; i < 2; i++)
        if (!size && files[i] >= 0) close(files[i]);
    clpool_free_buffer_(&channel->payload);
    return segment;
}

static inline clpool_registry_ *clpool_the_registry_(void) {
    static clpool_registry_ registry = {PTHREAD_MUTEX_INITIALIZER, NULL};
    return &registry;
}

/* The segments are the parent's, and so may the lock be. */
static inline void clpool_reset_registry_(void) {
    clpool_mutex_init_(&clpool_the_registry_()->lock);
    clpool_the_registry_()->segments = NULL;
}

static inline void clpool_watch_forks_(void) { pthread_atfork(NULL, NULL, clpool_reset_registry_); }

/* This process's segment of that server, as one more user. If there is none, `fresh` becomes it. */
static inline clpool_segment_ *clpool_join_segment_(const char *server, clpool_segment_ *fresh) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    clpool_registry_ *registry = clpool_the_registry_();
    clpool_segment_ *segment;
    pthread_once(&once, clpool_watch_forks_);
    clpool_lock_(&registry->lock);
    for (segment = registry->segments; segment; segment = segment->next) {
        if (strncmp(segment->server, server, sizeof segment->server - 1)) continue;
        clpool_lock_(&segment->lock);
        int usable = !*segment->doorbell.ended;
        clpool_unlock_(&segment->lock);
        if (usable) break;
    }
    if (!segment && (segment = fresh)) {
        snprintf(fresh->server, sizeof fresh->server, "%s", server);
        fresh->registry = registry;
        fresh->next = registry->segments;
        registry->segments = fresh;
    }
    if (segment) segment->users++;
    clpool_unlock_(&registry->lock);
    if (fresh && fresh != segment) clpool_free_segment_(fresh);
    return segment;
}

static inline void clpool_leave_segment_(clpool_segment_ *segment) {
    clpool_registry_ *registry = segment->registry;
    clpool_lock_(&registry->lock);
    long users = --segment->users;
    clpool_segment_ **place = &registry->segments;
    while (*place != segment) place = &(*place)->next;
    if (!users) *place = segment->next;
    clpool_unlock_(&registry->lock);
    if (!users) clpool_free_segment_(segment);
}

#else

static inline void clpool_interrupt_(clpool_segment_ *segment) { (void)segment; }
static inline void clpool_leave_segment_(clpool_segment_ *segment) { (void)segment; }

#endif
