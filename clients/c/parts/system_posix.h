/* ---- POSIX: locks, clocks, sockets and shared memory. ---- */

typedef int clpool_socket_;
#define CLPOOL_NO_SOCKET_ (-1)

#ifdef MSG_NOSIGNAL
#define CLPOOL_SEND_FLAGS_ MSG_NOSIGNAL
#else
#define CLPOOL_SEND_FLAGS_ 0 /* older releases of macOS, which have SO_NOSIGPIPE */
#endif

typedef struct {
    pthread_mutex_t mutex;
    int held; /* only a hint. Waiters read it, since their attempts on the mutex would slow its holder down */
} clpool_mutex_;

static inline void clpool_mutex_init_(clpool_mutex_ *lock) { pthread_mutex_init(&lock->mutex, NULL), lock->held = 0; }
static inline void clpool_mutex_free_(clpool_mutex_ *lock) { pthread_mutex_destroy(&lock->mutex); }

static inline void clpool_unlock_(clpool_mutex_ *lock) {
    __atomic_store_n(&lock->held, 0, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&lock->mutex);
}

/* It is held for far less time than a sleep takes. With more threads than cores, a long spin would starve its holder,
 * so a waiter soon yields. It sleeps in the end, for a holder of lower priority. */
static inline void clpool_lock_(clpool_mutex_ *lock) {
    for (int tries = 0; __atomic_load_n(&lock->held, __ATOMIC_RELAXED) || pthread_mutex_trylock(&lock->mutex);) {
        if (++tries > 8) sched_yield();
        if (tries == 64) {
            pthread_mutex_lock(&lock->mutex);
            break;
        }
        for (int pause = 0; pause < 64; pause++) __asm__ __volatile__("");
    }
    __atomic_store_n(&lock->held, 1, __ATOMIC_RELAXED);
}

#ifdef __linux__ /* a semaphore wakes its thread in one system call, but macOS has none without a name */

typedef sem_t clpool_event_;

static inline void clpool_event_init_(clpool_event_ *event) { sem_init(event, 0, 0); }
static inline void clpool_event_free_(clpool_event_ *event) { sem_destroy(event); }
static inline void clpool_event_set_(clpool_event_ *event) { sem_post(event); }

static inline void clpool_event_wait_(clpool_event_ *event) {
    while (sem_wait(event)) continue; /* a signal interrupted it */
}

#else

typedef struct {
    pthread_mutex_t mutex;
    pthread_cond_t condition;
    int set;
} clpool_event_;

static inline void clpool_event_init_(clpool_event_ *event) {
    pthread_mutex_init(&event->mutex, NULL);
    pthread_cond_init(&event->condition, NULL);
}

static inline void clpool_event_free_(clpool_event_ *event) {
    pthread_cond_destroy(&event->condition);
    pthread_mutex_destroy(&event->mutex);
}

static inline void clpool_event_set_(clpool_event_ *event) {
    pthread_mutex_lock(&event->mutex);
    event->set = 1;
    pthread_cond_signal(&event->condition);
    pthread_mutex_unlock(&event->mutex);
}

static inline void clpool_event_wait_(clpool_event_ *event) {
    pthread_mutex_lock(&event->mutex);
    while (!event->set) pthread_cond_wait(&event->condition, &event->mutex);
    event->set = 0;
    pthread_mutex_unlock(&event->mutex);
}

#endif

