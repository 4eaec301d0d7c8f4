/* scripts/amalgamate.py writes this file from clients/c/parts. Make changes there. */
/* A client of `clpool serve` for C99 and C++, on little-endian Linux, macOS and Windows. MIT licence.
 *
 * Include it anywhere; there is nothing to link. In strict ISO mode, define _POSIX_C_SOURCE as 200809L first.
 * On Windows, include it before windows.h, and with MinGW link with -lws2_32.
 *
 * Calls block. Any number of threads may share a client. Each may also have its own, which costs the server more.
 * Only clpool_connect and clpool_close must not overlap with other calls on the same client.
 * Every function that returns an int returns a clpool_status, and clpool_error gives the message.
 *
 * On Linux and Windows, requests to a "unix:" address go through shared memory if the server offers it.
 * There is no TLS, and no reconnection: after CLPOOL_CLOSED, call clpool_close and clpool_connect again.
 * A forked child may go on using a client. Its first call opens a connection of its own.
 */
#ifndef CLPOOL_H
#define CLPOOL_H

#include <errno.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#if defined(__cplusplus) && !defined(NOMINMAX)
#define NOMINMAX /* or Windows' macros would break std::min and std::max */
#endif
#include <winsock2.h>
#include <ws2tcpip.h>
#ifdef _MSC_VER
#pragma comment(lib, "ws2_32")
#endif
#else
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#endif
#ifdef __linux__
#include <semaphore.h>
#endif

#define CLPOOL_PROTOCOL_VERSION 1
#define CLPOOL_NOT_FOUND UINT32_MAX

typedef enum {
    CLPOOL_OK = 0,
    CLPOOL_BAD_REQUEST = 1, /* also a wrong token, and a cancelled request */
    CLPOOL_FULL = 2,
    CLPOOL_DEADLINE_EXCEEDED = 3,
    CLPOOL_DEVICE_ERROR = 4,
    CLPOOL_CLOSED = 5, /* the server is shutting down, or the connection is lost */
    CLPOOL_BAD_NETWORK = 6
} clpool_status;

typedef enum {
    CLPOOL_FLOAT32, CLPOOL_FLOAT16, CLPOOL_UINT8, CLPOOL_BOOL, CLPOOL_INT8, CLPOOL_INT16,
    CLPOOL_INT32, CLPOOL_INT64, CLPOOL_UINT16, CLPOOL_UINT32, CLPOOL_UINT64
} clpool_type;

typedef struct {
    const char *name;
    clpool_type type;
    uint32_t rank;
    uint32_t *shape; /* of one position */
    size_t elements; /* in one position */
} clpool_tensor;

typedef struct {
    uint32_t id;
    const char *name, *description;
    uint32_t input_count, output_count;
    clpool_tensor *inputs, *outputs;
} clpool_network;

typedef struct {
    const void *data; /* rows * elements, in C order */
    clpool_type type; /* the input's own; or, for a float32 input, CLPOOL_FLOAT16 or CLPOOL_UINT8 */
} clpool_input;

/* Zero it, then set at least `network`, `rows` and `inputs`. */
typedef struct {
    const clpool_network *network;
    uint32_t rows;
    const clpool_input *inputs; /* one for each of the network's, in its order */
    const uint8_t *wanted;      /* 0 or 1 for each output; NULL for all */
    int32_t priority;
    double timeout;      /* in seconds, and about 50 ms more if the server has stalled; 0 for none */
    const char *options; /* JSON, such as {"symmetry": "random"}; or NULL */
} clpool_request;

/* It lasts until the same thread's next clpool_receive or clpool_forward on this client. */
typedef struct {
    uint64_t id;      /* of the request that it ends, whatever the status; 0 if the whole connection has ended */
    uint32_t version; /* of the network that computed it */
    const uint8_t *payload_;
} clpool_reply;

typedef struct {
    /* The networks at the time of connecting. They stay valid through swaps that keep their inputs and outputs. */
    uint32_t network_count;
    clpool_network *networks;
    /* The window. With more positions, or bytes of inputs and outputs, unanswered, clpool_send may wait for replies. */
    uint32_t max_rows, max_bytes;
    uint32_t max_request_bytes;
    char error[2048]; /* the last message of any thread. Where threads share the client, use clpool_error */
    struct clpool_session_ *session_;
} clpool_client;

/* A network for clpool_add. Zero it, then set either `path`, or `data` and `size`. For an ONNX model with external
 * data, set neither, and put "path" in `options`; only a server from clpool_start_server takes that. */
typedef struct {
    const char *path;
    const void *data; /* the contents of a network file */
    size_t size;
    /* With NULL, the server names it by its digest, shares it among the clients that add the same network, and removes
     * it when they have all closed. A network with a name stays. */
    const char *name;
    const char *options; /* JSON, such as {"board": [9, 13], "outputs": ["policy"], "shapes": {"x": [3, 9]}}; or NULL */
    double timeout;      /* in seconds; 0 for none */
} clpool_source;

typedef struct {
    const char *key, *value; /* a number or a boolean is written as in JSON */
} clpool_entry;

/* What the server says of a network's newest version. */
typedef struct {
    const char *digest;    /* 64 hexadecimal digits, which change with its layers or weights */
    const char *precision; /* "fp16" or "fp32" */
    const char *device;    /* the names of the devices that run it */
    uint32_t version;
    uint32_t batch_size; /* the smallest batch that runs at nearly the full rate. Call clpool_wait_ready first */
    uint32_t metadata_count;
    clpool_entry *metadata;
    char *texts_;
} clpool_details;

/* How clpool_start_server runs `COMMAND serve --private ARGUMENTS`. Each list ends with NULL. */
typedef struct {
    const char *const *command;   /* such as {"python", "-m", "clpool", NULL}; NULL for clpool, on the PATH */
    const char *const *arguments; /* such as {"--precision", "fp32", NULL}; or NULL */
    double timeout;               /* in seconds; 0 for none */
} clpool_server_options;

typedef struct {
    char address[1024]; /* for clpool_connect */
    char error[512];
    struct clpool_process_ *process_;
} clpool_server;

/* Starts a server of this process's own, with no networks. It ends with this process, however that ends, and has only
 * standard error in common with it. `options` may be NULL. On failure, `server->error` has the message. */
static inline int clpool_start_server(clpool_server *server, const clpool_server_options *options);

/* Ends the server, and waits for that. It does nothing to a server that did not start, or that a parent started. */
static inline void clpool_stop_server(clpool_server *server);

/* `address` is "unix:PATH" or "tcp://HOST:PORT". With NULL for `token`, $CLPOOL_TOKEN is used if it is set.
 * It gives up after 30 seconds. Call clpool_close afterwards, whether or not this succeeds. */
static inline int clpool_connect(clpool_client *client, const char *address, const char *token);

/* The same, with a timeout in seconds, or 0 for none. It also holds for clpool_describe. */
static inline int clpool_connect_within(clpool_client *client, const char *address, const char *token, double timeout);

/* Frees everything, the networks too. The server cancels what is unanswered. */
static inline void clpool_close(clpool_client *client);

/* The message of the calling thread's last failure on this client. */
static inline const char *clpool_error(clpool_client *client);

/* The network of that name, or with NULL the only one. NULL if there is no such network. */
static inline const clpool_network *clpool_find(const clpool_client *client, const char *name);

/* Loads a network on a server that allows swaps, and sets `*network`, which lasts until clpool_close. */
static inline int clpool_add(clpool_client *client, const clpool_source *source, const clpool_network **network);

/* Call clpool_free_details afterwards, whether or not this succeeds. */
static inline int clpool_describe(clpool_client *client, const clpool_network *network, clpool_details *details);
static inline void clpool_free_details(clpool_details *details);

/* The value of that key in the network's metadata, or NULL. */
static inline const char *clpool_metadata(const clpool_details *details, const char *key);

/* The index of the input or output of that name, or CLPOOL_NOT_FOUND. */
static inline uint32_t clpool_find_input(const clpool_network *network, const char *name);
static inline uint32_t clpool_find_output(const clpool_network *network, const char *name);

/* Waits until the server has built its fastest kernels. It answers requests before that too, more slowly. */
static inline int clpool_wait_ready(clpool_client *client);

