/* I/O binding: the arguments of a run, kept from one run to the next. */

typedef struct {
    const char **names; /* the session's own strings */
    OrtValue **values;  /* held */
    bool *fresh;        /* each run makes a new tensor */
    size_t count;
} Bound;

struct OrtIoBinding {
    const OrtSession *session;
    Bound inputs, outputs;
};

static void clear_bound(Bound *bound) {
    while (bound->count) ReleaseValue(bound->values[--bound->count]);
}

static void free_bound(Bound *bound) {
    clear_bound(bound);
    free(bound->names);
    free(bound->values);
    free(bound->fresh);
}

static void ReleaseIoBinding(OrtIoBinding *binding) {
    if (binding) free_bound(&binding->inputs), free_bound(&binding->outputs);
    free(binding);
}

static OrtStatus *allocate_bound(Bound *bound, size_t most) {
    TRY(ALLOCATE(bound->names, most));
    TRY(ALLOCATE(bound->values, most));
    return ALLOCATE(bound->fresh, most);
}

static OrtStatus *CreateIoBinding(OrtSession *session, OrtIoBinding **out) {
    TRY(ALLOCATE(*out, 0));
    (*out)->session = session;
    TRY(allocate_bound(&(*out)->inputs, session->inputs.count));
    return allocate_bound(&(*out)->outputs, session->outputs.count);
}

static OrtStatus *bind_value(Bound *bound, const Declarations *declared, const char *name, const OrtValue *value) {
    size_t index = find_declared(declared, name), i = 0;
    if (index == declared->count)
        return fail(ORT_INVALID_ARGUMENT, "cannot bind %s, which the model lacks", or_empty(name));
    while (i < bound->count && strcmp(bound->names[i], declared->items[index].name)) i++;
    OrtValue *replaced = i < bound->count ? bound->values[i] : NULL;
    bound->count += i == bound->count;
    bound->names[i] = declared->items[index].name;
    bound->values[i] = value ? hold(value) : NULL;
    bound->fresh[i] = !value;
    ReleaseValue(replaced);
    return NULL;
}

static OrtStatus *BindInput(OrtIoBinding *binding, const char *name, const OrtValue *value) {
    TRY(check_value(value));
    return bind_value(&binding->inputs, &binding->session->inputs, name, value);
}

static OrtStatus *BindOutput(OrtIoBinding *binding, const char *name, const OrtValue *value) {
    return bind_value(&binding->outputs, &binding->session->outputs, name, value);
}

static OrtStatus *BindOutputToDevice(OrtIoBinding *binding, const char *name, const OrtMemoryInfo *memory) {
    (void)memory;
    return BindOutput(binding, name, NULL);
}

static void ClearBoundInputs(OrtIoBinding *binding) { clear_bound(&binding->inputs); }
static void ClearBoundOutputs(OrtIoBinding *binding) { clear_bound(&binding->outputs); }

static OrtStatus *RunWithBinding(OrtSession *session, const OrtRunOptions *options, const OrtIoBinding *binding) {
    const Bound *in = &binding->inputs, *out = &binding->outputs;
    for (size_t i = 0; i < out->count; i++)
        if (out->fresh[i]) ReleaseValue(out->values[i]), out->values[i] = NULL;
    const OrtValue *const *inputs = (const OrtValue *const *)in->values;
    return Run(session, options, in->names, inputs, in->count, out->names, out->count, out->values);
}

/* The names lie end to end, with no zero bytes. */
static OrtStatus *GetBoundOutputNames(const OrtIoBinding *binding, OrtAllocator *allocator, char **names,
                                      size_t **lengths, size_t *count) {
    const Bound *bound = &binding->outputs;
    size_t size = 0;
    *names = NULL, *lengths = NULL;
    if (!(*count = bound->count)) return NULL;
    TRY(AllocatorAlloc(allocator, bound->count * sizeof **lengths, (void **)lengths));
    for (size_t i = 0; i < bound->count; i++) size += (*lengths)[i] = strlen(bound->names[i]);
    TRY(AllocatorAlloc(allocator, size, (void **)names));
    for (size_t i = 0, at = 0; i < bound->count; at += (*lengths)[i++])
        memcpy(*names + at, bound->names[i], (*lengths)[i]);
    return NULL;
}

static OrtStatus *GetBoundOutputValues(const OrtIoBinding *binding, OrtAllocator *allocator, OrtValue ***out,
                                       size_t *count) {
    const Bound *bound = &binding->outputs;
    *out = NULL, *count = 0;
    for (size_t i = 0; i < bound->count; i++)
        if (!bound->values[i]) return fail(ORT_FAIL, "no run has computed the output %s", bound->names[i]);
    if (bound->count) TRY(AllocatorAlloc(allocator, bound->count * sizeof **out, (void **)out));
    for (size_t i = 0; i < bound->count; i++) (*out)[i] = hold(bound->values[i]);
    *count = bound->count;
    return NULL;
}
