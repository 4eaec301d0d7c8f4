/* A client of `clpool serve` for C99 and C++, on little-endian Linux, macOS and Windows. MIT licence.
 *
 * Include it anywhere; there is nothing to link. In strict ISO mode, define _POSIX_C_SOURCE as 200809L first.
 * On Windows, include it before windows.h, and with MinGW link with -lws2_32.
 *
 * Calls block. Any number of threads may share a client, or each may have its own; the server batches them together
 * either way. Only clpool_connect and clpool_close must not overlap with other calls on the same client.
 * Every function that returns an int returns a clpool_status, and clpool_error gives the message.
 *
 * On Linux, requests to a "unix:" address go through shared memory if the server offers it.
 * There is no TLS, and no reconnection: after CLPOOL_CLOSED, call clpool_close and clpool_connect again.
 */
#ifndef CLPOOL_H
#define CLPOOL_H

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
#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>
#endif
#ifdef __linux__
#include <poll.h>
#include <semaphore.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#endif

#define CLPOOL_PROTOCOL_VERSION 1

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
    double timeout;      /* in seconds; 0 for none */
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
    /* The window. With more positions, or bytes of inputs and outputs, unanswered, clpool_send may block for ever. */
    uint32_t max_rows, max_bytes;
    uint32_t max_request_bytes;
    char error[512]; /* the last message of any thread. Where threads share the client, use clpool_error */
    struct clpool_session_ *session_;
} clpool_client;

/* `address` is "unix:PATH" or "tcp://HOST:PORT". With NULL for `token`, $CLPOOL_TOKEN is used if it is set.
 * Call clpool_close afterwards, whether or not this succeeds. */
static inline int clpool_connect(clpool_client *client, const char *address, const char *token);

/* Frees everything, the networks too. The server cancels what is unanswered. */
static inline void clpool_close(clpool_client *client);

/* The message of the calling thread's last failure on this client. */
static inline const char *clpool_error(clpool_client *client);

/* The network of that name, or with NULL the only one. NULL if there is no such network. */
static inline const clpool_network *clpool_find(const clpool_client *client, const char *name);

/* Waits until the server has built its fastest kernels. It answers requests before that too, more slowly. */
static inline int clpool_wait_ready(clpool_client *client);

/* Sends a request and waits for its reply. */
static inline int clpool_forward(clpool_client *client, const clpool_request *request, clpool_reply *reply);

/* Sends a request whose reply clpool_receive will give, and sets its id. The inputs may be reused at once. */
static inline int clpool_send(clpool_client *client, const clpool_request *request, uint64_t *id);

/* Waits for the next reply to any thread's clpool_send, and returns that request's status. */
static inline int clpool_receive(clpool_client *client, clpool_reply *reply);

/* The request still gets exactly one reply: CLPOOL_BAD_REQUEST, or its result if that was already on its way. */
static inline int clpool_cancel(clpool_client *client, uint64_t id);

/* Output `index` of a reply, in C order and aligned for its type. NULL if it was not asked for. */
static inline const void *clpool_output(const clpool_reply *reply, uint32_t index);

/* The rest is the implementation. Names that end in an underscore may change. docs/protocol.md has the formats. */

/* ---- The operating system's locks and sockets. A function that returns text returns why it failed, or NULL. ---- */

#ifdef _WIN32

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

static inline const char *clpool_write_all_(clpool_socket_ socket, const uint8_t *data, size_t size) {
    for (size_t sent = 0; sent < size;) {
        int count = send(socket, (const char *)data + sent, clpool_at_most_(size - sent), 0);
        if (count < 0) return clpool_socket_problem_();
        sent += (size_t)count;
    }
    return NULL;
}

static inline const char *clpool_read_all_(clpool_socket_ socket, void *into, size_t size) {
    for (size_t got = 0; got < size;) {
        int count = recv(socket, (char *)into + got, clpool_at_most_(size - got), 0);
        if (count <= 0) return count ? clpool_socket_problem_() : "the server closed the connection";
        got += (size_t)count;
    }
    return NULL;
}

static inline void clpool_shut_down_(clpool_socket_ socket, int both) { shutdown(socket, both ? SD_BOTH : SD_SEND); }
static inline void clpool_close_socket_(clpool_socket_ socket) { closesocket(socket); }

/* Winsock then stays loaded until the process ends. */
static inline const char *clpool_start_sockets_(void) {
    WSADATA unused;
    return WSAStartup(MAKEWORD(2, 2), &unused) ? "Winsock does not start" : NULL;
}