/* Sends a request and waits for its reply. */
static inline int clpool_forward(clpool_client *client, const clpool_request *request, clpool_reply *reply);

/* Sends a request whose reply clpool_receive will give, and sets its id. The inputs may be reused at once.
 * Within the client's window it never waits for a reply, unless the server is past half of max_held_bytes. */
static inline int clpool_send(clpool_client *client, const clpool_request *request, uint64_t *id);

/* Waits for the next reply to a clpool_send of any thread of this process, and returns that request's status. */
static inline int clpool_receive(clpool_client *client, clpool_reply *reply);

/* The request still gets exactly one reply: CLPOOL_BAD_REQUEST, or its result if that was already on its way. */
static inline int clpool_cancel(clpool_client *client, uint64_t id);

/* Output `index` of a reply, in C order and aligned for its type. NULL if it was not asked for, or there is none. */
static inline const void *clpool_output(const clpool_reply *reply, uint32_t index);

/* The rest is the implementation. Names that end in an underscore may change. docs/protocol.md has the formats.
 * A function that returns text returns why it failed, or NULL. A deadline is a time of clpool_now_, or 0 for none. */

/* ---- Byte buffers, and the words and texts of the wire protocol. ---- */

enum {
    CLPOOL_HELLO_ = 1, CLPOOL_GREETING_, CLPOOL_INFER_, CLPOOL_RESULT_,
    CLPOOL_ERROR_, CLPOOL_CANCEL_, CLPOOL_CALL_, CLPOOL_REPLY_,
    CLPOOL_MAP_, CLPOOL_UNMAP_, CLPOOL_INFER_SHARED_, CLPOOL_DONE_
};

enum { /* a bit for each kind that a server sends */
    CLPOOL_SERVER_KINDS_ = 1 << CLPOOL_GREETING_ | 1 << CLPOOL_RESULT_ | 1 << CLPOOL_ERROR_ | 1 << CLPOOL_REPLY_ |
                           1 << CLPOOL_MAP_ | 1 << CLPOOL_DONE_
};

enum { CLPOOL_SECRET_BYTES_ = 32 }; /* what a client sends first to a "unix:" address on Windows */

typedef struct {
    uint32_t size, kind;
    uint64_t id;
} clpool_header_;

typedef struct {
    uint8_t *data;
    size_t size, capacity;
} clpool_buffer_;

typedef struct {
    const uint8_t *at, *end;
    int bad; /* cut short, or out of memory */
} clpool_reader_;

static inline uint64_t clpool_round_up_(uint64_t size, uint64_t unit) { return (size + unit - 1) / unit * unit; }

/* Adds `size` bytes to the buffer and returns them, or NULL if there is no memory. A zero byte follows them. */
static inline uint8_t *clpool_grow_(clpool_buffer_ *buffer, size_t size) {
    if (buffer->size + size >= buffer->capacity) {
        void *grown = realloc(buffer->data, 2 * buffer->size + size + 1);
        if (!grown) return NULL;
        buffer->data = (uint8_t *)grown;
        buffer->capacity = 2 * buffer->size + size + 1;
    }
    buffer->size += size;
    buffer->data[buffer->size] = 0;
    return buffer->data + buffer->size - size;
}

static inline uint8_t *clpool_put_(uint8_t *to, const void *data, size_t size) {
    if (size) memcpy(to, data, size);
    return to + size;
}

static inline uint8_t *clpool_put_word_(uint8_t *to, uint32_t word) { return clpool_put_(to, &word, 4); }

static inline uint8_t *clpool_pad_(uint8_t *to, const uint8_t *start) {
    while ((to - start) % 8) *to++ = 0;
    return to;
}

/* Returns whether there was memory for it. */
static inline int clpool_append_(clpool_buffer_ *buffer, const char *text, size_t size) {
    uint8_t *to = clpool_grow_(buffer, size);
    return to && clpool_put_(to, text, size);
}

static inline void clpool_free_buffer_(clpool_buffer_ *buffer) {
    free(buffer->data);
    memset(buffer, 0, sizeof *buffer);
}

static inline clpool_reader_ clpool_read_payload_(const clpool_buffer_ *payload) {
    clpool_reader_ reader = {payload->data, payload->data + payload->size, 0};
    return reader;
}

static inline uint32_t clpool_word_(clpool_reader_ *reader) {
    uint32_t word = 0;
    if (reader->end - reader->at < 4) reader->bad = 1;
    if (reader->bad) return 0;
    memcpy(&word, reader->at, 4);
    reader->at += 4;
    return word;
}

static inline const char *clpool_text_(clpool_reader_ *reader) {
    size_t size = clpool_word_(reader);
    if (size >= (size_t)(reader->end - reader->at) || reader->at[size]) reader->bad = 1;
    if (reader->bad) return "";
    reader->at += size + 1;
    return (const char *)reader->at - size - 1;
}

#ifdef _WIN32
/* ---- Windows: locks, clocks, sockets and shared memory. ---- */

typedef SOCKET clpool_socket_;
#define CLPOOL_NO_SOCKET_ INVALID_SOCKET

typedef SRWLOCK clpool_mutex_;

typedef struct {
    SRWLOCK mutex;
    CONDITION_VARIABLE condition;
    int set;
} clpool_event_;

static inline void clpool_mutex_init_(clpool_mutex_ *mutex) { InitializeSRWLock(mutex); }
static inline void clpool_mutex_free_(clpool_mutex_ *mutex) { (void)mutex; }
static inline void clpool_lock_(clpool_mutex_ *mutex) { AcquireSRWLockExclusive(mutex); }
static inline void clpool_unlock_(clpool_mutex_ *mutex) { ReleaseSRWLockExclusive(mutex); }

static inline void clpool_event_init_(clpool_event_ *event) {
    InitializeSRWLock(&event->mutex);
    InitializeConditionVariable(&event->condition);
}

static inline void clpool_event_free_(clpool_event_ *event) { (void)event; }

static inline void clpool_event_set_(clpool_event_ *event) {
    clpool_lock_(&event->mutex);
    event->set = 1;
    WakeConditionVariable(&event->condition);
    clpool_unlock_(&event->mutex);
}

static inline void clpool_event_wait_(clpool_event_ *event) {
    clpool_lock_(&event->mutex);
    while (!event->set) SleepConditionVariableSRW(&event->condition, &event->mutex, INFINITE, 0);
    event->set = 0;
    clpool_unlock_(&event->mutex);
}

static inline double clpool_now_(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    return 1 + (double)ticks.QuadPart / (double)rate.QuadPart;
}

static inline void clpool_pause_(void) { Sleep(2); }
static inline void clpool_yield_(void) { SwitchToThread(); }

/* Windows has no fork, so a process owns all that it has. */
static inline int clpool_adopt_(long *owner) { return (void)owner, 0; }
static inline void clpool_own_(long *owner) { (void)owner; }

static inline uintptr_t clpool_thread_id_(void) { return GetCurrentThreadId(); }
static inline int clpool_defer_cancellation_(void) { return 0; }
static inline void clpool_restore_cancellation_(int state) { (void)state; }

/* The messages are constants, since a channel may keep one for longer than the thread lives. */
static inline const char *clpool_socket_problem_(void) {
    switch (WSAGetLastError()) {
    case WSAECONNREFUSED: return "no server is listening there";
    case WSAECONNABORTED: case WSAECONNRESET: case WSAESHUTDOWN: return "the connection was reset";
    case WSAEHOSTUNREACH: case WSAENETUNREACH: case WSAETIMEDOUT: return "the server's machine does not answer";
    case WSAEMFILE: case WSAENOBUFS: return "Windows is out of sockets or buffers";
    default: return "a Winsock call failed";
    }
}

static inline const char *clpool_lookup_problem_(int problem) {
    return problem == WSAHOST_NOT_FOUND ? "there is no such host" : "cannot look up the host and port";
}

/* Winsock counts bytes in an int. */
static inline int clpool_at_most_(size_t size) { return size < 1u << 30 ? (int)size : 1 << 30; }

static inline ptrdiff_t clpool_send_some_(clpool_socket_ socket, const void *data, size_t size) {
    return send(socket, (const char *)data, clpool_at_most_(size), 0);
}

/* Shared memory goes by its name here, so no file ever comes. */
static inline void clpool_close_file_(int *file) { (void)file; }

