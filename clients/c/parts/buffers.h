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
