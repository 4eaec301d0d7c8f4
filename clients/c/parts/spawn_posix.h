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
