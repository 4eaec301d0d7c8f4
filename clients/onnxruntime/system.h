/* Locks, aligned memory and files, on Windows and on POSIX. Paths are in UTF-8 on Windows. */

#ifdef _WIN32

#define EXPORT __declspec(dllexport)
#define SEPARATORS "/\\"

typedef SRWLOCK Mutex;
#define MUTEX_INITIALIZER SRWLOCK_INIT

static void lock(Mutex *mutex) { AcquireSRWLockExclusive(mutex); }
static void unlock(Mutex *mutex) { ReleaseSRWLockExclusive(mutex); }
static void *allocate_aligned(size_t size) { return _aligned_malloc(size, 64); }
static void free_aligned(void *memory) { _aligned_free(memory); }
static bool is_absolute(const char *path) { return *path && (strchr(SEPARATORS, *path) || path[1] == ':'); }

static OrtStatus *append_path(Buffer *to, const wchar_t *path) {
    size_t most = 3 * wcslen(path) + 1;
    TRY(reserve(to, most));
    to->size += (size_t)WideCharToMultiByte(CP_UTF8, 0, path, -1, to->data + to->size, (int)most, NULL, NULL) - 1;
    return NULL;
}

static FILE *open_file(const char *path) {
    wchar_t wide[4096];
    errno = ENAMETOOLONG;
    return MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, 4096) ? _wfopen(wide, L"rb") : NULL;
}

static int seek(FILE *file, int64_t offset, int origin) { return _fseeki64(file, offset, origin); }
static int64_t tell(FILE *file) { return _ftelli64(file); }

/* It also keeps the library loaded, with its server, until the process ends. */
static OrtStatus *append_library_path(Buffer *to) {
    HMODULE module;
    wchar_t path[4096] = {0};
    DWORD flags = GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN;
    if (GetModuleHandleExW(flags, (LPCWSTR)(void *)&no_memory, &module)) GetModuleFileNameW(module, path, 4095);
    return append_path(to, path);
}

#else

#include <dlfcn.h>

#define EXPORT __attribute__((visibility("default")))
#define SEPARATORS "/"

typedef pthread_mutex_t Mutex;
#define MUTEX_INITIALIZER PTHREAD_MUTEX_INITIALIZER

static void lock(Mutex *mutex) { pthread_mutex_lock(mutex); }
static void unlock(Mutex *mutex) { pthread_mutex_unlock(mutex); }

static void *allocate_aligned(size_t size) {
    void *memory;
    return posix_memalign(&memory, 64, size) ? NULL : memory;
}

static void free_aligned(void *memory) { free(memory); }
static bool is_absolute(const char *path) { return *path == '/'; }
static OrtStatus *append_path(Buffer *to, const char *path) { return append_string(to, path); }
static FILE *open_file(const char *path) { return fopen(path, "rb"); }
static int seek(FILE *file, int64_t offset, int origin) { return fseeko(file, offset, origin); }
static int64_t tell(FILE *file) { return ftello(file); }

static char *library_path;

/* At load, since the loader's path may be relative to a working folder that the program then leaves. */
__attribute__((constructor)) static void find_library(void) {
    Dl_info found;
    if (dladdr(&no_memory, &found)) library_path = realpath(found.dli_fname, NULL);
}

/* It also keeps the library loaded, with its server, until the process ends. */
static OrtStatus *append_library_path(Buffer *to) {
    if (library_path) dlopen(library_path, RTLD_LAZY | RTLD_NOLOAD);
    return append_path(to, or_empty(library_path));
}

#endif

/* Leaves the folder, with its last separator. */
static void drop_file_name(Buffer *path) {
    while (path->size && !strchr(SEPARATORS, path->data[path->size - 1])) path->data[--path->size] = 0;
}

/* Appends `size` bytes of the file from `offset` on, or with a negative size all the rest. */
static OrtStatus *append_file(Buffer *to, const char *path, int64_t offset, int64_t size) {
    FILE *file = open_file(path);
    if (!file) return fail(ORT_NO_SUCHFILE, "cannot read %s: %s", path, strerror(errno));
    int64_t rest = offset < 0 || seek(file, 0, SEEK_END) ? -1 : tell(file) - offset;
    if (size < 0) size = rest;
    bool fits = 0 <= size && size <= rest && size <= INT32_MAX && !seek(file, offset, SEEK_SET);
    OrtStatus *status = fits ? reserve(to, (size_t)size) : NULL;
    if (!status && (!fits || fread(to->data + to->size, 1, (size_t)size, file) != (size_t)size))
        status = fail(ORT_INVALID_PROTOBUF, "cannot read %s: it is cut short, over 2 GB, or not a file", path);
    if (!status) to->data[to->size += (size_t)size] = 0;
    fclose(file);
    return status;
}
