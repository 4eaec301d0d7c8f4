/* ---- Channels: threads that share a socket, with no thread of the library's own. ----
 *
 * This is the leader/followers pattern. One waiting thread, the leader, reads for all, and the others sleep. The
 * threads of a batch wake each other along a tree, since waking hundreds from one thread would take milliseconds.
 * The leader also ends overdue calls, and sends what a stalled server has not yet taken.
 *
 * One lock guards a session and its channels. The functions here are called with it held, and release it for I/O.
 */

enum { CLPOOL_BUCKETS_ = 251, CLPOOL_SIZE_CLASSES_ = 33, CLPOOL_DECLINED_ = 1, CLPOOL_FAN_OUT_ = 3 };
enum { CLPOOL_EXPIRED_ = 255 }; /* as the kind of a reply */

/* A request, from when it is sent until its reply is taken. */
typedef struct clpool_call_ {
    struct clpool_call_ *next;       /* in a channel's `pending`, a session's `inbox` or a segment's `unused` */
    struct clpool_session_ *session; /* NULL if its client has closed, or its deadline has passed */
    struct clpool_thread_ *thread;   /* the one that waits for it; NULL for clpool_send */
    uint64_t id;
    uint64_t key; /* by which the server answers: its id on a socket, or its offset in shared memory */
    double deadline;
    int answered;
    uint32_t kind; /* of its reply; 0 if the server declined it */
    clpool_buffer_ payload;
    uint32_t size, size_class; /* in shared memory: of its INFER, and log2 of its region's size. Otherwise 0 */
} clpool_call_;

/* What a client keeps for each thread that has used it. */
typedef struct clpool_thread_ {
    uintptr_t id;
    struct clpool_thread_ *next_in_bucket, *next_receiver;
    struct clpool_thread_ *next, *previous; /* in a channel's `followers` or `waking` */
    struct clpool_thread_ *children[CLPOOL_FAN_OUT_]; /* those that it wakes when it is woken, or NULL */
    int following;
    int cancel_state;
    clpool_event_ woken;
    clpool_buffer_ payload; /* of its last reply */
    char error[512];
} clpool_thread_;

typedef struct {
    clpool_thread_ *first, *last;
} clpool_queue_;

typedef struct clpool_channel_ {
    clpool_socket_ socket;
    clpool_mutex_ *lock;
    void (*read)(struct clpool_channel_ *channel, int interruptible, int milliseconds);
    clpool_call_ *pending[CLPOOL_BUCKETS_];
    clpool_thread_ *leader;
    clpool_queue_ followers, waking;
    clpool_buffer_ unsent, sending;
    size_t sent; /* of `sending` */
    int writing;
    clpool_header_ header; /* of the frame that is being read */
    clpool_buffer_ payload;
    size_t header_read, payload_read;
    double deadline; /* no pending call has an earlier one */
    const char *write_problem;
    char ended[512]; /* why, once it has */
} clpool_channel_;

/* Shared memory and its doorbell. All of a process's clients of one server use the same, so that the server can take
 * their requests, and announce their replies, in one system call. */
typedef struct clpool_segment_ {
    clpool_channel_ doorbell; /* first, so that a pointer to it is a pointer to the segment */
    clpool_mutex_ lock;
    uint8_t *memory;
    uint64_t size, top, regions;
    clpool_call_ *unused[CLPOOL_SIZE_CLASSES_];
    int interrupt; /* an eventfd that wakes the leader */
    uint32_t notices[1024];
    size_t notice_bytes;
    /* The rest is under the registry's lock. */
    struct clpool_registry_ *registry;
    struct clpool_segment_ *next;
    char server[256];
    long users;
} clpool_segment_;

typedef struct clpool_session_ {
    clpool_channel_ channel;  /* the socket. Its lock is the segment's, if there is one */
    clpool_mutex_ own_lock;
    clpool_segment_ *segment; /* or NULL */
    uint64_t last_id, last_call, unreceived;
    int parent_was_receiving; /* at the fork, and this process has sent nothing since */
    clpool_call_ *inbox, *inbox_last; /* answered, for clpool_receive */
    clpool_thread_ *receivers;
    clpool_thread_ *threads[CLPOOL_BUCKETS_];
    /* A fork keeps the rest, and starts afresh with the fields above. */
    long process;
    clpool_buffer_ address, token, greeting;
    uint32_t max_swap_bytes;
    double timeout; /* of connecting and describing */
    struct clpool_added_ *added;
} clpool_session_;