static inline ptrdiff_t clpool_receive_some_(clpool_socket_ socket, void *into, size_t size, int *file) {
    (void)file;
    return recv(socket, (char *)into, clpool_at_most_(size), 0);
}

/* The shared memory that a server has named, or NULL. */
static inline uint8_t *clpool_map_(const char *name, int file, size_t size) {
    HANDLE mapping = OpenFileMappingA(FILE_MAP_WRITE, FALSE, name);
    void *memory = mapping ? MapViewOfFile(mapping, FILE_MAP_WRITE, 0, 0, size) : NULL;
    (void)file;
    if (mapping) CloseHandle(mapping);
    return (uint8_t *)memory;
}

static inline void clpool_unmap_(uint8_t *memory, size_t size) { (void)size, UnmapViewOfFile(memory); }

static inline int clpool_would_block_(void) { return WSAGetLastError() == WSAEWOULDBLOCK; }
static inline int clpool_connecting_(void) { return clpool_would_block_(); }
static inline void clpool_set_socket_error_(int error) { WSASetLastError(error); }

/* WSAPoll would miss a refused connection, before Windows 10 2004. */
static inline int clpool_socket_ready_(clpool_socket_ socket, int writing, int milliseconds) {
    struct timeval patience = {0, 1000L * milliseconds};
    fd_set ready, failed;
    ready.fd_count = failed.fd_count = 1;
    ready.fd_array[0] = failed.fd_array[0] = socket;
    return select(0, writing ? NULL : &ready, writing ? &ready : NULL, &failed, &patience) != 0;
}

static inline void clpool_shut_down_(clpool_socket_ socket, int both) { shutdown(socket, both ? SD_BOTH : SD_SEND); }
static inline void clpool_close_socket_(clpool_socket_ socket) { closesocket(socket); }

/* Winsock then stays loaded until the process ends. */
static inline const char *clpool_start_sockets_(void) {
    WSADATA unused;
    return WSAStartup(MAKEWORD(2, 2), &unused) ? "Winsock does not start" : NULL;
}

/* A socket that does not block, and that no child inherits. */
static inline clpool_socket_ clpool_new_socket_(int family) {
    DWORD flags = WSA_FLAG_OVERLAPPED | WSA_FLAG_NO_HANDLE_INHERIT; /* without the first, a read blocks a write */
    u_long on = 1;
    SOCKET made = WSASocketW(family, SOCK_STREAM, 0, NULL, 0, flags);
    if (made != INVALID_SOCKET) ioctlsocket(made, (long)FIONBIO, &on);
    return made;
}

/* A copy in UTF-16, to be freed; or NULL. A private server's address is in UTF-8, but `argv` is in the code page. */
static inline wchar_t *clpool_widen_(const char *text) {
    UINT page = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text, -1, NULL, 0) ? CP_UTF8 : CP_ACP;
    wchar_t *wide = (wchar_t *)calloc(strlen(text) + 1, sizeof *wide);
    if (wide) MultiByteToWideChar(page, 0, text, -1, wide, (int)strlen(text) + 1);
    return wide;
}

static inline FILE *clpool_open_for_reading_(const char *path) {
    wchar_t *wide = clpool_widen_(path);
    FILE *file = wide ? _wfopen(wide, L"rb") : NULL;
    free(wide);
    return file;
}

/* What to connect to for "unix:PATH". The path is that of a port file, "clpool 1 PORT SECRET", which a running server
 * has open for writing. */
static inline const char *clpool_resolve_path_(const char *path, struct sockaddr_storage *found, size_t *size,
                                               char secret[CLPOOL_SECRET_BYTES_ + 1]) {
    const char *no_server = "no server is listening there";
    const DWORD sharing = FILE_SHARE_READ | FILE_SHARE_DELETE;
    char line[64] = {0}, *rest;
    DWORD got;
    struct sockaddr_in *place = (struct sockaddr_in *)found;
    wchar_t *wide = clpool_widen_(path);
    if (!wide) return "out of memory";
    HANDLE file = CreateFileW(wide, GENERIC_READ, sharing, NULL, OPEN_EXISTING, 0, NULL);
    int in_use = file == INVALID_HANDLE_VALUE && GetLastError() == ERROR_SHARING_VIOLATION;
    if (in_use) file = CreateFileW(wide, GENERIC_READ, sharing | FILE_SHARE_WRITE, NULL, OPEN_EXISTING, 0, NULL);
    DWORD error = GetLastError();
    free(wide);
    if (file == INVALID_HANDLE_VALUE) return error == ERROR_ACCESS_DENIED ? "access is denied" : no_server;
    BOOL was_read = in_use && ReadFile(file, line, sizeof line - 1, &got, NULL);
    CloseHandle(file);
    if (!was_read || strncmp(line, "clpool 1 ", 9)) return no_server;
    place->sin_family = AF_INET;
    place->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    place->sin_port = htons((u_short)strtoul(line + 9, &rest, 10));
    *size = sizeof *place;
    if (strlen(rest) != 1 + CLPOOL_SECRET_BYTES_ + 1) return no_server;
    memcpy(secret, rest + 1, CLPOOL_SECRET_BYTES_);
    return NULL;
}
#else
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
#endif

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

/* ---- The GREETING, which lists the networks. ---- */

/* Reads a count, and allocates so many items. Each takes at least a word of the message, which bounds them. */
static inline void *clpool_items_(clpool_reader_ *reader, uint32_t *count, size_t size) {
    uint32_t wanted = clpool_word_(reader);
    void *items = wanted <= (size_t)(reader->end - reader->at) / 4 ? calloc((size_t)wanted + 1, size) : NULL;
    if (!items) reader->bad = 1;
    *count = items ? wanted : 0;
    return items;
}

static inline clpool_tensor *clpool_tensors_(clpool_reader_ *reader, uint32_t *count) {
    clpool_tensor *tensors = (clpool_tensor *)clpool_items_(reader, count, sizeof *tensors);
    for (uint32_t i = 0; i < *count; i++) {
        clpool_tensor *tensor = &tensors[i];
        tensor->name = clpool_text_(reader);
        uint32_t type = clpool_word_(reader);
        if (type > CLPOOL_UINT64) reader->bad = 1;
        tensor->type = reader->bad ? CLPOOL_FLOAT32 : (clpool_type)type;
        tensor->shape = (uint32_t *)clpool_items_(reader, &tensor->rank, sizeof *tensor->shape);
        tensor->elements = 1;
        for (uint32_t axis = 0; axis < tensor->rank; axis++)
            tensor->elements *= tensor->shape[axis] = clpool_word_(reader);
    }
    return tensors;
}

/* The networks' names point into the payload. Returns whether it could be read. */
static inline int clpool_decode_greeting_(clpool_client *client, const clpool_buffer_ *payload,
                                          uint32_t *max_swap_bytes) {
    clpool_reader_ reader = clpool_read_payload_(payload);
    if (clpool_word_(&reader) != CLPOOL_PROTOCOL_VERSION) return 0;
    client->max_rows = clpool_word_(&reader);
    client->max_bytes = clpool_word_(&reader);
    client->max_request_bytes = clpool_word_(&reader);
    *max_swap_bytes = clpool_word_(&reader);
    client->networks = (clpool_network *)clpool_items_(&reader, &client->network_count, sizeof *client->networks);
    for (uint32_t i = 0; i < client->network_count; i++) {
        clpool_network *network = &client->networks[i];
        network->id = clpool_word_(&reader);
        network->name = clpool_text_(&reader);
        network->description = clpool_text_(&reader);
        network->inputs = clpool_tensors_(&reader, &network->input_count);
        network->outputs = clpool_tensors_(&reader, &network->output_count);
    }
    return !reader.bad;
}

static inline void clpool_free_network_(clpool_network *network) {
    for (uint32_t i = 0; i < network->input_count; i++) free(network->inputs[i].shape);
    for (uint32_t i = 0; i < network->output_count; i++) free(network->outputs[i].shape);
    free(network->inputs);
    free(network->outputs);
}

/* ---- The JSON of calls and replies. A value is a pointer to its first character, or NULL if it is missing. ---- */

static inline const char *clpool_json_space_(const char *at) { return at + strspn(at, " \t\r\n"); }

