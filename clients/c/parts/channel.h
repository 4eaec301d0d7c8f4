/* ---- Threads that share a socket, with no thread of the library's own. ----
 *
 * This is the leader/followers pattern. One waiting thread, the leader, reads for all, and the others sleep. The
 * threads of a batch wake each other along a tree, since waking hundreds from one thread would take milliseconds.
 *
 * One lock guards a session. The functions from here on are called with it held, and release it for I/O and for copies.
 */

enum { CLPOOL_BUCKETS_ = 251, CLPOOL_FAN_OUT_ = 3 };
enum { CLPOOL_COPIED_ = 254, CLPOOL_EXPIRED_ }; /* as the kinds of replies */

/* A request, from when it is sent until its reply is taken. */
typedef struct clpool_call_ {
    struct clpool_call_ *next;     /* in the session's `pending` or `inbox` */
    struct clpool_thread_ *thread; /* the one that waits for it; NULL for clpool_send */
    uint64_t id;                   /* as the program knows it */
    uint64_t key;                  /* as the server knows it: in an arena, its address */
    double deadline;
    int answered;
    int abandoned; /* the program has had its reply, but the server has not finished with it */
    uint32_t kind; /* of its reply */
    clpool_buffer_ payload; /* of its reply. In an arena, a RESULT up to its first output */
    clpool_region_ region;
    size_t outputs_offset; /* in the region */
} clpool_call_;

/* What a client keeps for each thread that has used it. */
typedef struct clpool_thread_ {
    uintptr_t id;
    struct clpool_thread_ *next_in_bucket, *next_receiver;
    struct clpool_thread_ *next, *previous; /* in the session's `followers` or `waking` */
    struct clpool_thread_ *children[CLPOOL_FAN_OUT_]; /* those that it wakes when it is woken, or NULL */
    int following;
    clpool_call_ *done; /* its call, if a DONE for that is what wakes it */
    int cancel_state;
    clpool_event_ woken;
    clpool_buffer_ payload; /* of its last reply */
    char error[2048];
} clpool_thread_;

typedef struct {
    clpool_thread_ *first, *last;
} clpool_queue_;