static inline void clpool_enqueue_(clpool_queue_ *queue, clpool_thread_ *thread) {
    thread->next = NULL;
    thread->previous = queue->last;
    *(queue->last ? &queue->last->next : &queue->first) = thread;
    queue->last = thread;
}

static inline void clpool_dequeue_(clpool_queue_ *queue, clpool_thread_ *thread) {
    *(thread->previous ? &thread->previous->next : &queue->first) = thread->next;
    *(thread->next ? &thread->next->previous : &queue->last) = thread->previous;
}

/* It runs after the next clpool_wake_. */
static inline void clpool_mark_runnable_(clpool_channel_ *channel, clpool_thread_ *thread) {
    if (!thread || !thread->following) return;
    thread->following = 0;
    clpool_dequeue_(&channel->followers, thread);
    clpool_enqueue_(&channel->waking, thread);
}

/* This needs no lock: nobody else touches a thread's `children` until it follows again. */
static inline void clpool_wake_children_(clpool_thread_ *thread) {
    for (int i = 0; i < CLPOOL_FAN_OUT_ && thread->children[i]; i++) {
        clpool_event_set_(&thread->children[i]->woken);
        thread->children[i] = NULL;
    }
}

static inline void clpool_wake_(clpool_channel_ *channel) {
    clpool_thread_ root, *parent = &root;
    int count = 0;
    if (!(root.next = channel->waking.first)) return;
    memset(root.children, 0, sizeof root.children);
    for (clpool_thread_ *thread = root.next; thread; thread = thread->next) {
        parent->children[count++ % CLPOOL_FAN_OUT_] = thread;
        if (count % CLPOOL_FAN_OUT_ == 0) parent = parent->next;
    }
    channel->waking.first = channel->waking.last = NULL;
    clpool_unlock_(channel->lock);
    clpool_wake_children_(&root);
    clpool_lock_(channel->lock);
}

static inline void clpool_end_(clpool_channel_ *channel, const char *what, const char *why) {
    if (!*channel->ended) snprintf(channel->ended, sizeof channel->ended, "%.100s%.400s", what, why);
    clpool_shut_down_(channel->socket, 1);
    while (channel->followers.first) clpool_mark_runnable_(channel, channel->followers.first);
}

static inline void clpool_expect_(clpool_channel_ *channel, clpool_call_ *call) {
    if (call->deadline > 0 && (channel->deadline <= 0 || call->deadline < channel->deadline))
        channel->deadline = call->deadline;
    call->answered = 0;
    call->next = channel->pending[call->key % CLPOOL_BUCKETS_];
    channel->pending[call->key % CLPOOL_BUCKETS_] = call;
}

/* Removes the pending call with that key and returns it, or NULL. */
static inline clpool_call_ *clpool_claim_(clpool_channel_ *channel, uint64_t key) {
    clpool_call_ **place = &channel->pending[key % CLPOOL_BUCKETS_];
    while (*place && (*place)->key != key) place = &(*place)->next;
    clpool_call_ *call = *place;
    if (call) *place = call->next;
    return call;
}

/* `channel` is the one that the session's receivers wait on. */
static inline void clpool_deliver_(clpool_channel_ *channel, clpool_call_ *call) {
    clpool_session_ *session = call->session;
    clpool_thread_ *thread = call->thread;
    call->answered = 1;
    if (!thread) {
        call->next = NULL;
        *(session->inbox ? &session->inbox_last->next : &session->inbox) = call;
        session->inbox_last = call;
        for (thread = session->receivers; thread && !thread->following;) thread = thread->next_receiver;
    }
    clpool_mark_runnable_(channel, thread);
}

/* Answers overdue calls. The server may still reply, and write to the call's region, so a copy stays pending. */
static inline void clpool_expire_(clpool_channel_ *channel) {
    if (!clpool_overdue_(channel->deadline)) return;
    channel->deadline = 0;
    for (int i = 0; i < CLPOOL_BUCKETS_; i++) {
        clpool_call_ *call = channel->pending[i], *next, *copy;
        for (channel->pending[i] = NULL; call; call = next) {
            next = call->next;
            if (call->session && clpool_overdue_(call->deadline) && (copy = (clpool_call_ *)malloc(sizeof *copy))) {
                *copy = *call;
                copy->session = NULL;
                call->kind = CLPOOL_EXPIRED_;
                call->size_class = 0;
                clpool_deliver_(channel, call);
                call = copy;
            }
            if (!call->session) call->deadline = 0;
            clpool_expect_(channel, call);
        }
    }
}

