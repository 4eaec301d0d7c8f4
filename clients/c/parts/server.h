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