static inline const char *clpool_json_end_(const char *at) {
    int depth = 0;
    if (!strchr("\"[{", *at)) return at + strcspn(at, ",]} \t\r\n");
    while (*at) {
        if (*at == '"')
            for (at++; *at && *at != '"'; at++) at += *at == '\\' && at[1];
        else
            depth += (*at == '[' || *at == '{') - (*at == ']' || *at == '}');
        if (*at) at++;
        if (!depth) break;
    }
    return at;
}

/* These two go through an array's items, or through an object's keys and values in turn. */
static inline const char *clpool_json_first_(const char *parent) {
    const char *at = parent && (*parent == '[' || *parent == '{') ? clpool_json_space_(parent + 1) : "";
    return strchr("]}", *at) ? NULL : at;
}

static inline const char *clpool_json_next_(const char *item) {
    const char *at = item ? clpool_json_space_(clpool_json_end_(item)) : "";
    return *at == ',' || *at == ':' ? clpool_json_space_(at + 1) : NULL;
}

static inline uint32_t clpool_json_count_(const char *parent) {
    uint32_t count = 0;
    for (const char *item = clpool_json_first_(parent); item; item = clpool_json_next_(item)) count++;
    return count;
}

static inline const char *clpool_json_member_(const char *object, const char *key) {
    size_t size = strlen(key);
    for (const char *at = clpool_json_first_(object); at; at = clpool_json_next_(clpool_json_next_(at)))
        if (*at == '"' && !strncmp(at + 1, key, size) && at[size + 1] == '"') return clpool_json_next_(at);
    return NULL;
}

static inline uint32_t clpool_json_word_(const char *value) { return value ? (uint32_t)strtoul(value, NULL, 10) : 0; }

/* Copies a string's text, or any other value as it stands, to `*room`, and moves that on. It takes at most one byte
 * more than the JSON. The server writes UTF-8, and uses \u only for control characters. */
static inline const char *clpool_json_text_(const char *value, char **room) {
    static const char escapes[] = "bfnrt", meanings[] = "\b\f\n\r\t";
    if (!value) return "";
    const char *text = *room, *end = clpool_json_end_(value);
    int quoted = *value == '"';
    for (const char *at = value + quoted; at < end - quoted; at++) {
        char next = *at;
        if (quoted && next == '\\') {
            const char *escape = strchr(escapes, next = *++at);
            if (escape) next = meanings[escape - escapes];
            if (next == 'u' && end - at > 4) {
                char digits[] = {at[3], at[4], 0};
                next = (char)strtoul(digits, NULL, 16);
                at += 4;
            }
        }
        *(*room)++ = next;
    }
    *(*room)++ = 0;
    return text;
}

/* Appends `,"key":"text"`. Returns whether there was memory for it. */
static inline int clpool_json_add_(clpool_buffer_ *json, const char *key, const char *text) {
    int fits = clpool_append_(json, ",\"", 2) && clpool_append_(json, key, strlen(key)) &&
               clpool_append_(json, "\":\"", 3);
    for (; fits && *text; text++) {
        char escape[8];
        snprintf(escape, sizeof escape, "\\u%04x", (uint8_t)*text);
        int special = (uint8_t)*text < ' ' || *text == '"' || *text == '\\';
        fits = special ? clpool_append_(json, escape, 6) : clpool_append_(json, text, 1);
    }
    return fits && clpool_append_(json, "\"", 1);
}

/* ---- The payloads of INFER and RESULT, and the same tensors in a region of an arena. ---- */

enum { CLPOOL_FRAME_ALIGNMENT_ = 8, CLPOOL_REGION_ALIGNMENT_ = 64 };

static inline size_t clpool_type_size_(clpool_type type) {
    static const uint8_t sizes[] = {4, 2, 1, 1, 1, 2, 4, 8, 2, 4, 8};
    return sizes[type];
}

static inline uint64_t clpool_input_bytes_(const clpool_request *request, uint32_t index) {
    uint64_t elements = (uint64_t)request->rows * request->network->inputs[index].elements;
    return elements * clpool_type_size_(request->inputs[index].type);
}

/* 0 if it is not wanted. */
static inline uint64_t clpool_output_bytes_(const clpool_request *request, uint32_t index) {
    const clpool_tensor *output = &request->network->outputs[index];
    if (request->wanted && !request->wanted[index]) return 0;
    return (uint64_t)request->rows * output->elements * clpool_type_size_(output->type);
}

static inline uint64_t clpool_inputs_size_(const clpool_request *request, uint64_t alignment) {
    uint64_t size = 0;
    for (uint32_t i = 0; i < request->network->input_count; i++)
        size += clpool_round_up_(clpool_input_bytes_(request, i), alignment);
    return size;
}

static inline uint64_t clpool_region_size_(const clpool_request *request) {
    uint64_t size = clpool_inputs_size_(request, CLPOOL_REGION_ALIGNMENT_);
    for (uint32_t i = 0; i < request->network->output_count; i++)
        size += clpool_round_up_(clpool_output_bytes_(request, i), CLPOOL_REGION_ALIGNMENT_);
    return size;
}

/* Of an INFER up to its first input. */
static inline size_t clpool_record_size_(const clpool_request *request) {
    size_t tensors = (size_t)request->network->input_count + request->network->output_count;
    return (size_t)clpool_round_up_(32 + tensors + (request->options ? strlen(request->options) : 0), 8);
}

/* Returns its end. */
static inline uint8_t *clpool_encode_record_(const clpool_request *request, uint8_t *start) {
    const clpool_network *network = request->network;
    size_t options = request->options ? strlen(request->options) : 0;
    uint8_t *to = clpool_put_word_(start, network->id);
    to = clpool_put_word_(to, request->rows);
    to = clpool_put_(to, &request->priority, 4);
    to = clpool_put_word_(to, 0); /* the newest version */
    to = clpool_put_(to, &request->timeout, 8);
    to = clpool_put_word_(to, 0); /* flags */
    to = clpool_put_word_(to, (uint32_t)options);
    for (uint32_t i = 0; i < network->input_count; i++)
        *to++ = (uint8_t)(network->inputs[i].type == CLPOOL_FLOAT32 ? request->inputs[i].type : 0);
    for (uint32_t i = 0; i < network->output_count; i++) *to++ = !request->wanted || request->wanted[i];
    return clpool_pad_(clpool_put_(to, request->options, options), start);
}

static inline void clpool_encode_inputs_(const clpool_request *request, uint8_t *to, uint64_t alignment) {
    for (uint32_t i = 0; i < request->network->input_count; i++) {
        size_t size = (size_t)clpool_input_bytes_(request, i), padded = (size_t)clpool_round_up_(size, alignment);
        memset(clpool_put_(to, request->inputs[i].data, size), 0, padded - size);
        to += padded;
    }
}

/* Makes the request's RESULT up to its first output, with no version yet. Returns whether there was memory for it. */
static inline int clpool_begin_result_(const clpool_request *request, clpool_buffer_ *result) {
    uint32_t count = request->network->output_count;
    uint8_t *to = clpool_grow_(result, 8 + 8 * (size_t)count);
    if (!to) return 0;
    to = clpool_put_word_(clpool_put_word_(to, 0), count);
    for (uint32_t i = 0; i < count; i++) {
        uint64_t size = clpool_output_bytes_(request, i);
        to = clpool_put_(to, &size, 8);
    }
    return 1;
}

/* Makes the whole RESULT from that beginning and the outputs in a region. Returns whether there was memory for it. */
static inline int clpool_copy_result_(const clpool_buffer_ *beginning, const uint8_t *outputs, clpool_buffer_ *result) {
    result->size = 0;
    if (!clpool_append_(result, (const char *)beginning->data, beginning->size)) return 0;
    for (size_t at = 8; at < beginning->size; at += 8) {
        uint64_t size;
        memcpy(&size, beginning->data + at, 8);
        if (!clpool_append_(result, (const char *)outputs, (size_t)clpool_round_up_(size, CLPOOL_FRAME_ALIGNMENT_)))
            return 0;
        outputs += clpool_round_up_(size, CLPOOL_REGION_ALIGNMENT_);
    }
    return 1;
}