static inline const char *clpool_dial_(const struct sockaddr *place, size_t size, clpool_socket_ *connected) {
    DWORD flags = WSA_FLAG_OVERLAPPED | WSA_FLAG_NO_HANDLE_INHERIT; /* without the first, a read blocks a write */
    BOOL on = TRUE;
    SOCKET made = WSASocketW(place->sa_family, SOCK_STREAM, 0, NULL, 0, flags);
    if (made == INVALID_SOCKET) return clpool_socket_problem_();
    if (connect(made, place, (int)size)) {
        const char *problem = clpool_socket_problem_();
        closesocket(made);
        return problem;
    }
    setsockopt(made, IPPROTO_TCP, TCP_NODELAY, (const char *)&on, sizeof on);
    *connected = made;
    return NULL;
}

static inline HANDLE clpool_open_file_(const char *path, DWORD sharing) {
    return CreateFileA(path, GENERIC_READ, FILE_SHARE_READ | FILE_SHARE_DELETE | sharing, NULL, OPEN_EXISTING, 0, NULL);
}

/* The path is that of a port file: "clpool 1 PORT SECRET". A running server has it open for writing. */
static inline const char *clpool_dial_path_(const char *path, clpool_socket_ *connected) {
    enum { SECRET_BYTES = 32 };
    const char *no_server = "no server is listening there";
    char line[64] = {0}, *rest;
    DWORD size;
    struct sockaddr_in place;
    HANDLE file = clpool_open_file_(path, 0);
    if (file != INVALID_HANDLE_VALUE) {
        CloseHandle(file);
        return no_server;
    }
    if (GetLastError() == ERROR_SHARING_VIOLATION) file = clpool_open_file_(path, FILE_SHARE_WRITE);
    if (file == INVALID_HANDLE_VALUE) return GetLastError() == ERROR_ACCESS_DENIED ? "access is denied" : no_server;
    BOOL was_read = ReadFile(file, line, sizeof line - 1, &size, NULL);
    CloseHandle(file);
    if (!was_read || strncmp(line, "clpool 1 ", 9)) return no_server;
    memset(&place, 0, sizeof place);
    place.sin_family = AF_INET;
    place.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    place.sin_port = htons((u_short)strtoul(line + 9, &rest, 10));
    if (strlen(rest) != 1 + SECRET_BYTES + 1) return no_server;
    const char *problem = clpool_dial_((struct sockaddr *)&place, sizeof place, connected);
    return problem ? problem : clpool_write_all_(*connected, (const uint8_t *)rest + 1, SECRET_BYTES);
}

#else

typedef int clpool_socket_;
#define CLPOOL_NO_SOCKET_ (-1)

#ifdef MSG_NOSIGNAL
#define CLPOOL_SEND_FLAGS_ MSG_NOSIGNAL
#else
#define CLPOOL_SEND_FLAGS_ 0 /* older releases of macOS, which have SO_NOSIGPIPE */
#endif

typedef pthread_mutex_t clpool_mutex_;

static inline void clpool_mutex_init_(clpool_mutex_ *mutex) { pthread_mutex_init(mutex, NULL); }
static inline void clpool_mutex_free_(clpool_mutex_ *mutex) { pthread_mutex_destroy(mutex); }
static inline void clpool_lock_(clpool_mutex_ *mutex) { pthread_mutex_lock(mutex); }
static inline void clpool_unlock_(clpool_mutex_ *mutex) { pthread_mutex_unlock(mutex); }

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

static inline uintptr_t clpool_thread_id_(void) { return (uintptr_t)pthread_self(); }

/* A thread may be reading on behalf of others, so pthread_cancel takes effect only between calls. */
static inline int clpool_defer_cancellation_(void) {
    int state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &state);
    return state;
}

static inline void clpool_restore_cancellation_(int state) { pthread_setcancelstate(state, &state); }

static inline const char *clpool_write_all_(clpool_socket_ socket, const uint8_t *data, size_t size) {
    for (size_t sent = 0; sent < size;) {
        ssize_t count = send(socket, data + sent, size - sent, CLPOOL_SEND_FLAGS_);
        if (count < 0 && errno != EINTR) return strerror(errno);
        if (count > 0) sent += (size_t)count;
    }
    return NULL;
}

