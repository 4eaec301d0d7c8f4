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
