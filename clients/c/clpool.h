/* A client of `clpool serve` for C99 and C++, on little-endian POSIX systems. MIT licence.
 *
 * Include it anywhere; there is nothing to link. In strict ISO mode, define _POSIX_C_SOURCE as 200809L first.
 *
 * Calls block, and one thread at a time may use a client: give each search thread its own, and the server batches
 * them together. Every function that returns an int returns a clpool_status, and leaves any message in client->error.
 * There is no TLS, and no reconnection: after CLPOOL_CLOSED, call clpool_close and clpool_connect again.
 */
#ifndef CLPOOL_H
#define CLPOOL_H

#include <errno.h>
#include <fcntl.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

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

/* It looks into the client's buffer, and lasts until the next clpool_receive or clpool_forward. */
typedef struct {
    uint64_t id;      /* of the request that it ends, whatever the status; 0 if the whole connection has ended */
    uint32_t version; /* of the network that computed it */
    const uint8_t *payload_;
} clpool_reply;

typedef struct {
    uint8_t *data;
    size_t size, capacity;
} clpool_buffer_;

typedef struct {
    /* The networks at the time of connecting. They stay valid through swaps that keep their inputs and outputs. */
    uint32_t network_count;
    clpool_network *networks;
    /* The window. With more positions, or bytes of inputs and outputs, unanswered, clpool_send may block for ever. */
    uint32_t max_rows, max_bytes;
    uint32_t max_request_bytes;
    char error[512];
    int socket_;
    uint64_t last_id_;
    clpool_buffer_ greeting_, in_, out_;
} clpool_client;

/* ---- Internals: names that end in an underscore may change. ---- */

enum { CLPOOL_HELLO_ = 1, CLPOOL_GREETING_, CLPOOL_INFER_, CLPOOL_RESULT_, CLPOOL_ERROR_, CLPOOL_CANCEL_ };

typedef struct {
    uint32_t size, kind;
    uint64_t id;
} clpool_header_;

typedef struct {
    const uint8_t *at, *end;
    int bad; /* cut short, or out of memory */
} clpool_reader_;

static inline size_t clpool_type_size_(clpool_type type) {
    static const uint8_t sizes[] = {4, 2, 1, 1, 1, 2, 4, 8, 2, 4, 8};
    return sizes[type];
}

static inline int clpool_fail_(clpool_client *client, int status, const char *what, const char *why) {
    snprintf(client->error, sizeof client->error, "%.200s%s%.300s", what, *why ? ": " : "", why);
    return status;
}

static inline int clpool_break_(clpool_client *client, const char *what, const char *why) {
    clpool_fail_(client, CLPOOL_CLOSED, what, why);
    if (client->socket_ >= 0) close(client->socket_);
    client->socket_ = -1;
    return CLPOOL_CLOSED;
}

static inline int clpool_reserve_(clpool_client *client, clpool_buffer_ *buffer, size_t size) {
    if (size > buffer->capacity) {
        void *grown = realloc(buffer->data, size);
        if (!grown) return clpool_break_(client, "out of memory", "");
        buffer->data = (uint8_t *)grown;
        buffer->capacity = size;
    }
    return CLPOOL_OK;
}

static inline void clpool_put_(clpool_buffer_ *buffer, const void *data, size_t size) {
    if (size) memcpy(buffer->data + buffer->size, data, size);
    buffer->size += size;
}

static inline void clpool_put_word_(clpool_buffer_ *buffer, uint32_t word) { clpool_put_(buffer, &word, 4); }

static inline void clpool_pad_(clpool_buffer_ *buffer) {
    while (buffer->size % 8) buffer->data[buffer->size++] = 0;
}