static inline const char *clpool_read_all_(clpool_socket_ socket, void *into, size_t size) {
    for (size_t got = 0; got < size;) {
        ssize_t count = recv(socket, (uint8_t *)into + got, size - got, 0);
        if (count == 0) return "the server closed the connection";
        if (count < 0 && errno != EINTR) return strerror(errno);
        if (count > 0) got += (size_t)count;
    }
    return NULL;
}

static inline void clpool_shut_down_(clpool_socket_ socket, int both) { shutdown(socket, both ? SHUT_RDWR : SHUT_WR); }
static inline void clpool_close_socket_(clpool_socket_ socket) { close(socket); }
static inline const char *clpool_start_sockets_(void) { return NULL; }
static inline const char *clpool_lookup_problem_(int problem) { return gai_strerror(problem); }

static inline const char *clpool_dial_(const struct sockaddr *place, size_t size, clpool_socket_ *connected) {
    int made = socket(place->sa_family, SOCK_STREAM, 0), on = 1;
    if (made < 0) return strerror(errno);
#ifdef SO_NOSIGPIPE
    setsockopt(made, SOL_SOCKET, SO_NOSIGPIPE, &on, sizeof on);
#endif
    if (fcntl(made, F_SETFD, FD_CLOEXEC) || connect(made, place, (socklen_t)size)) {
        const char *problem = strerror(errno);
        close(made);
        return problem;
    }
    if (place->sa_family != AF_UNIX) setsockopt(made, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    *connected = made;
    return NULL;
}

static inline const char *clpool_dial_path_(const char *path, clpool_socket_ *connected) {
    struct sockaddr_un place;
    if (strlen(path) >= sizeof place.sun_path) return "the path is too long for a socket";
    memset(&place, 0, sizeof place);
    place.sun_family = AF_UNIX;
    strcpy(place.sun_path, path);
    return clpool_dial_((struct sockaddr *)&place, sizeof place, connected);
}

#endif

/* Sets `connected` on success, and `why` on failure. */
static inline int clpool_open_(const char *address, clpool_socket_ *connected, const char **why) {
    struct addrinfo hints, *found;
    char host[256];
    const char *colon = strrchr(address, ':');
    if ((*why = clpool_start_sockets_())) return CLPOOL_CLOSED;
    if (!strncmp(address, "unix:", 5))
        return (*why = clpool_dial_path_(address + 5, connected)) ? CLPOOL_CLOSED : CLPOOL_OK;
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
        if (!(*why = clpool_dial_(each->ai_addr, each->ai_addrlen, connected))) break;
    freeaddrinfo(found);
    return *why ? CLPOOL_CLOSED : CLPOOL_OK;
}

/* ---- Encoding and decoding. ---- */

enum {
    CLPOOL_HELLO_ = 1, CLPOOL_GREETING_, CLPOOL_INFER_, CLPOOL_RESULT_,
    CLPOOL_ERROR_, CLPOOL_CANCEL_, CLPOOL_CALL_, CLPOOL_REPLY_
};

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

static inline size_t clpool_type_size_(clpool_type type) {
    static const uint8_t sizes[] = {4, 2, 1, 1, 1, 2, 4, 8, 2, 4, 8};
    return sizes[type];
}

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

static inline uint64_t clpool_infer_size_(const clpool_request *request) {
    const clpool_network *network = request->network;
    uint64_t options = request->options ? strlen(request->options) : 0;
    uint64_t size = clpool_round_up_(32 + options + network->input_count + network->output_count, 8);
    for (uint32_t i = 0; i < network->input_count; i++) {
        uint64_t position = network->inputs[i].elements * clpool_type_size_(request->inputs[i].type);
        size += clpool_round_up_(request->rows * position, 8);
    }
    return size;
}

static inline uint64_t clpool_result_size_(const clpool_request *request) {
    const clpool_network *network = request->network;
    uint64_t size = 8 + 8 * (uint64_t)network->output_count;
    for (uint32_t i = 0; i < network->output_count; i++) {
        uint64_t position = network->outputs[i].elements * clpool_type_size_(network->outputs[i].type);
        if (!request->wanted || request->wanted[i]) size += clpool_round_up_(request->rows * position, 8);
    }
    return size;
}

static inline void clpool_encode_infer_(const clpool_request *request, uint8_t *start) {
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
    to = clpool_pad_(clpool_put_(to, request->options, options), start);
    for (uint32_t i = 0; i < network->input_count; i++) {
        const clpool_input *input = &request->inputs[i];
        to = clpool_put_(to, input->data, request->rows * network->inputs[i].elements * clpool_type_size_(input->type));
        to = clpool_pad_(to, start);
    }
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
static inline int clpool_decode_greeting_(clpool_client *client, const clpool_buffer_ *payload) {
    clpool_reader_ reader = clpool_read_payload_(payload);
    if (clpool_word_(&reader) != CLPOOL_PROTOCOL_VERSION) return 0;
    client->max_rows = clpool_word_(&reader);
    client->max_bytes = clpool_word_(&reader);
    client->max_request_bytes = clpool_word_(&reader);
    clpool_word_(&reader); /* max_swap_bytes */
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

/* ---- Channels: threads that share a socket, with no thread of the library's own. ----
 *
 * This is the leader/followers pattern. One waiting thread, the leader, reads for all, and the others sleep. The
 * threads of a batch wake each other along a tree, since waking hundreds from one thread would take milliseconds.
 *
 * One lock guards a session and its channels. The functions here are called with it held, and release it for I/O.
 */

enum { CLPOOL_BUCKETS_ = 251, CLPOOL_SIZE_CLASSES_ = 33, CLPOOL_DECLINED_ = 1, CLPOOL_FAN_OUT_ = 3 };

/* A request, from when it is sent until its reply is taken. */
typedef struct clpool_call_ {
    struct clpool_call_ *next;       /* in a channel's `pending`, a session's `inbox` or a segment's `unused` */
    struct clpool_session_ *session; /* NULL if its client has closed */
    struct clpool_thread_ *thread;   /* the one that waits for it; NULL for clpool_send */
    uint64_t id;
    uint64_t key; /* by which the server answers: its id on a socket, or its offset in shared memory */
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
    void (*read)(struct clpool_channel_ *channel, int interruptible);
    clpool_call_ *pending[CLPOOL_BUCKETS_];
    clpool_thread_ *leader;
    clpool_queue_ followers, waking;
    clpool_buffer_ unsent, sending;
    int writing;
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
    long process, users;
} clpool_segment_;

typedef struct clpool_session_ {
    clpool_channel_ channel;  /* the socket. Its lock is the segment's, if there is one */
    clpool_mutex_ own_lock;
    clpool_segment_ *segment; /* or NULL */
    uint64_t last_id;
    clpool_call_ *inbox, *inbox_last; /* answered, for clpool_receive */
    clpool_thread_ *receivers;
    clpool_thread_ *threads[CLPOOL_BUCKETS_];
    clpool_buffer_ greeting;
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

/* Sends `unsent`. If another thread is already writing, that one sends it, with whatever else has gathered. */
static inline void clpool_flush_(clpool_channel_ *channel) {
    if (channel->writing) return;
    channel->writing = 1;
    while (channel->unsent.size) {
        clpool_buffer_ bytes = channel->unsent;
        channel->unsent = channel->sending;
        channel->unsent.size = 0;
        channel->sending = bytes;
        clpool_unlock_(channel->lock);
        const char *problem = clpool_write_all_(channel->socket, bytes.data, bytes.size);
        if (problem) clpool_shut_down_(channel->socket, 0); /* the leader then reads the server's reason, or the end */
        clpool_lock_(channel->lock);
        if (problem) channel->write_problem = problem;
    }
    channel->writing = 0;
}

/* Waits for the call's answer, or with NULL for the session's inbox. Returns 0 if the channel ends first. */
static inline int clpool_wait_(clpool_channel_ *channel, clpool_session_ *session, clpool_thread_ *thread,
                               clpool_call_ *call) {
    for (;;) {
        int ready = call ? call->answered : session->inbox != NULL;
        if (ready || *channel->ended) {
            if (channel->leader == thread) clpool_mark_runnable_(channel, channel->leader = channel->followers.first);
            return ready;
        }
        if (channel->waking.first) {
            clpool_wake_(channel);
        } else if (!channel->leader || channel->leader == thread) {
            channel->leader = thread;
            channel->read(channel, !call);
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
    if (channel->socket != CLPOOL_NO_SOCKET_) clpool_close_socket_(channel->socket);
}

/* ---- The socket transport. ---- */

static inline const char *clpool_receive_payload_(clpool_socket_ socket, const clpool_header_ *header,
                                                  clpool_buffer_ *payload) {
    uint32_t kind = header->kind;
    if (kind != CLPOOL_GREETING_ && kind != CLPOOL_RESULT_ && kind != CLPOOL_ERROR_ && kind != CLPOOL_REPLY_)
        return "the other end is not a clpool server";
    if (!clpool_grow_(payload, header->size)) return "out of memory";
    return clpool_read_all_(socket, payload->data, header->size);
}

static inline void clpool_read_frame_(clpool_channel_ *channel, int interruptible) {
    clpool_header_ header;
    clpool_buffer_ payload = {NULL, 0, 0};
    clpool_call_ *call;
    (void)interruptible; /* without shared memory, only the leader adds to the inbox */
    clpool_unlock_(channel->lock);
    const char *problem = clpool_read_all_(channel->socket, &header, sizeof header);
    if (!problem) problem = clpool_receive_payload_(channel->socket, &header, &payload);
    clpool_lock_(channel->lock);
    if (problem) {
        clpool_end_(channel, "cannot receive: ", problem);
    } else if ((call = clpool_claim_(channel, header.id))) {
        call->kind = header.kind;
        call->payload = payload;
        clpool_deliver_(channel, call);
        return;
    } else if (header.kind == CLPOOL_ERROR_) {
        clpool_reader_ reader = clpool_read_payload_(&payload);
        clpool_word_(&reader);
        clpool_end_(channel, "the server says: ", clpool_text_(&reader));
    }
    free(payload.data);
}

/* Adds a frame to `unsent`, and returns the room for its payload. NULL if there is no memory. */
static inline uint8_t *clpool_add_frame_(clpool_channel_ *channel, uint32_t kind, uint64_t id, size_t size) {
    clpool_header_ header = {(uint32_t)size, kind, id};
    uint8_t *to = clpool_grow_(&channel->unsent, sizeof header + size);
    return to ? clpool_put_(to, &header, sizeof header) : NULL;
}

/* Adds a frame that will be answered, as `*call`. */
static inline uint8_t *clpool_add_call_(clpool_session_ *session, clpool_thread_ *thread, uint32_t kind, uint64_t id,
                                        size_t size, clpool_call_ **call) {
    clpool_call_ *made = (clpool_call_ *)calloc(1, sizeof *made);
    uint8_t *to = made ? clpool_add_frame_(&session->channel, kind, id, size) : NULL;
    if (!to) {
        free(made);
        return NULL;
    }
    made->session = session;
    made->thread = thread;
    made->id = made->key = id;
    clpool_expect_(&session->channel, *call = made);
    return to;
}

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

static inline void clpool_read_notices_(clpool_channel_ *doorbell, int interruptible) {
    clpool_segment_ *segment = (clpool_segment_ *)doorbell;
    struct pollfd files[] = {{doorbell->socket, POLLIN, 0}, {segment->interrupt, POLLIN, 0}};
    uint8_t *bytes = (uint8_t *)segment->notices;
    size_t size = segment->notice_bytes;
    const char *problem = NULL;
    eventfd_t interrupts;
    clpool_unlock_(doorbell->lock);
    if (interruptible && poll(files, 2, -1) > 0 && files[1].revents) eventfd_read(segment->interrupt, &interrupts);
    if (!interruptible || files[0].revents) {
        ssize_t count = recv(doorbell->socket, bytes + size, sizeof segment->notices - size, 0);
        if (count > 0) size += (size_t)count;
        if (count == 0) problem = "the server closed the connection";
        if (count < 0 && errno != EINTR) problem = strerror(errno);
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
    if (segment->memory != MAP_FAILED && segment->interrupt >= 0 && !fcntl(files[1], F_SETFL, 0)) return segment;
    clpool_free_segment_(segment);
    return NULL;
}

/* Asks the server for a segment, whose files come with the first byte of the reply. NULL if there is none. */
static inline clpool_segment_ *clpool_request_segment_(clpool_channel_ *channel) {
    static const char json[] = "{\"call\":\"share_memory\"}";
    union {
        size_t alignment;
        char bytes[CMSG_SPACE(2 * sizeof(int))];
    } control;
    clpool_header_ header;
    clpool_buffer_ payload = {NULL, 0, 0};
    struct iovec first_byte = {&header, 1};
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
    while ((count = recvmsg(channel->socket, &message, MSG_CMSG_CLOEXEC)) < 0 && errno == EINTR) continue;
    struct cmsghdr *rights = count > 0 ? CMSG_FIRSTHDR(&message) : NULL;
    if (rights && rights->cmsg_type == SCM_RIGHTS) memcpy(files, CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
    const char *problem = count > 0 ? NULL : "the server closed the connection";
    if (!problem) problem = clpool_read_all_(channel->socket, (uint8_t *)&header + 1, sizeof header - 1);
    if (!problem) problem = clpool_receive_payload_(channel->socket, &header, &payload);
    if (problem) clpool_end_(channel, "cannot receive: ", problem);
    const char *size = problem || files[1] < 0 ? NULL : strstr((const char *)payload.data, "\"size\":");
    clpool_segment_ *segment = size ? clpool_map_segment_(files, strtoull(size + 7, NULL, 10)) : NULL;
    for (int i = 0; i < 2; i++)
        if (!size && files[i] >= 0) close(files[i]);
    free(payload.data);
    return segment;
}

/* This process's segment of that server, as one more user. If there is none, `fresh` becomes it. */
static inline clpool_segment_ *clpool_join_segment_(const char *server, clpool_segment_ *fresh) {
    static clpool_registry_ registry = {PTHREAD_MUTEX_INITIALIZER, NULL};
    clpool_segment_ *segment;
    clpool_lock_(&registry.lock);
    for (segment = registry.segments; segment; segment = segment->next) {
        if (segment->process != getpid() || strncmp(segment->server, server, sizeof segment->server - 1)) continue;
        clpool_lock_(&segment->lock);
        int usable = !*segment->doorbell.ended;
        clpool_unlock_(&segment->lock);
        if (usable) break;
    }
    if (!segment && (segment = fresh)) {
        snprintf(fresh->server, sizeof fresh->server, "%s", server);
        fresh->process = getpid();
        fresh->registry = &registry;
        fresh->next = registry.segments;
        registry.segments = fresh;
    }
    if (segment) segment->users++;
    clpool_unlock_(&registry.lock);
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

/* After a fork the segment is still the parent's, so the child goes on with the socket alone. */
static inline void clpool_check_fork_(clpool_session_ *session) {
    if (!session->segment || session->segment->process == getpid()) return;
    session->segment = NULL;
    session->inbox = NULL;
    session->channel.lock = &session->own_lock;
}

#else

static inline void clpool_interrupt_(clpool_segment_ *segment) { (void)segment; }
static inline void clpool_leave_segment_(clpool_segment_ *segment) { (void)segment; }
static inline void clpool_check_fork_(clpool_session_ *session) { (void)session; }

#endif

/* ---- Requests, over either transport. ---- */

/* `thread` may be NULL. */
static inline int clpool_fail_(clpool_client *client, clpool_thread_ *thread, int status, const char *what,
                               const char *why) {
    snprintf(client->error, sizeof client->error, "%.300s%s%.200s", what, *why ? ": " : "", why);
    if (thread) memcpy(thread->error, client->error, sizeof thread->error);
    return status;
}

/* Takes the lock, and returns the calling thread's record. On failure it returns NULL, without the lock. */
static inline clpool_thread_ *clpool_enter_(clpool_client *client) {
    clpool_session_ *session = client->session_;
    uintptr_t id = clpool_thread_id_();
    if (!session) {
        clpool_fail_(client, NULL, CLPOOL_CLOSED, "not connected", "");
        return NULL;
    }
    clpool_check_fork_(session);
    clpool_lock_(session->channel.lock);
    clpool_thread_ **place = &session->threads[id % CLPOOL_BUCKETS_];
    while (*place && (*place)->id != id) place = &(*place)->next_in_bucket;
    if (!*place && (*place = (clpool_thread_ *)calloc(1, sizeof **place))) {
        (*place)->id = id;
        clpool_event_init_(&(*place)->woken);
    }
    if (!*place) {
        clpool_fail_(client, NULL, CLPOOL_CLOSED, "out of memory", "");
        clpool_unlock_(session->channel.lock);
        return NULL;
    }
    (*place)->cancel_state = clpool_defer_cancellation_();
    return *place;
}

static inline int clpool_leave_(clpool_client *client, clpool_thread_ *thread, int status) {
    clpool_unlock_(client->session_->channel.lock);
    clpool_restore_cancellation_(thread->cancel_state);
    return status;
}

/* Waits for an answer to `call`, which may be NULL for want of memory. On failure it releases the call. */
static inline int clpool_complete_(clpool_client *client, clpool_thread_ *thread, clpool_call_ *call) {
    clpool_session_ *session = client->session_;
    if (!call) return clpool_fail_(client, thread, CLPOOL_CLOSED, "out of memory", "");
    clpool_channel_ *channel = call->size_class ? &session->segment->doorbell : &session->channel;
    if (clpool_await_(channel, call)) return CLPOOL_OK;
    clpool_release_(session->segment, call);
    return clpool_fail_(client, thread, CLPOOL_CLOSED, channel->ended, "");
}

/* Moves an answered call's reply to `thread->payload`, and releases the call. Returns the reply's status. */
static inline int clpool_take_(clpool_client *client, clpool_thread_ *thread, clpool_call_ *call, uint32_t expected) {
    uint32_t kind = call->kind;
    if (call->size_class) {
        kind = clpool_copy_reply_(client->session_->segment, call, &thread->payload);
    } else {
        clpool_buffer_ last = thread->payload;
        thread->payload = call->payload;
        call->payload = last;
    }
    clpool_release_(client->session_->segment, call);
    if (kind == expected) return CLPOOL_OK;
    if (kind != CLPOOL_ERROR_) return clpool_fail_(client, thread, CLPOOL_CLOSED, "cannot read the server's reply", "");
    clpool_reader_ reader = clpool_read_payload_(&thread->payload);
    int status = (int)clpool_word_(&reader);
    snprintf(thread->error, sizeof thread->error, "the server says: %.400s", clpool_text_(&reader));
    memcpy(client->error, thread->error, sizeof client->error);
    return status > 0 ? status : CLPOOL_CLOSED;
}

/* Fills in the reply from an answered INFER. One that was declined in shared memory first goes by the socket. */
static inline int clpool_finish_(clpool_client *client, clpool_thread_ *thread, clpool_call_ *call,
                                 clpool_reply *reply) {
    clpool_session_ *session = client->session_;
    int status;
    if (!call->kind) {
        clpool_call_ *again = NULL;
        uint8_t *to = clpool_add_call_(session, thread, CLPOOL_INFER_, call->id, call->size, &again);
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
    uint8_t *to = clpool_add_call_(session, thread, CLPOOL_INFER_, id, (size_t)size, call);
    if (!to) return clpool_fail_(client, thread, CLPOOL_CLOSED, "out of memory", "");
    clpool_encode_infer_(request, to);
    return CLPOOL_OK;
}

/* Sends a HELLO or a CALL, which is `prefix` and then `text`, and waits for the reply. */
static inline int clpool_exchange_(clpool_client *client, clpool_thread_ *thread, uint32_t kind, const void *prefix,
                                   size_t prefix_size, const char *text) {
    clpool_call_ *call = NULL;
    /* A thread has one CALL at a time, and requests count up from 1, so this id is free. */
    uint64_t id = kind == CLPOOL_HELLO_ ? 0 : UINT64_MAX - thread->id;
    uint8_t *to = clpool_add_call_(client->session_, thread, kind, id, prefix_size + strlen(text), &call);
    if (to) clpool_put_(clpool_put_(to, prefix, prefix_size), text, strlen(text));
    int status = clpool_complete_(client, thread, call);
    return status ? status : clpool_take_(client, thread, call, kind + 1);
}

static inline int clpool_call_json_(clpool_client *client, clpool_thread_ *thread, const char *json) {
    uint32_t size = (uint32_t)strlen(json);
    return clpool_exchange_(client, thread, CLPOOL_CALL_, &size, sizeof size, json);
}

/* NULL if the server does not offer shared memory. An older one refuses the call. */
static inline clpool_segment_ *clpool_share_memory_(clpool_client *client, clpool_thread_ *thread) {
#ifdef __linux__
    const char *json = "{\"call\":\"negotiate\",\"features\":[\"shared_memory\",\"single_greeting\"]}";
    if (clpool_call_json_(client, thread, json)) return NULL;
    const char *offer = (const char *)thread->payload.data; /* it names the server */
    if (!strstr(offer, "\"shared_memory\"")) return NULL;
    clpool_segment_ *segment = clpool_join_segment_(offer, NULL);
    return segment ? segment : clpool_join_segment_(offer, clpool_request_segment_(&client->session_->channel));
#else
    (void)client, (void)thread;
    return NULL;
#endif
}

static inline int clpool_greet_(clpool_client *client, clpool_thread_ *thread, const char *address, const char *token) {
    static const uint8_t hello[] = {'C', 'L', 'P', 'L', CLPOOL_PROTOCOL_VERSION, 0, 0, 0};
    clpool_session_ *session = client->session_;
    const char *why = "";
    int status = clpool_open_(address, &session->channel.socket, &why);
    if (status) return clpool_fail_(client, thread, status, address, why);
    if ((status = clpool_exchange_(client, thread, CLPOOL_HELLO_, hello, sizeof hello, token))) return status;
    session->greeting = thread->payload;
    memset(&thread->payload, 0, sizeof thread->payload);
    if (!clpool_decode_greeting_(client, &session->greeting))
        return clpool_fail_(client, thread, CLPOOL_CLOSED, "cannot read the server's greeting", "");
    if (!strncmp(address, "unix:", 5)) session->segment = clpool_share_memory_(client, thread);
    *client->error = *thread->error = 0;
    return CLPOOL_OK;
}

/* ---- The interface. ---- */

static inline int clpool_connect(clpool_client *client, const char *address, const char *token) {
    clpool_session_ *session = (clpool_session_ *)calloc(1, sizeof *session);
    memset(client, 0, sizeof *client);
    if (!session) return clpool_fail_(client, NULL, CLPOOL_CLOSED, "out of memory", "");
    if (!token && !(token = getenv("CLPOOL_TOKEN"))) token = "";
    clpool_mutex_init_(&session->own_lock);
    session->channel.socket = CLPOOL_NO_SOCKET_;
    session->channel.lock = &session->own_lock;
    session->channel.read = clpool_read_frame_;
    client->session_ = session;
    clpool_thread_ *thread = clpool_enter_(client);
    if (!thread) return CLPOOL_CLOSED;
    int status = clpool_greet_(client, thread, address, token);
    if (status) clpool_end_(&session->channel, "", "not connected");
    clpool_leave_(client, thread, status);
    if (session->segment) session->channel.lock = &session->segment->lock;
    return status;
}

static inline void clpool_close_session_(clpool_session_ *session) {
    int cancel_state = clpool_defer_cancellation_();
    clpool_check_fork_(session);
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
    free(session->greeting.data);
    free(session);
    clpool_restore_cancellation_(cancel_state);
}

static inline void clpool_close(clpool_client *client) {
    for (uint32_t i = 0; i < client->network_count; i++) {
        clpool_network *network = &client->networks[i];
        for (uint32_t j = 0; j < network->input_count; j++) free(network->inputs[j].shape);
        for (uint32_t j = 0; j < network->output_count; j++) free(network->outputs[j].shape);
        free(network->inputs);
        free(network->outputs);
    }
    free(client->networks);
    if (client->session_) clpool_close_session_(client->session_);
    memset(client, 0, sizeof *client);
}

static inline const char *clpool_error(clpool_client *client) {
    clpool_thread_ *thread = client->session_ ? clpool_enter_(client) : NULL;
    if (thread) clpool_leave_(client, thread, CLPOOL_OK);
    return thread ? thread->error : client->error;
}

static inline const clpool_network *clpool_find(const clpool_client *client, const char *name) {
    for (uint32_t i = 0; i < client->network_count; i++)
        if (name ? !strcmp(name, client->networks[i].name) : client->network_count == 1) return &client->networks[i];
    return NULL;
}

static inline int clpool_wait_ready(clpool_client *client) {
    clpool_thread_ *thread = clpool_enter_(client);
    if (!thread) return CLPOOL_CLOSED;
    clpool_buffer_ last_reply = thread->payload; /* the caller may still be reading it */
    memset(&thread->payload, 0, sizeof thread->payload);
    int status = clpool_call_json_(client, thread, "{\"call\":\"wait_ready\"}");
    free(thread->payload.data);
    thread->payload = last_reply;
    /* A server that does not know the call was ready when it opened. */
    return clpool_leave_(client, thread, status == CLPOOL_BAD_REQUEST ? CLPOOL_OK : status);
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
    clpool_channel_ *channel = session->segment ? &session->segment->doorbell : &session->channel;
    if (session->segment && !call->size_class) {
        /* Shared memory is full. Receivers watch only the doorbell, so this thread reads the reply for them. */
        if ((status = clpool_complete_(client, thread, call))) return clpool_leave_(client, thread, status);
        call->thread = NULL;
        clpool_deliver_(channel, call);
        clpool_interrupt_(session->segment);
    } else {
        call->thread = NULL;
        clpool_flush_(channel);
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
    clpool_channel_ *channel = session->segment ? &session->segment->doorbell : &session->channel;
    thread->next_receiver = session->receivers;
    session->receivers = thread;
    clpool_call_ *call = clpool_wait_(channel, session, thread, NULL) ? session->inbox : NULL;
    if (call) session->inbox = call->next;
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

#endif