static inline double clpool_now_(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1 + (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

static inline void clpool_pause_(void) { poll(NULL, 0, 2); }
static inline void clpool_yield_(void) { sched_yield(); }

/* Whether `*owner` is another process, whose fork this is. That is true for one thread, and the others wait here until
 * it has called clpool_own_. A lock would not do: the parent may have held it at the fork. */
static inline int clpool_adopt_(long *owner) {
    for (long self = getpid(), seen; (seen = __atomic_load_n(owner, __ATOMIC_ACQUIRE)) != self; clpool_pause_())
        if (seen != -self && __sync_bool_compare_and_swap(owner, seen, -self)) return 1;
    return 0;
}

static inline void clpool_own_(long *owner) { __atomic_store_n(owner, (long)getpid(), __ATOMIC_RELEASE); }

static inline uintptr_t clpool_thread_id_(void) { return (uintptr_t)pthread_self(); }

/* A thread may be reading on behalf of others, so pthread_cancel takes effect only between calls. */
static inline int clpool_defer_cancellation_(void) {
    int state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
    return state;
}

static inline void clpool_restore_cancellation_(int state) { pthread_setcancelstate(state, &state); }

static inline ptrdiff_t clpool_send_some_(clpool_socket_ socket, const void *data, size_t size) {
    return send(socket, data, size, CLPOOL_SEND_FLAGS_);
}

static inline void clpool_close_file_(int *file) {
    if (*file >= 0) close(*file);
    *file = -1;
}

static inline ptrdiff_t clpool_receive_some_(clpool_socket_ socket, void *into, size_t size, int *file) {
#ifdef __linux__
    union {
        size_t alignment;
        char bytes[CMSG_SPACE(sizeof *file)];
    } control;
    struct iovec space = {into, size};
    struct msghdr message;
    memset(&message, 0, sizeof message);
    message.msg_iov = &space;
    message.msg_iovlen = 1;
    message.msg_control = control.bytes;
    message.msg_controllen = CMSG_LEN(sizeof *file);
    ssize_t count = recvmsg(socket, &message, MSG_CMSG_CLOEXEC);
    struct cmsghdr *rights = count > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    if (rights && rights->cmsg_type == SCM_RIGHTS) {
        clpool_close_file_(file);
        memcpy(file, CMSG_DATA(rights), sizeof *file);
    }
    return count;
#else
    (void)file; /* no server here shares memory */
    return recv(socket, into, size, 0);
#endif
}

/* The shared memory that a server has sent, or NULL. */
static inline uint8_t *clpool_map_(const char *name, int file, size_t size) {
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    (void)name;
    return memory == MAP_FAILED ? NULL : (uint8_t *)memory;
}

static inline void clpool_unmap_(uint8_t *memory, size_t size) { munmap(memory, size); }

static inline const char *clpool_socket_problem_(void) { return strerror(errno); }
static inline int clpool_would_block_(void) { return errno == EAGAIN || errno == EINTR; }
static inline int clpool_connecting_(void) { return errno == EINPROGRESS || errno == EINTR; }
static inline void clpool_set_socket_error_(int error) { errno = error; }

static inline int clpool_socket_ready_(clpool_socket_ socket, int writing, int milliseconds) {
    struct pollfd file = {socket, (short)(writing ? POLLOUT : POLLIN), 0};
    return poll(&file, 1, milliseconds) > 0;
}

static inline void clpool_shut_down_(clpool_socket_ socket, int both) { shutdown(socket, both ? SHUT_RDWR : SHUT_WR); }
static inline void clpool_close_socket_(clpool_socket_ socket) { close(socket); }
static inline const char *clpool_start_sockets_(void) { return NULL; }
static inline const char *clpool_lookup_problem_(int problem) { return gai_strerror(problem); }

#ifdef SOCK_CLOEXEC
#define CLPOOL_STREAM_ (SOCK_STREAM | SOCK_CLOEXEC)
#else
#define CLPOOL_STREAM_ SOCK_STREAM
#endif

/* Makes it a socket that does not block, and that no other program inherits. */
static inline void clpool_set_up_socket_(clpool_socket_ socket) {
#ifdef SO_NOSIGPIPE
    int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_NOSIGPIPE, &on, sizeof on);
#endif
    fcntl(socket, F_SETFD, FD_CLOEXEC);
    fcntl(socket, F_SETFL, O_NONBLOCK);
}

static inline clpool_socket_ clpool_new_socket_(int family) {
    int made = socket(family, CLPOOL_STREAM_, 0);
    if (made >= 0) clpool_set_up_socket_(made);
    return made;
}

static inline FILE *clpool_open_for_reading_(const char *path) { return fopen(path, "rb"); }

/* What to connect to for "unix:PATH". */
static inline const char *clpool_resolve_path_(const char *path, struct sockaddr_storage *found, size_t *size,
                                               char secret[CLPOOL_SECRET_BYTES_ + 1]) {
    struct sockaddr_un *place = (struct sockaddr_un *)found;
    (void)secret;
    if (strlen(path) >= sizeof place->sun_path) return "the path is too long for a socket";
    place->sun_family = AF_UNIX;
    strcpy(place->sun_path, path);
    *size = sizeof *place;
    return NULL;
}