static inline int clpool_decode_result_(clpool_reply *reply, const clpool_buffer_ *payload) {
    clpool_reader_ reader = clpool_read_payload_(payload);
    reply->version = clpool_word_(&reader);
    uint64_t count = clpool_word_(&reader), size = 8 + 8 * count;
    for (uint64_t i = 0; i < count && !reader.bad; i++) {
        size += clpool_round_up_(clpool_word_(&reader), 8);
        if (clpool_word_(&reader)) reader.bad = 1; /* the high half: no frame is that large */
    }
    if (!reader.bad && size == payload->size) reply->payload_ = payload->data;
    return reply->payload_ != NULL;
}

static inline const void *clpool_output(const clpool_reply *reply, uint32_t index) {
    uint32_t count = 0;
    uint64_t size = 0;
    if (reply->payload_) memcpy(&count, reply->payload_ + 4, 4);
    if (index >= count) return NULL;
    const uint8_t *data = reply->payload_ + 8 + 8 * (size_t)count;
    for (uint32_t i = 0; i <= index; i++) {
        data += (size + 7) / 8 * 8;
        memcpy(&size, reply->payload_ + 8 + 8 * (size_t)i, 8);
    }
    return size ? data : NULL;
}

/* ---- Arenas: the shared memory in which requests lie. ----
 *
 * An arena never changes its size. When it is full, or has long been far too large, the client asks the server for
 * another, and gives up the old one once that is empty. A request that finds no room meanwhile goes through the socket.
 */

enum { CLPOOL_BLOCK_ = 1024, CLPOOL_SMALLEST_ARENA_ = 1 << 16, CLPOOL_REVIEW_SECONDS_ = 2 };
enum { CLPOOL_HEADROOM_ = 2, CLPOOL_TOO_LARGE_ = 8 }; /* times what is in flight */

typedef struct {
    uint64_t base; /* the address of its first byte, as the server knows it */
    uint8_t *memory;
    uint8_t *used; /* a byte for each block, 0 if it is free */
    size_t size, regions;
    size_t next; /* the block after the newest region */
} clpool_arena_;

typedef struct {
    clpool_arena_ *arena; /* NULL for none */
    size_t offset, size;
} clpool_region_;

typedef struct {
    int offered;          /* by the server */
    uint32_t asking;      /* the size in a MAP that is unanswered, or 0 */
    clpool_arena_ *arena; /* where new regions go, or NULL */
    size_t bytes, peak;   /* in flight, through the socket too: now, and at most since the last review */
    double next_review, refused_until;
} clpool_allocator_;

/* NULL if it cannot be mapped. */
static inline clpool_arena_ *clpool_open_arena_(uint64_t base, size_t size, const char *name, int file) {
    clpool_arena_ *arena = (clpool_arena_ *)calloc(1, sizeof *arena + size / CLPOOL_BLOCK_);
    if (arena && (arena->memory = clpool_map_(name, file, size))) {
        arena->base = base;
        arena->size = size;
        arena->used = (uint8_t *)(arena + 1);
        return arena;
    }
    free(arena);
    return NULL;
}

static inline void clpool_close_arena_(clpool_arena_ *arena) {
    clpool_unmap_(arena->memory, arena->size);
    free(arena);
}

/* The first of `count` free blocks in a row, from block `from` on, or NULL. */
static inline uint8_t *clpool_first_fit_(const clpool_arena_ *arena, size_t from, size_t count) {
    uint8_t *at = arena->used + from, *end = arena->used + arena->size / CLPOOL_BLOCK_, *taken;
    for (; (at = (uint8_t *)memchr(at, 0, (size_t)(end - at))) && count <= (size_t)(end - at); at = taken)
        if (!(taken = (uint8_t *)memchr(at, 1, count))) return at;
    return NULL;
}

/* Next fit, so that a batch's regions lie side by side, and reach a GPU in one transfer. An empty arena starts again,
 * in memory that is still cached. The region has no arena if there is no room. */
static inline clpool_region_ clpool_allocate_(clpool_allocator_ *allocator, uint64_t size) {
    clpool_arena_ *arena = allocator->arena;
    clpool_region_ region = {NULL, 0, (size_t)clpool_round_up_(size + !size, CLPOOL_BLOCK_)};
    size_t count = region.size / CLPOOL_BLOCK_;
    if ((allocator->bytes += region.size) > allocator->peak) allocator->peak = allocator->bytes;
    if (!arena) return region;
    uint8_t *at = arena->regions ? clpool_first_fit_(arena, arena->next, count) : NULL;
    if (!at && !(at = clpool_first_fit_(arena, 0, count))) return region;
    memset(at, 1, count);
    arena->regions++;
    arena->next = (size_t)(at - arena->used) + count;
    region.arena = arena;
    region.offset = (size_t)(at - arena->used) * CLPOOL_BLOCK_;
    return region;
}

/* Returns the region's arena if that is now done with. */
static inline clpool_arena_ *clpool_free_region_(clpool_allocator_ *allocator, clpool_region_ region) {
    clpool_arena_ *arena = region.arena;
    allocator->bytes -= region.size;
    if (!arena) return NULL;
    memset(arena->used + region.offset / CLPOOL_BLOCK_, 0, region.size / CLPOOL_BLOCK_);
    return --arena->regions || arena == allocator->arena ? NULL : arena;
}

/* The size of the arena to ask for after an allocation, or 0 to keep the present one. */
static inline uint32_t clpool_wanted_size_(clpool_allocator_ *allocator, int was_full) {
    uint64_t present = allocator->arena ? allocator->arena->size : 0, needed = allocator->peak, size;
    double now = clpool_now_();
    if (!allocator->offered || allocator->asking) return 0;
    if (now < (was_full ? allocator->refused_until : allocator->next_review)) return 0;
    allocator->next_review = now + CLPOOL_REVIEW_SECONDS_;
    allocator->peak = allocator->bytes;
    if (was_full) needed = allocator->bytes > present ? allocator->bytes : present;
    size = clpool_round_up_(CLPOOL_HEADROOM_ * needed, CLPOOL_SMALLEST_ARENA_);
    if (!was_full && (CLPOOL_TOO_LARGE_ * needed >= present || size >= present)) return 0;
    return size < 1u << 31 ? (uint32_t)size : 1u << 31;
}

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

/* ---- Sending and receiving frames. The leader also ends overdue calls, and sends what is left over. ---- */

#define CLPOOL_SOCKET_KEY_ ((uint64_t)1 << 63) /* added to an id, so that it is no address */
#define CLPOOL_POLL_SECONDS_ 0.0004            /* a frame that is due within this time is polled for, to save a sleep */

/* Adds a frame to `unsent`, and returns the room for its payload. Without the memory, it ends the connection. */
static inline uint8_t *clpool_add_frame_(clpool_session_ *session, uint32_t kind, uint64_t key, size_t size) {
    clpool_header_ header = {(uint32_t)size, kind, key};
    uint8_t *to = clpool_grow_(&session->unsent, sizeof header + size);
    if (!to) clpool_end_(session, "", "out of memory");
    return to ? clpool_put_(to, &header, sizeof header) : NULL;
}

/* Sends `unsent`. If another thread is already writing, that one sends it, with whatever else has gathered.
 * Returns 0 if the server has stopped taking it, and then the next flush goes on. */
static inline int clpool_flush_(clpool_session_ *session) {
    clpool_buffer_ *sending = &session->sending;
    if (session->writing) return 1;
    session->writing = 1;
    while (session->sent < sending->size || session->unsent.size) {
        if (session->sent == sending->size) {
            clpool_buffer_ spare = *sending;
            *sending = session->unsent;
            session->unsent = spare;
            session->unsent.size = session->sent = 0;
        }
        clpool_unlock_(&session->lock);
        const char *problem = clpool_write_(session->socket, sending->data, sending->size, &session->sent);
        if (problem) clpool_shut_down_(session->socket, 0); /* the leader then reads the server's reason, or the end */
        clpool_lock_(&session->lock);
        if (problem) session->write_problem = problem, session->sent = sending->size;
        if (session->sent < sending->size) break;
    }
    session->writing = 0;
    return session->sent == sending->size;
}

static inline void clpool_retire_(clpool_session_ *session, clpool_arena_ *arena) {
    if (!arena) return;
    clpool_add_frame_(session, CLPOOL_UNMAP_, arena->base, 0);
    clpool_close_arena_(arena);
}

