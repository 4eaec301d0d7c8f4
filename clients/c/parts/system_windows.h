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