/* Sends `unsent`. If another thread is already writing, that one sends it, with whatever else has gathered.
 * Returns 0 if the server has stopped taking it, and then the next flush goes on. */
static inline int clpool_flush_(clpool_channel_ *channel) {
    clpool_buffer_ *sending = &channel->sending;
    if (channel->writing) return 1;
    channel->writing = 1;
    while (channel->sent < sending->size || channel->unsent.size) {
        if (channel->sent == sending->size) {
            clpool_buffer_ spare = *sending;
            *sending = channel->unsent;
            channel->unsent = spare;
            channel->unsent.size = channel->sent = 0;
        }
        clpool_unlock_(channel->lock);
        const char *problem = clpool_write_(channel->socket, sending->data, sending->size, &channel->sent);
        if (problem) clpool_shut_down_(channel->socket, 0); /* the leader then reads the server's reason, or the end */
        clpool_lock_(channel->lock);
        if (problem) channel->write_problem = problem, channel->sent = sending->size;
        if (channel->sent < sending->size) break;
    }
    channel->writing = 0;
    return channel->sent == sending->size;
}

static inline void clpool_resign_(clpool_channel_ *channel) {
    clpool_mark_runnable_(channel, channel->leader = channel->followers.first);
}

/* Flushes until the deadline. It reads meanwhile, since a server whose replies are not read stops reading too. */
static inline void clpool_drain_(clpool_channel_ *channel, clpool_thread_ *thread, double deadline) {
    while (!clpool_flush_(channel) && !*channel->ended && !clpool_overdue_(deadline)) {
        if (channel->leader) continue;
        channel->leader = thread;
        channel->read(channel, 0, 0);
        clpool_resign_(channel);
        clpool_wake_(channel);
    }
}

/* Waits for the call's answer, or with NULL for the session's inbox. Returns 0 if the channel ends first. */
static inline int clpool_wait_(clpool_channel_ *channel, clpool_session_ *session, clpool_thread_ *thread,
                               clpool_call_ *call) {
    for (;;) {
        int ready = call ? call->answered : session->inbox != NULL;
        if (ready || *channel->ended) {
            if (channel->leader == thread) clpool_resign_(channel);
            return ready;
        }
        if (channel->waking.first) {
            clpool_wake_(channel);
        } else if (!channel->leader || channel->leader == thread) {
            channel->leader = thread;
            channel->read(channel, !call, clpool_flush_(channel) ? CLPOOL_TICK_MS_ : 0);
            clpool_expire_(channel);
        } else {
            thread->following = 1;
            clpool_enqueue_(&channel->followers, thread);
            clpool_unlock_(channel->lock);
            clpool_event_wait_(&thread->woken);
            clpool_wake_children_(thread);
            clpool_lock_(channel->lock);
        }
    }
}

/* Flushes, and waits for the call's answer. Afterwards the call is not pending, even if the channel has ended. */
static inline int clpool_await_(clpool_channel_ *channel, clpool_call_ *call) {
    clpool_flush_(channel);
    int answered = clpool_wait_(channel, call->session, call->thread, call);
    if (!answered) clpool_claim_(channel, call->key);
    clpool_wake_(channel);
    return answered;
}

static inline void clpool_free_calls_(clpool_call_ *call) {
    for (clpool_call_ *next; call; call = next) {
        next = call->next;
        free(call->payload.data);
        free(call);
    }
}

static inline void clpool_close_channel_(clpool_channel_ *channel) {
    for (int i = 0; i < CLPOOL_BUCKETS_; i++) clpool_free_calls_(channel->pending[i]);
    free(channel->unsent.data);
    free(channel->sending.data);
    free(channel->payload.data);
    if (channel->socket == CLPOOL_NO_SOCKET_) return;
    clpool_shut_down_(channel->socket, 1); /* a fork may still have it open */
    clpool_close_socket_(channel->socket);
}