static inline void clpool_release_(clpool_session_ *session, clpool_call_ *call) {
    clpool_retire_(session, clpool_free_region_(&session->allocator, call->region));
    free(call->payload.data);
    free(call);
}

/* Goes on reading a frame, without the lock. Returns whether it is whole, and ends the connection if it cannot be. */
static inline int clpool_receive_frame_(clpool_session_ *session, int patience) {
    clpool_header_ *header = &session->header;
    clpool_socket_ socket = session->socket;
    int *file = &session->file;
    clpool_unlock_(&session->lock);
    double soon = clpool_now_() + CLPOOL_POLL_SECONDS_;
    while (patience && session->was_prompt && !clpool_socket_ready_(socket, 0, 0) && clpool_now_() < soon)
        clpool_yield_();
    const char *problem = clpool_read_(socket, header, sizeof *header, &session->header_read, file, patience);
    session->was_prompt = clpool_now_() < soon;
    if (!problem && session->header_read == sizeof *header) {
        clpool_buffer_ *payload = &session->payload;
        if (header->kind > CLPOOL_DONE_ || !(CLPOOL_SERVER_KINDS_ >> header->kind & 1))
            problem = "the other end is not a clpool server";
        else if (!payload->data && !clpool_grow_(payload, header->size))
            problem = "out of memory";
        else
            problem = clpool_read_(socket, payload->data, header->size, &session->payload_read, file, patience);
    }
    clpool_lock_(&session->lock);
    if (problem) clpool_end_(session, "cannot receive: ", problem);
    if (problem || session->header_read < sizeof *header || session->payload_read < header->size) return 0;
    session->header_read = session->payload_read = 0;
    return 1;
}

static inline void clpool_take_map_(clpool_session_ *session) {
    clpool_allocator_ *allocator = &session->allocator;
    clpool_reader_ reader = clpool_read_payload_(&session->payload);
    uint64_t base = session->header.id;
    uint32_t size = clpool_word_(&reader);
    clpool_arena_ *old = allocator->arena;
    clpool_arena_ *arena = base ? clpool_open_arena_(base, size, clpool_text_(&reader), session->file) : NULL;
    if (arena || (old && allocator->asking < old->size)) { /* one that is too large goes even without a successor */
        allocator->arena = arena;
        if (old && !old->regions) clpool_retire_(session, old);
    }
    allocator->asking = 0;
    if (arena) return;
    allocator->refused_until = clpool_deadline_(CLPOOL_REVIEW_SECONDS_);
    if (base) clpool_add_frame_(session, CLPOOL_UNMAP_, base, 0);
}

static inline void clpool_take_done_(clpool_session_ *session) {
    const clpool_buffer_ *payload = &session->payload;
    for (size_t at = 8; at + 8 <= payload->size; at += 8) {
        uint64_t address;
        memcpy(&address, payload->data + at, 8);
        clpool_call_ *call = clpool_claim_(session, address);
        if (call && call->abandoned) {
            clpool_release_(session, call);
        } else if (call && call->region.arena) {
            memcpy(call->payload.data, payload->data, 4); /* the version */
            clpool_deliver_(session, call, CLPOOL_DONE_);
        } else {
            if (call) clpool_expect_(session, call);
            clpool_end_(session, "", "the server answered a request that was not sent");
        }
    }
}

/* Any frame that answers one request. In an arena that is an ERROR, and a DONE is still to come. */
static inline void clpool_take_answer_(clpool_session_ *session) {
    uint32_t kind = session->header.kind;
    clpool_call_ *call = clpool_claim_(session, session->header.id);
    if (!call) {
        clpool_reader_ reader = clpool_read_payload_(&session->payload);
        clpool_word_(&reader);
        if (kind == CLPOOL_ERROR_) clpool_end_(session, "the server says: ", clpool_text_(&reader));
    } else if (call->abandoned) {
        if (call->region.arena) clpool_expect_(session, call);
        else clpool_release_(session, call);
    } else {
        clpool_buffer_ unused = call->payload;
        call->payload = session->payload;
        session->payload = unused;
        if (call->region.arena) clpool_deliver_early_(session, call, kind);
        else clpool_deliver_(session, call, kind);
    }
}

/* For the leader. With no patience it has more to send, and reads all that has come, which the server waits for. */
static inline void clpool_read_frames_(clpool_session_ *session, int patience) {
    while (clpool_receive_frame_(session, patience)) {
        if (session->header.kind == CLPOOL_DONE_) clpool_take_done_(session);
        else if (session->header.kind == CLPOOL_MAP_) clpool_take_map_(session);
        else clpool_take_answer_(session);
        clpool_free_buffer_(&session->payload);
        clpool_close_file_(&session->file);
        if (patience) break;
    }
}

/* Flushes until the deadline. It reads meanwhile, since a server whose replies are not read stops reading too. */
static inline void clpool_drain_(clpool_session_ *session, clpool_thread_ *thread, double deadline) {
    while (!clpool_flush_(session) && !*session->ended && !clpool_overdue_(deadline)) {
        if (session->leader) continue;
        session->leader = thread;
        clpool_read_frames_(session, 0);
        clpool_resign_(session);
        clpool_wake_(session);
    }
}

/* Waits for the call's answer, or with NULL for the inbox. Returns 0 if the connection ends first. */
static inline int clpool_wait_(clpool_session_ *session, clpool_thread_ *thread, clpool_call_ *call) {
    for (;;) {
        int ready = call ? call->answered : session->inbox != NULL;
        if (ready || *session->ended) {
            if (session->leader == thread) clpool_resign_(session);
            return ready;
        }
        if (session->waking.first) {
            clpool_wake_(session);
        } else if (!session->leader || session->leader == thread) {
            session->leader = thread;
            clpool_read_frames_(session, clpool_flush_(session) ? CLPOOL_TICK_MS_ : 0);
            clpool_expire_(session);
        } else {
            clpool_follow_(session, thread);
        }
    }
}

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

/* ---- Finding, adding and describing networks. ---- */

static inline const clpool_network *clpool_find(const clpool_client *client, const char *name) {
    const clpool_network *found = NULL;
    uint32_t count = client->network_count;
    for (uint32_t i = 0; i < count; i++)
        if (name ? !strcmp(name, client->networks[i].name) : count == 1) return &client->networks[i];
    clpool_client shared; /* the same session, but an error leaves the caller's client as it is */
    shared.session_ = client->session_;
    clpool_thread_ *thread = name || !count ? clpool_enter_(&shared) : NULL;
    if (!thread) return NULL;
    for (const clpool_added_ *added = shared.session_->added; added && !found; added = added->next)
        if (name ? !strcmp(name, added->network.name) : added == shared.session_->added && !added->next)
            found = &added->network;
    clpool_leave_(&shared, thread, CLPOOL_OK);
    return found;
}

static inline uint32_t clpool_find_tensor_(const clpool_tensor *tensors, uint32_t count, const char *name) {
    for (uint32_t i = 0; i < count; i++)
        if (!strcmp(tensors[i].name, name)) return i;
    return CLPOOL_NOT_FOUND;
}

static inline uint32_t clpool_find_input(const clpool_network *network, const char *name) {
    return clpool_find_tensor_(network->inputs, network->input_count, name);
}

static inline uint32_t clpool_find_output(const clpool_network *network, const char *name) {
    return clpool_find_tensor_(network->outputs, network->output_count, name);
}

/* Returns whether the list could be read. */
static inline int clpool_json_tensors_(const char *list, char **room, clpool_tensor **tensors, uint32_t *count) {
    if (!list || !(*tensors = (clpool_tensor *)calloc(clpool_json_count_(list) + 1, sizeof **tensors))) return 0;
    for (const char *item = clpool_json_first_(list); item; item = clpool_json_next_(item)) {
        clpool_tensor *tensor = &(*tensors)[(*count)++];
        const char *shape = clpool_json_member_(item, "shape");
        uint32_t type = clpool_json_word_(clpool_json_member_(item, "type"));
        tensor->shape = (uint32_t *)calloc(clpool_json_count_(shape) + 1, sizeof *tensor->shape);
        if (!tensor->shape || type > CLPOOL_UINT64) return 0;
        tensor->name = clpool_json_text_(clpool_json_member_(item, "name"), room);
        tensor->type = (clpool_type)type;
        tensor->elements = 1;
        for (const char *extent = clpool_json_first_(shape); extent; extent = clpool_json_next_(extent))
            tensor->elements *= tensor->shape[tensor->rank++] = clpool_json_word_(extent);
    }
    return 1;
}

