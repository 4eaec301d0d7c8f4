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
