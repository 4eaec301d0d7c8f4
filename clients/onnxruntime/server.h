/* The server: the one at $CLPOOL_ADDRESS, or else a private one, which the first session starts. */

#define COMMAND_FILE "clpool-command.txt"
#define COMMAND_HEADING "clpool command 1"
#define SETTINGS_FILE "clpool.toml"

enum { MAX_WORDS = 16, START_SECONDS = 600 };

static Mutex server_lock = MUTEX_INITIALIZER;
static clpool_server private_server;

static OrtStatus *append_beside_library(Buffer *path, const char *name) {
    if (!is_absolute(name)) {
        TRY(append_library_path(path));
        drop_file_name(path);
    }
    return append_string(path, name);
}

/* The file has its heading, and then a line for each word. A program's path is relative to the library. */
static OrtStatus *read_command(Buffer *text, Buffer *path, const char *words[MAX_WORDS]) {
    size_t count = 0;
    TRY(append_beside_library(path, COMMAND_FILE));
    TRY(append_file(text, path->data, 0, -1));
    for (char *line = text->data; *line && count < MAX_WORDS - 1; line += strspn(line, "\r\n")) {
        words[count++] = line;
        line += strcspn(line, "\r\n");
        if (*line) *line++ = 0;
    }
    if (count < 2 || strcmp(words[0], COMMAND_HEADING))
        return fail(ORT_FAIL, "%s is damaged; run `clpool onnxruntime` on its folder again", path->data);
    path->size = 0;
    TRY(append_beside_library(path, words[1]));
    words[1] = path->data;
    return NULL;
}

static OrtStatus *start_private_server(void) {
    Buffer text = {0}, program = {0}, settings = {0};
    const char *words[MAX_WORDS] = {NULL};
    OrtStatus *status = read_command(&text, &program, words);
    if (!status) status = append_beside_library(&settings, SETTINGS_FILE);
    if (!status) {
        FILE *file = open_file(settings.data);
        const char *arguments[] = {"--config", settings.data, NULL};
        clpool_server_options options = {words + 1, file || errno != ENOENT ? arguments : NULL, START_SECONDS};
        if (file) fclose(file);
        clpool_stop_server(&private_server);
        if (clpool_start_server(&private_server, &options)) status = fail(ORT_FAIL, "%s", private_server.error);
    }
    free(text.data);
    free(program.data);
    free(settings.data);
    return status;
}

static OrtStatus *client_failure(clpool_client *client, int status) {
    OrtErrorCode code = status == CLPOOL_BAD_NETWORK   ? ORT_INVALID_GRAPH
                        : status == CLPOOL_BAD_REQUEST ? ORT_INVALID_ARGUMENT
                                                       : ORT_FAIL;
    return status ? fail(code, "%s", clpool_error(client)) : NULL;
}

/* A private server that has died is replaced. */
static OrtStatus *connect_to_server(clpool_client *client) {
    const char *shared = getenv("CLPOOL_ADDRESS");
    OrtStatus *status = NULL;
    if (shared && *shared) return client_failure(client, clpool_connect(client, shared, NULL));
    lock(&server_lock);
    int outcome = *private_server.address ? clpool_connect(client, private_server.address, "") : CLPOOL_CLOSED;
    if (outcome == CLPOOL_CLOSED) {
        clpool_close(client);
        if (!(status = start_private_server())) outcome = clpool_connect(client, private_server.address, "");
    }
    unlock(&server_lock);
    return status ? status : client_failure(client, outcome);
}

/* Once, unless a later model runs elsewhere or in another precision. */
static void announce(const clpool_details *details) {
    static char said[1024];
    char line[sizeof said];
    snprintf(line, sizeof line, "clpool: running on %.900s in %s\n", details->device, details->precision);
    lock(&server_lock);
    if (strcmp(line, said)) fputs(strcpy(said, line), stderr), fflush(stderr);
    unlock(&server_lock);
}