/* Keeps the network that a reply describes, once however often it is added. NULL if the reply cannot be read. */
static inline const clpool_network *clpool_keep_network_(clpool_session_ *session, const char *reply) {
    uint32_t id = clpool_json_word_(clpool_json_member_(reply, "id"));
    for (const clpool_added_ *known = session->added; known; known = known->next)
        if (known->network.id == id) return &known->network;
    clpool_added_ *added = (clpool_added_ *)calloc(1, sizeof *added);
    if (!added) return NULL;
    clpool_network *network = &added->network;
    char *room = added->texts = (char *)malloc(strlen(reply) + 1);
    const char *inputs = clpool_json_member_(reply, "inputs"), *outputs = clpool_json_member_(reply, "outputs");
    if (!room || !clpool_json_tensors_(inputs, &room, &network->inputs, &network->input_count) ||
        !clpool_json_tensors_(outputs, &room, &network->outputs, &network->output_count)) {
        clpool_free_added_(added);
        return NULL;
    }
    network->id = id;
    network->name = clpool_json_text_(clpool_json_member_(reply, "network"), &room);
    network->description = clpool_json_text_(clpool_json_member_(reply, "description"), &room);
    added->next = session->added;
    session->added = added;
    return network;
}

static inline const char *clpool_read_file_(const char *path, clpool_buffer_ *contents) {
    char block[1 << 14];
    const char *problem = NULL;
    FILE *file = clpool_open_for_reading_(path);
    if (!file) return strerror(errno);
    for (size_t count; !problem && (count = fread(block, 1, sizeof block, file));)
        if (!clpool_append_(contents, block, count)) problem = "out of memory";
    if (ferror(file)) problem = strerror(errno);
    fclose(file);
    return problem;
}

/* The caller's options come last, without their opening brace. Returns whether there was memory for it. */
static inline int clpool_encode_add_(const clpool_source *source, const char *options, clpool_buffer_ *json) {
    const char *start = source->name ? "{\"call\":\"add\"" : "{\"call\":\"add\",\"temporary\":true";
    const char *rest = clpool_json_first_(options);
    return clpool_append_(json, start, strlen(start)) &&
           (!source->name || clpool_json_add_(json, "network", source->name)) &&
           (!source->path || clpool_json_add_(json, "label", source->path)) &&
           clpool_append_(json, rest ? "," : "}", 1) && (!rest || clpool_append_(json, rest, strlen(rest)));
}

static inline int clpool_add(clpool_client *client, const clpool_source *source, const clpool_network **network) {
    clpool_buffer_ file = {NULL, 0, 0}, json = {NULL, 0, 0};
    const char *options = clpool_json_space_(source->options ? source->options : "{}");
    double deadline = clpool_deadline_(source->timeout);
    const char *unreadable = source->path ? clpool_read_file_(source->path, &file) : NULL;
    const void *data = source->path ? file.data : source->data;
    size_t size = source->path ? file.size : source->size;
    char *reply = NULL;
    int status;
    *network = NULL;
    clpool_thread_ *thread = clpool_enter_(client);
    if (!thread)
        status = CLPOOL_CLOSED;
    else if (unreadable)
        status = clpool_fail_(client, thread, CLPOOL_BAD_NETWORK, source->path, unreadable);
    else if (*options != '{')
        status = clpool_fail_(client, thread, CLPOOL_BAD_REQUEST, "the options must be a JSON object", "");
    else if (!client->session_->max_swap_bytes)
        status = clpool_fail_(client, thread, CLPOOL_BAD_REQUEST, "the server takes no networks from its clients",
                              "start it with --allow-swap");
    else if (size > client->session_->max_swap_bytes)
        status = clpool_fail_(client, thread, CLPOOL_BAD_NETWORK, "the file is past the server's max_swap_bytes", "");
    else if (!clpool_encode_add_(source, options, &json))
        status = clpool_fail_(client, thread, CLPOOL_CLOSED, "out of memory", "");
    else
        status = clpool_call_json_(client, thread, (const char *)json.data, data, size, deadline, &reply);
    if (!status && !(*network = clpool_keep_network_(client->session_, reply)))
        status = clpool_fail_(client, thread, CLPOOL_CLOSED, "cannot read the server's reply", "");
    free(file.data);
    free(json.data);
    free(reply);
    return thread ? clpool_leave_(client, thread, status) : status;
}

/* Returns whether there was memory for it. */
static inline int clpool_decode_details_(const char *reply, clpool_details *details) {
    const char *metadata = clpool_json_member_(reply, "metadata");
    char *room = details->texts_ = (char *)malloc(strlen(reply) + 1);
    details->metadata = (clpool_entry *)calloc(clpool_json_count_(metadata) / 2 + 1, sizeof *details->metadata);
    if (!room || !details->metadata) return 0;
    details->digest = clpool_json_text_(clpool_json_member_(reply, "digest"), &room);
    details->precision = clpool_json_text_(clpool_json_member_(reply, "precision"), &room);
    details->device = clpool_json_text_(clpool_json_member_(reply, "device"), &room);
    details->version = clpool_json_word_(clpool_json_member_(reply, "version"));
    details->batch_size = clpool_json_word_(clpool_json_member_(reply, "batch_size"));
    for (const char *key = clpool_json_first_(metadata); key; key = clpool_json_next_(clpool_json_next_(key))) {
        clpool_entry *entry = &details->metadata[details->metadata_count++];
        entry->key = clpool_json_text_(key, &room);
        entry->value = clpool_json_text_(clpool_json_next_(key), &room);
    }
    return 1;
}

static inline int clpool_describe(clpool_client *client, const clpool_network *network, clpool_details *details) {
    static const char start[] = "{\"call\":\"describe\"";
    clpool_buffer_ json = {NULL, 0, 0};
    char *reply = NULL;
    memset(details, 0, sizeof *details);
    clpool_thread_ *thread = clpool_enter_(client);
    if (!thread) return CLPOOL_CLOSED;
    int fits = clpool_append_(&json, start, sizeof start - 1) &&
               (!network || clpool_json_add_(&json, "network", network->name)) && clpool_append_(&json, "}", 1);
    double deadline = clpool_deadline_(client->session_->timeout);
    int status = CLPOOL_OK;
    if (fits) status = clpool_call_json_(client, thread, (const char *)json.data, NULL, 0, deadline, &reply);
    if (!status && !(fits && clpool_decode_details_(reply, details)))
        status = clpool_fail_(client, thread, CLPOOL_CLOSED, "out of memory", "");
    free(json.data);
    free(reply);
    return clpool_leave_(client, thread, status);
}

static inline void clpool_free_details(clpool_details *details) {
    free(details->texts_);
    free(details->metadata);
    memset(details, 0, sizeof *details);
}

static inline const char *clpool_metadata(const clpool_details *details, const char *key) {
    for (uint32_t i = 0; i < details->metadata_count; i++)
        if (!strcmp(details->metadata[i].key, key)) return details->metadata[i].value;
    return NULL;
}

static inline int clpool_wait_ready(clpool_client *client) {
    char *reply;
    clpool_thread_ *thread = clpool_enter_(client);
    if (!thread) return CLPOOL_CLOSED;
    int status = clpool_call_json_(client, thread, "{\"call\":\"wait_ready\"}", NULL, 0, 0, &reply);
    free(reply);
    return clpool_leave_(client, thread, status);
}

#ifdef _WIN32
/* ---- Windows: a private server's process, with pipes as its standard input and output. ---- */

typedef struct clpool_process_ {
    HANDLE process, input, output;
} clpool_process_;

/* Appends a word in quotes, within which backslashes are special only before a quote. */
static inline int clpool_quote_(clpool_buffer_ *line, const char *word) {
    int fits = clpool_append_(line, "\"", 1);
    for (; fits && *word; word++) {
        char after = word[strspn(word, "\\")];
        if (after == '"' || !after) fits = clpool_append_(line, "\\", 1);
        fits = fits && clpool_append_(line, word, 1);
    }
    return fits && clpool_append_(line, "\" ", 2);
}