static inline int clpool_begin_(clpool_client *client, uint32_t kind, uint64_t id, size_t size) {
    clpool_header_ header = {(uint32_t)size, kind, id};
    if (client->socket_ < 0) return clpool_fail_(client, CLPOOL_CLOSED, "not connected", "");
    if (clpool_reserve_(client, &client->out_, sizeof header + size)) return CLPOOL_CLOSED;
    client->out_.size = 0;
    clpool_put_(&client->out_, &header, sizeof header);
    return CLPOOL_OK;
}

static inline int clpool_flush_(clpool_client *client) {
    for (size_t sent = 0; sent < client->out_.size;) {
        ssize_t count = send(client->socket_, client->out_.data + sent, client->out_.size - sent, MSG_NOSIGNAL);
        if (count < 0 && errno != EINTR) return clpool_fail_(client, CLPOOL_CLOSED, "cannot send", strerror(errno));
        if (count > 0) sent += (size_t)count;
    }
    return CLPOOL_OK;
}

static inline int clpool_read_(clpool_client *client, void *into, size_t size) {
    if (client->socket_ < 0) return clpool_fail_(client, CLPOOL_CLOSED, "not connected", "");
    for (size_t got = 0; got < size;) {
        ssize_t count = recv(client->socket_, (uint8_t *)into + got, size - got, 0);
        if (count == 0) return clpool_break_(client, "the server closed the connection", "");
        if (count < 0 && errno != EINTR) return clpool_break_(client, "cannot receive", strerror(errno));
        if (count > 0) got += (size_t)count;
    }
    return CLPOOL_OK;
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

/* Reads a frame into client->in_. Of an ERROR, it returns the status. */
static inline int clpool_frame_(clpool_client *client, clpool_header_ *header, clpool_reader_ *reader) {
    clpool_header_ next;
    header->id = 0;
    if (clpool_read_(client, &next, sizeof next)) return CLPOOL_CLOSED;
    if (next.kind != CLPOOL_GREETING_ && next.kind != CLPOOL_RESULT_ && next.kind != CLPOOL_ERROR_)
        return clpool_break_(client, "the other end is not a clpool server", "");
    if (clpool_reserve_(client, &client->in_, (size_t)next.size + 1)) return CLPOOL_CLOSED;
    if (clpool_read_(client, client->in_.data, next.size)) return CLPOOL_CLOSED;
    *header = next;
    reader->at = client->in_.data;
    reader->end = reader->at + next.size;
    reader->bad = 0;
    if (next.kind != CLPOOL_ERROR_) return CLPOOL_OK;
    int status = (int)clpool_word_(reader);
    clpool_fail_(client, status, "the server says", clpool_text_(reader));
    return status > 0 ? status : CLPOOL_CLOSED;
}

static inline int clpool_dial_(clpool_client *client, int family, const struct sockaddr *place, socklen_t size) {
    int fd = socket(family, SOCK_STREAM, 0), on = 1;
    if (fd < 0) return 0;
    if (fcntl(fd, F_SETFD, FD_CLOEXEC) || connect(fd, place, size)) {
        int cause = errno;
        close(fd);
        errno = cause;
        return 0;
    }
    if (family != AF_UNIX) setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    client->socket_ = fd;
    return 1;
}

static inline int clpool_open_(clpool_client *client, const char *address) {
    struct sockaddr_un path;
    struct addrinfo hints, *found;
    char host[256];
    const char *colon = strrchr(address, ':');
    if (!strncmp(address, "unix:", 5) && strlen(address + 5) < sizeof path.sun_path) {
        memset(&path, 0, sizeof path);
        path.sun_family = AF_UNIX;
        strcpy(path.sun_path, address + 5);
        if (clpool_dial_(client, AF_UNIX, (struct sockaddr *)&path, sizeof path)) return CLPOOL_OK;
        return clpool_break_(client, address, strerror(errno));
    }
    if (strncmp(address, "tcp://", 6) || colon <= address + 6 || (size_t)(colon - address) >= sizeof host)
        return clpool_fail_(client, CLPOOL_BAD_REQUEST, "expected unix:PATH or tcp://HOST:PORT", address);
    int bracket = address[6] == '[' && colon[-1] == ']';
    snprintf(host, sizeof host, "%.*s", (int)(colon - address) - 6 - 2 * bracket, address + 6 + bracket);
    memset(&hints, 0, sizeof hints);
    hints.ai_socktype = SOCK_STREAM;
    int problem = getaddrinfo(host, colon + 1, &hints, &found);
    if (problem) return clpool_break_(client, address, gai_strerror(problem));
    for (struct addrinfo *each = found; each && client->socket_ < 0; each = each->ai_next)
        if (!clpool_dial_(client, each->ai_family, each->ai_addr, each->ai_addrlen)) problem = errno;
    freeaddrinfo(found);
    return client->socket_ < 0 ? clpool_break_(client, address, strerror(problem)) : CLPOOL_OK;
}

/* ---- The interface. ---- */

/* `address` is "unix:PATH" or "tcp://HOST:PORT". With NULL for `token`, $CLPOOL_TOKEN is used if it is set.
 * Call clpool_close afterwards, whether or not this succeeds. */
static inline int clpool_connect(clpool_client *client, const char *address, const char *token) {
    clpool_header_ header;
    clpool_reader_ reader;
    int status;
    memset(client, 0, sizeof *client);
    client->socket_ = -1;
    if (!token && !(token = getenv("CLPOOL_TOKEN"))) token = "";
    if ((status = clpool_open_(client, address))) return status;
    if ((status = clpool_begin_(client, CLPOOL_HELLO_, 0, 8 + strlen(token)))) return status;
    clpool_put_(&client->out_, "CLPL", 4);
    clpool_put_word_(&client->out_, CLPOOL_PROTOCOL_VERSION);
    clpool_put_(&client->out_, token, strlen(token));
    clpool_flush_(client); /* it fails if a full server has hung up, and then its refusal is there to read */
    if ((status = clpool_frame_(client, &header, &reader))) return status;

    client->greeting_ = client->in_; /* the names point into it */
    memset(&client->in_, 0, sizeof client->in_);
    if (header.kind != CLPOOL_GREETING_ || clpool_word_(&reader) != CLPOOL_PROTOCOL_VERSION)
        return clpool_break_(client, "the server speaks another version of the protocol", "");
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
    return reader.bad ? clpool_break_(client, "cannot read the server's greeting", "") : CLPOOL_OK;
}

/* Frees everything, the networks too. The server cancels what is unanswered. */
static inline void clpool_close(clpool_client *client) {
    for (uint32_t i = 0; i < client->network_count; i++) {
        clpool_network *network = &client->networks[i];
        for (uint32_t j = 0; j < network->input_count; j++) free(network->inputs[j].shape);
        for (uint32_t j = 0; j < network->output_count; j++) free(network->outputs[j].shape);
        free(network->inputs);
        free(network->outputs);
    }
    free(client->networks);
    free(client->greeting_.data);
    free(client->in_.data);
    free(client->out_.data);
    if (client->socket_ >= 0) close(client->socket_);
    memset(client, 0, sizeof *client);
    client->socket_ = -1;
}

/* The network of that name, or with NULL the only one. NULL if there is no such network. */
static inline const clpool_network *clpool_find(const clpool_client *client, const char *name) {
    for (uint32_t i = 0; i < client->network_count; i++)
        if (name ? !strcmp(name, client->networks[i].name) : client->network_count == 1) return &client->networks[i];
    return NULL;
}

/* Sends a request without waiting for its reply, and gives its id. The inputs may be reused at once. */
static inline int clpool_send(clpool_client *client, const clpool_request *request, uint64_t *id) {
    const clpool_network *network = request->network;
    clpool_buffer_ *out = &client->out_;
    if (!network || !request->inputs)
        return clpool_fail_(client, CLPOOL_BAD_REQUEST, "the request needs a network and inputs", "");
    size_t options = request->options ? strlen(request->options) : 0;
    uint64_t size = (32 + (uint64_t)network->input_count + network->output_count + options + 7) / 8 * 8;
    for (uint32_t i = 0; i < network->input_count; i++) {
        const clpool_tensor *tensor = &network->inputs[i];
        clpool_type type = request->inputs[i].type;
        if (type != tensor->type && (tensor->type != CLPOOL_FLOAT32 || (unsigned)type > CLPOOL_UINT8))
            return clpool_fail_(client, CLPOOL_BAD_REQUEST, "this input cannot be sent in that type", tensor->name);
        size += ((uint64_t)request->rows * tensor->elements * clpool_type_size_(type) + 7) / 8 * 8;
    }
    if (size > client->max_request_bytes)
        return clpool_fail_(client, CLPOOL_BAD_REQUEST, "the request is past the server's max_request_bytes", "");

    *id = ++client->last_id_;
    if (clpool_begin_(client, CLPOOL_INFER_, *id, (size_t)size)) return CLPOOL_CLOSED;
    clpool_put_word_(out, network->id);
    clpool_put_word_(out, request->rows);
    clpool_put_(out, &request->priority, 4);
    clpool_put_word_(out, 0); /* the newest version */
    clpool_put_(out, &request->timeout, 8);
    clpool_put_word_(out, 0); /* flags */
    clpool_put_word_(out, (uint32_t)options);
    for (uint32_t i = 0; i < network->input_count; i++)
        out->data[out->size++] = (uint8_t)(network->inputs[i].type == CLPOOL_FLOAT32 ? request->inputs[i].type : 0);
    for (uint32_t i = 0; i < network->output_count; i++)
        out->data[out->size++] = !request->wanted || request->wanted[i];
    clpool_put_(out, request->options, options);
    clpool_pad_(out);
    for (uint32_t i = 0; i < network->input_count; i++) {
        const clpool_input *input = &request->inputs[i];
        clpool_put_(out, input->data, request->rows * network->inputs[i].elements * clpool_type_size_(input->type));
        clpool_pad_(out);
    }
    return clpool_flush_(client);
}

/* Waits for the next reply, to whichever request, and returns that request's status. */
static inline int clpool_receive(clpool_client *client, clpool_reply *reply) {
    clpool_header_ header;
    clpool_reader_ reader;
    int status;
    memset(reply, 0, sizeof *reply);
    while (!(status = clpool_frame_(client, &header, &reader)) && header.kind == CLPOOL_GREETING_) continue;
    if (status) {
        reply->id = header.id;
        return header.id ? status : CLPOOL_CLOSED;
    }
    reply->version = clpool_word_(&reader);
    uint64_t count = clpool_word_(&reader), size = 8 + 8 * count;
    for (uint64_t i = 0; i < count && !reader.bad; i++) {
        size += ((uint64_t)clpool_word_(&reader) + 7) / 8 * 8;
        if (clpool_word_(&reader)) reader.bad = 1; /* the high half: no frame is that large */
    }
    if (reader.bad || size != header.size) return clpool_break_(client, "cannot read the server's result", "");
    reply->id = header.id;
    reply->payload_ = client->in_.data;
    return CLPOOL_OK;
}

/* Output `index` of a reply, in C order and aligned for its type. NULL if it was not asked for. */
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

/* Sends a request and waits for its reply. No other request may be unanswered. */
static inline int clpool_forward(clpool_client *client, const clpool_request *request, clpool_reply *reply) {
    uint64_t id;
    memset(reply, 0, sizeof *reply);
    int status = clpool_send(client, request, &id);
    return status ? status : clpool_receive(client, reply);
}

/* The request still gets exactly one reply: CLPOOL_BAD_REQUEST, or its result if that was already on its way. */
static inline int clpool_cancel(clpool_client *client, uint64_t id) {
    return clpool_begin_(client, CLPOOL_CANCEL_, id, 0) ? CLPOOL_CLOSED : clpool_flush_(client);
}

#endif