typedef struct clpool_session_ {
    clpool_mutex_ lock;
    clpool_socket_ socket;
    clpool_allocator_ allocator;
    clpool_call_ *pending[CLPOOL_BUCKETS_];
    double deadline;                  /* no pending call has an earlier one */
    clpool_call_ *inbox, *inbox_last; /* answered, for clpool_receive */
    uint64_t last_id, json_calls, unreceived;
    int parent_was_receiving; /* at the fork, and this process has sent nothing since */

    clpool_thread_ *threads[CLPOOL_BUCKETS_];
    clpool_thread_ *leader, *receivers;
    clpool_queue_ followers, waking;

    clpool_buffer_ unsent, sending;
    size_t sent; /* of `sending` */
    int writing;
    const char *write_problem;

    clpool_header_ header; /* of the frame that is being read */
    clpool_buffer_ payload;
    size_t header_read, payload_read;
    int file;        /* that came with it, or -1 */
    int was_prompt;  /* the last frame came soon enough to poll for */
    char ended[512]; /* why, once the connection has */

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
static inline void clpool_mark_runnable_(clpool_session_ *session, clpool_thread_ *thread) {
    if (!thread || !thread->following) return;
    thread->following = 0;
    clpool_dequeue_(&session->followers, thread);
    clpool_enqueue_(&session->waking, thread);
}

/* This needs no lock: nobody else touches a thread's `children` until it follows again. */
static inline void clpool_wake_children_(clpool_thread_ *thread) {
    for (int i = 0; i < CLPOOL_FAN_OUT_ && thread->children[i]; i++) {
        clpool_event_set_(&thread->children[i]->woken);
        thread->children[i] = NULL;
    }
}

static inline void clpool_wake_(clpool_session_ *session) {
    clpool_thread_ root, *parent = &root;
    int count = 0;
    if (!(root.next = session->waking.first)) return;
    memset(root.children, 0, sizeof root.children);
    for (clpool_thread_ *thread = root.next; thread; thread = thread->next) {
        parent->children[count++ % CLPOOL_FAN_OUT_] = thread;
        if (count % CLPOOL_FAN_OUT_ == 0) parent = parent->next;
    }
    session->waking.first = session->waking.last = NULL;
    clpool_unlock_(&session->lock);
    clpool_wake_children_(&root);
    clpool_lock_(&session->lock);
}

/* Copies the result of a call that has had its DONE to `thread->payload`. This needs no lock. */
static inline void clpool_copy_out_(clpool_thread_ *thread, clpool_call_ *call) {
    const uint8_t *outputs = call->region.arena->memory + call->region.offset + call->outputs_offset;
    if (clpool_copy_result_(&call->payload, outputs, &thread->payload)) call->kind = CLPOOL_COPIED_;
}

/* Sleeps until the thread is marked runnable. */
static inline void clpool_follow_(clpool_session_ *session, clpool_thread_ *thread) {
    thread->following = 1;
    thread->done = NULL;
    clpool_enqueue_(&session->followers, thread);
    clpool_unlock_(&session->lock);
    clpool_event_wait_(&thread->woken);
    clpool_wake_children_(thread);
    if (thread->done) clpool_copy_out_(thread, thread->done); /* a batch's threads would all ask for the lock at once */
    clpool_lock_(&session->lock);
}

/* The next leader is woken first, since the replies to the next batch wait for it. */
static inline void clpool_resign_(clpool_session_ *session) {
    clpool_thread_ *leader = session->leader = session->followers.first;
    clpool_queue_ *waking = &session->waking;
    if (!leader) return;
    leader->following = 0;
    clpool_dequeue_(&session->followers, leader);
    leader->previous = NULL;
    leader->next = waking->first;
    *(waking->first ? &waking->first->previous : &waking->last) = leader;
    waking->first = leader;
}

static inline void clpool_end_(clpool_session_ *session, const char *what, const char *why) {
    if (!*session->ended) snprintf(session->ended, sizeof session->ended, "%.100s%.400s", what, why);
    clpool_shut_down_(session->socket, 1);
    while (session->followers.first) clpool_mark_runnable_(session, session->followers.first);
}

static inline void clpool_expect_(clpool_session_ *session, clpool_call_ *call) {
    if (call->deadline > 0 && (session->deadline <= 0 || call->deadline < session->deadline))
        session->deadline = call->deadline;
    call->next = session->pending[call->key % CLPOOL_BUCKETS_];
    session->pending[call->key % CLPOOL_BUCKETS_] = call;
}

/* Removes the pending call with that key and returns it, or NULL. */
static inline clpool_call_ *clpool_claim_(clpool_session_ *session, uint64_t key) {
    clpool_call_ **place = &session->pending[key % CLPOOL_BUCKETS_];
    while (*place && (*place)->key != key) place = &(*place)->next;
    clpool_call_ *call = *place;
    if (call) *place = call->next;
    return call;
}

static inline void clpool_deliver_(clpool_session_ *session, clpool_call_ *call, uint32_t kind) {
    clpool_thread_ *thread = call->thread;
    call->answered = 1;
    call->kind = kind;
    if (!thread) {
        call->next = NULL;
        *(session->inbox ? &session->inbox_last->next : &session->inbox) = call;
        session->inbox_last = call;
        for (thread = session->receivers; thread && !thread->following;) thread = thread->next_receiver;
    } else if (thread->following && kind == CLPOOL_DONE_) {
        thread->done = call;
    }
    clpool_mark_runnable_(session, thread);
}

/* Delivers a claimed call that the server may still answer, or write results for. A copy stays pending instead. */
static inline void clpool_deliver_early_(clpool_session_ *session, clpool_call_ *call, uint32_t kind) {
    clpool_call_ *copy = (clpool_call_ *)calloc(1, sizeof *copy);
    if (copy) {
        copy->key = call->key;
        copy->region = call->region;
        copy->abandoned = 1;
        memset(&call->region, 0, sizeof call->region);
        clpool_expect_(session, copy);
    } else {
        clpool_end_(session, "", "out of memory");
    }
    clpool_deliver_(session, call, kind);
}

static inline void clpool_expire_(clpool_session_ *session) {
    if (!clpool_overdue_(session->deadline)) return;
    session->deadline = 0;
    for (int i = 0; i < CLPOOL_BUCKETS_; i++) {
        clpool_call_ *call = session->pending[i], *next;
        for (session->pending[i] = NULL; call; call = next) {
            next = call->next;
            if (clpool_overdue_(call->deadline)) clpool_deliver_early_(session, call, CLPOOL_EXPIRED_);
            else clpool_expect_(session, call);
        }
    }
}
