/* Environments, providers, and the options of sessions and runs. Most options only tune ONNX Runtime, and are dropped.
 */

/* For any object that would hold only such options. They are all the same one, so releasing it does nothing. */
static OrtStatus *create_empty(void **out) {
    static char empty;
    *out = &empty;
    return NULL;
}

static OrtStatus *CreateEnv(OrtLoggingLevel level, const char *name, OrtEnv **out) {
    (void)level, (void)name;
    return create_empty((void **)out);
}

static OrtStatus *CreateEnvWithCustomLogger(OrtLoggingFunction logger, void *context, OrtLoggingLevel level,
                                            const char *name, OrtEnv **out) {
    (void)logger, (void)context;
    return CreateEnv(level, name, out);
}

static OrtStatus *CreateEnvWithGlobalThreadPools(OrtLoggingLevel level, const char *name,
                                                 const OrtThreadingOptions *threading, OrtEnv **out) {
    (void)threading;
    return CreateEnv(level, name, out);
}

static OrtStatus *CreateEnvWithCustomLoggerAndGlobalThreadPools(OrtLoggingFunction logger, void *context,
                                                                OrtLoggingLevel level, const char *name,
                                                                const OrtThreadingOptions *threading, OrtEnv **out) {
    (void)threading;
    return CreateEnvWithCustomLogger(logger, context, level, name, out);
}

static OrtStatus *CreateEnvWithOptions(const OrtEnvCreationOptions *options, OrtEnv **out) {
    (void)options;
    return create_empty((void **)out);
}

static OrtStatus *CreateArenaCfg(size_t limit, int strategy, int first_chunk, int waste, OrtArenaCfg **out) {
    (void)limit, (void)strategy, (void)first_chunk, (void)waste;
    return create_empty((void **)out);
}

static OrtStatus *CreateArenaCfgV2(const char *const *keys, const size_t *values, size_t count, OrtArenaCfg **out) {
    (void)keys, (void)values, (void)count;
    return create_empty((void **)out);
}

/* A program that sees no other provider keeps its tensors on the host. */
static OrtStatus *GetAvailableProviders(char ***out, int *count) {
    static char name[] = "CPUExecutionProvider", *names[] = {name};
    *out = names;
    *count = 1;
    return NULL;
}

static OrtStatus *GetEpDevices(const OrtEnv *env, const OrtEpDevice *const **out, size_t *count) {
    static const OrtEpDevice *const none[] = {NULL};
    (void)env;
    *out = none;
    *count = 0;
    return NULL;
}

/* `clpool onnxruntime` knows the library by this text. */
static const char *GetBuildInfoString(void) { return "clpool in place of ONNX Runtime"; }

struct OrtSessionOptions {
    OrtKeyValuePairs entries;
    OrtKeyValuePairs sizes_by_name, sizes_by_denotation; /* of free dimensions, in decimal */
};

static OrtStatus *CreateSessionOptions(OrtSessionOptions **out) { return ALLOCATE(*out, 0); }

static void ReleaseSessionOptions(OrtSessionOptions *options) {
    if (!options) return;
    free_pairs(&options->entries);
    free_pairs(&options->sizes_by_name);
    free_pairs(&options->sizes_by_denotation);
    free(options);
}

static OrtStatus *CloneSessionOptions(const OrtSessionOptions *options, OrtSessionOptions **out) {
    TRY(CreateSessionOptions(out));
    TRY(copy_pairs(&(*out)->entries, &options->entries));
    TRY(copy_pairs(&(*out)->sizes_by_name, &options->sizes_by_name));
    return copy_pairs(&(*out)->sizes_by_denotation, &options->sizes_by_denotation);
}

static OrtStatus *set_size(OrtKeyValuePairs *sizes, const char *key, int64_t size) {
    char digits[24];
    if (!*or_empty(key) || size < 0) return fail(ORT_INVALID_ARGUMENT, "a free dimension needs a name and a size");
    snprintf(digits, sizeof digits, "%lld", (long long)size);
    return set_pair(sizes, key, digits);
}

static OrtStatus *AddFreeDimensionOverride(OrtSessionOptions *options, const char *denotation, int64_t size) {
    return set_size(&options->sizes_by_denotation, denotation, size);
}

static OrtStatus *AddFreeDimensionOverrideByName(OrtSessionOptions *options, const char *name, int64_t size) {
    return set_size(&options->sizes_by_name, name, size);
}

static OrtStatus *AddSessionConfigEntry(OrtSessionOptions *options, const char *key, const char *value) {
    return set_pair(&options->entries, key, value);
}

static OrtStatus *HasSessionConfigEntry(const OrtSessionOptions *options, const char *key, int *out) {
    *out = GetKeyValue(&options->entries, key) != NULL;
    return NULL;
}

/* With no room given, it only says how much it needs. */
static OrtStatus *GetSessionConfigEntry(const OrtSessionOptions *options, const char *key, char *room, size_t *size) {
    const char *value = GetKeyValue(&options->entries, key);
    if (!value) return fail(ORT_INVALID_ARGUMENT, "the session's options have no entry %s", key);
    bool fits = room && strlen(value) < *size;
    *size = strlen(value) + 1;
    if (fits) strcpy(room, value);
    return fits || !room ? NULL : fail(ORT_INVALID_ARGUMENT, "the buffer is too small for the entry %s", key);
}

struct OrtRunOptions {
    char *tag;
    int verbosity, severity;
    _Atomic bool terminated;
    OrtKeyValuePairs entries;
};

static OrtStatus *CreateRunOptions(OrtRunOptions **out) {
    TRY(ALLOCATE(*out, 0));
    (*out)->severity = -1;
    return NULL;
}

static void ReleaseRunOptions(OrtRunOptions *options) {
    if (options) free(options->tag), free_pairs(&options->entries);
    free(options);
}

static OrtStatus *RunOptionsSetRunLogVerbosityLevel(OrtRunOptions *run, int level) {
    run->verbosity = level;
    return NULL;
}

static OrtStatus *RunOptionsSetRunLogSeverityLevel(OrtRunOptions *run, int level) {
    run->severity = level;
    return NULL;
}

static OrtStatus *RunOptionsSetRunTag(OrtRunOptions *run, const char *tag) { return set_string(&run->tag, tag); }

static OrtStatus *RunOptionsSetTerminate(OrtRunOptions *run) {
    run->terminated = true;
    return NULL;
}

static OrtStatus *RunOptionsUnsetTerminate(OrtRunOptions *run) {
    run->terminated = false;
    return NULL;
}

static OrtStatus *RunOptionsGetRunLogVerbosityLevel(const OrtRunOptions *run, int *out) {
    *out = run->verbosity;
    return NULL;
}

static OrtStatus *RunOptionsGetRunLogSeverityLevel(const OrtRunOptions *run, int *out) {
    *out = run->severity;
    return NULL;
}

static OrtStatus *RunOptionsGetRunTag(const OrtRunOptions *run, const char **out) {
    *out = or_empty(run->tag);
    return NULL;
}

static OrtStatus *AddRunConfigEntry(OrtRunOptions *run, const char *key, const char *value) {
    return set_pair(&run->entries, key, value);
}

static const char *GetRunConfigEntry(const OrtRunOptions *run, const char *key) {
    return GetKeyValue(&run->entries, key);
}