/* The child inherits those handles alone: with the engine's pipes, it would keep a GUI waiting for their end. */
static inline BOOL clpool_create_process_(wchar_t *line, HANDLE handles[3], PROCESS_INFORMATION *created) {
    uint64_t attributes[32];
    SIZE_T size = sizeof attributes;
    STARTUPINFOEXW start;
    memset(&start, 0, sizeof start);
    start.StartupInfo.cb = sizeof start;
    start.StartupInfo.dwFlags = STARTF_USESTDHANDLES;
    start.StartupInfo.hStdInput = handles[0];
    start.StartupInfo.hStdOutput = handles[1];
    start.StartupInfo.hStdError = handles[2];
    start.lpAttributeList = (LPPROC_THREAD_ATTRIBUTE_LIST)attributes;
    DWORD flags = EXTENDED_STARTUPINFO_PRESENT | CREATE_NEW_PROCESS_GROUP | (GetConsoleCP() ? 0 : CREATE_NO_WINDOW);
    return InitializeProcThreadAttributeList(start.lpAttributeList, 1, 0, &size) &&
           UpdateProcThreadAttribute(start.lpAttributeList, 0, PROC_THREAD_ATTRIBUTE_HANDLE_LIST, handles,
                                     (handles[2] ? 3 : 2) * sizeof *handles, NULL, NULL) &&
           CreateProcessW(NULL, line, NULL, NULL, TRUE, flags, NULL, NULL, &start.StartupInfo, created);
}

static inline const char *clpool_spawn_(clpool_process_ *process, const char **words) {
    clpool_buffer_ line = {NULL, 0, 0};
    HANDLE handles[] = {NULL, NULL, NULL}, self = GetCurrentProcess();
    PROCESS_INFORMATION created;
    while (*words && clpool_quote_(&line, *words)) words++;
    wchar_t *wide = *words ? NULL : clpool_widen_((const char *)line.data);
    DuplicateHandle(self, GetStdHandle(STD_ERROR_HANDLE), self, &handles[2], 0, TRUE, DUPLICATE_SAME_ACCESS);
    BOOL started = wide && CreatePipe(&handles[0], &process->input, NULL, 0) &&
                   CreatePipe(&process->output, &handles[1], NULL, 0) &&
                   SetHandleInformation(handles[0], HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT) &&
                   SetHandleInformation(handles[1], HANDLE_FLAG_INHERIT, HANDLE_FLAG_INHERIT) &&
                   clpool_create_process_(wide, handles, &created);
    DWORD error = GetLastError();
    for (int i = 0; i < 3; i++)
        if (handles[i]) CloseHandle(handles[i]);
    free(line.data);
    free(wide);
    if (started) {
        CloseHandle(created.hThread);
        process->process = created.hProcess;
        return NULL;
    }
    if (process->input) CloseHandle(process->input);
    if (process->output) CloseHandle(process->output);
    if (error == ERROR_FILE_NOT_FOUND || error == ERROR_PATH_NOT_FOUND) return "there is no such program";
    return error == ERROR_ACCESS_DENIED ? "access is denied" : "Windows cannot start it";
}

/* Reads one byte of its output, if one has come. Returns 0 at the end of the output. */
static inline int clpool_read_output_(clpool_process_ *process, char *text, size_t *size) {
    DWORD count;
    if (!PeekNamedPipe(process->output, NULL, 0, NULL, &count, NULL)) return 0;
    if (!count) clpool_pause_();
    else if (!ReadFile(process->output, text + *size, 1, &count, NULL)) return 0;
    *size += count;
    return 1;
}

static inline void clpool_end_process_(clpool_process_ *process, double grace) {
    CloseHandle(process->input);
    CloseHandle(process->output);
    if (WaitForSingleObject(process->process, (DWORD)(1000 * grace))) TerminateProcess(process->process, 1);
    CloseHandle(process->process);
}
#else
/* ---- POSIX: a private server's process. One socket is its standard input and output. ---- */

extern char **environ;

typedef struct clpool_process_ {
    pid_t id, parent;
    int socket;
} clpool_process_;

/* It gets a process group of its own, so that Ctrl-C is for this process alone. */
static inline const char *clpool_spawn_(clpool_process_ *process, const char **words) {
    posix_spawn_file_actions_t actions;
    posix_spawnattr_t attributes;
    sigset_t none;
    int ends[2];
    if (socketpair(AF_UNIX, CLPOOL_STREAM_, 0, ends)) return strerror(errno);
    clpool_set_up_socket_(ends[0]);
    fcntl(ends[1], F_SETFD, FD_CLOEXEC);
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);
    int error = posix_spawnp(&process->id, words[0], &actions, &attributes, (char *const *)(void *)words, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (error) close(ends[0]);
    process->socket = ends[0];
    process->parent = getpid();
    return error ? strerror(error) : NULL;
}

/* Reads one byte of its output, if that comes within a tick. Returns 0 at the end of the output. */
static inline int clpool_read_output_(clpool_process_ *process, char *text, size_t *size) {
    int file = -1; /* none comes */
    return !clpool_read_(process->socket, text, *size + 1, size, &file, CLPOOL_TICK_MS_);
}

static inline void clpool_end_process_(clpool_process_ *process, double grace) {
    double deadline = clpool_now_() + grace;
    int own = process->parent == getpid();
    if (own) clpool_shut_down_(process->socket, 1); /* a fork may still have it open */
    close(process->socket);
    while (own && !waitpid(process->id, NULL, WNOHANG)) {
        if (clpool_overdue_(deadline)) kill(process->id, SIGKILL);
        clpool_pause_();
    }
}
#endif

/* ---- A private server. It prints its address, and ends when its standard input does. ---- */

static inline size_t clpool_count_words_(const char *const *words) {
    size_t count = 0;
    while (words && words[count]) count++;
    return count;
}

/* To be freed; or NULL. */
static inline const char **clpool_command_line_(const char *const *command, const char *const *arguments) {
    size_t before = clpool_count_words_(command), after = clpool_count_words_(arguments);
    const char **words = (const char **)calloc(before + after + 4, sizeof *words), **to = words;
    if (!words) return NULL;
    if (!before) *to++ = "clpool";
    for (size_t i = 0; i < before; i++) *to++ = command[i];
    *to++ = "serve";
    *to++ = "--private";
    for (size_t i = 0; i < after; i++) *to++ = arguments[i];
    return words;
}

static inline const char *clpool_read_address_(clpool_server *server, double deadline) {
    char *address = server->address;
    for (size_t size = 0; !size || address[size - 1] != '\n';) {
        if (size == sizeof server->address - 1) return "it printed no address";
        if (clpool_overdue_(deadline)) return "it did not start in time";
        if (!clpool_read_output_(server->process_, address, &size)) return "it ended; see its standard error";
    }
    address[strcspn(address, "\r\n")] = 0;
    return strncmp(address, "unix:", 5) ? "it printed no address" : NULL;
}

static inline int clpool_start_server(clpool_server *server, const clpool_server_options *options) {
    static const clpool_server_options defaults = {NULL, NULL, 0};
    if (!options) options = &defaults;
    double deadline = clpool_deadline_(options->timeout);
    const char **words = clpool_command_line_(options->command, options->arguments);
    memset(server, 0, sizeof *server);
    server->process_ = (clpool_process_ *)calloc(1, sizeof *server->process_);
    const char *problem = words && server->process_ ? clpool_spawn_(server->process_, words) : "out of memory";
    if (!problem && (problem = clpool_read_address_(server, deadline)))
        clpool_end_process_(server->process_, clpool_overdue_(deadline) ? 0 : 5);
    if (problem) {
        free(server->process_);
        memset(server, 0, sizeof *server);
        const char *program = words ? *words : "";
        snprintf(server->error, sizeof server->error, "cannot start the server %.300s: %.100s", program, problem);
    }
    free((void *)words);
    return clpool_dial_status_(problem, deadline);
}

static inline void clpool_stop_server(clpool_server *server) {
    if (server->process_) clpool_end_process_(server->process_, 5);
    free(server->process_);
    memset(server, 0, sizeof *server);
}

#endif
