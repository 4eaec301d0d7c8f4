/* Descriptions of memory, and allocators. All memory is the host's: any other kind is refused where it is described. */

struct OrtMemoryInfo {
    OrtAllocatorType allocator;
    OrtMemType use;
    int id;
};

static const OrtMemoryInfo host_memory = {OrtDeviceAllocator, OrtMemTypeDefault, 0};

static OrtStatus *CreateMemoryInfo(const char *name, OrtAllocatorType allocator, int id, OrtMemType use,
                                   OrtMemoryInfo **out) {
    if (strcmp(name, "Cpu"))
        return fail(ORT_NOT_IMPLEMENTED, "CreateMemoryInfo: tensors must be in the host's memory, not in %s", name);
    TRY(ALLOCATE(*out, 0));
    **out = (OrtMemoryInfo){allocator, use, id};
    return NULL;
}

static OrtStatus *CreateCpuMemoryInfo(OrtAllocatorType allocator, OrtMemType use, OrtMemoryInfo **out) {
    return CreateMemoryInfo("Cpu", allocator, 0, use, out);
}

static OrtStatus *CreateMemoryInfo_V2(const char *name, OrtMemoryInfoDeviceType device, uint32_t vendor, int32_t id,
                                      OrtDeviceMemoryType kind, size_t alignment, OrtAllocatorType allocator,
                                      OrtMemoryInfo **out) {
    (void)name, (void)vendor, (void)kind;
    if (device != OrtMemoryInfoDeviceType_CPU) return unsupported("CreateMemoryInfo_V2 for a device's memory");
    if (alignment > 64) return unsupported("CreateMemoryInfo_V2 with an alignment over 64");
    return CreateMemoryInfo("Cpu", allocator, id, OrtMemTypeDefault, out);
}

static void ReleaseMemoryInfo(OrtMemoryInfo *info) { free(info); }

static OrtStatus *CompareMemoryInfo(const OrtMemoryInfo *a, const OrtMemoryInfo *b, int *out) {
    *out = a->allocator == b->allocator && a->use == b->use && a->id == b->id ? 0 : -1;
    return NULL;
}

static OrtStatus *MemoryInfoGetName(const OrtMemoryInfo *info, const char **out) {
    (void)info;
    *out = "Cpu";
    return NULL;
}

static OrtStatus *MemoryInfoGetId(const OrtMemoryInfo *info, int *out) {
    *out = info->id;
    return NULL;
}

static OrtStatus *MemoryInfoGetMemType(const OrtMemoryInfo *info, OrtMemType *out) {
    *out = info->use;
    return NULL;
}

static OrtStatus *MemoryInfoGetType(const OrtMemoryInfo *info, OrtAllocatorType *out) {
    *out = info->allocator;
    return NULL;
}

static void MemoryInfoGetDeviceType(const OrtMemoryInfo *info, OrtMemoryInfoDeviceType *out) {
    (void)info, *out = OrtMemoryInfoDeviceType_CPU;
}

static void *host_allocate(OrtAllocator *self, size_t size) {
    (void)self;
    return allocate_aligned(size ? size : 1);
}

static void host_free(OrtAllocator *self, void *memory) { (void)self, free_aligned(memory); }

static const OrtMemoryInfo *host_info(const OrtAllocator *self) {
    (void)self;
    return &host_memory;
}

/* Version 18 is the one that ends with `Reserve`. */
static OrtAllocator host_allocator = {18, host_allocate, host_free, host_info, host_allocate, NULL, NULL};

static OrtStatus *GetAllocatorWithDefaultOptions(OrtAllocator **out) {
    *out = &host_allocator;
    return NULL;
}

static OrtStatus *CreateAllocator(const OrtSession *session, const OrtMemoryInfo *info, OrtAllocator **out) {
    (void)session, (void)info;
    return GetAllocatorWithDefaultOptions(out);
}

static OrtStatus *AllocatorAlloc(OrtAllocator *allocator, size_t size, void **out) {
    if (!allocator) return fail(ORT_INVALID_ARGUMENT, "the allocator is null");
    return (*out = allocator->Alloc(allocator, size)) || !size ? NULL : &no_memory;
}

static OrtStatus *AllocatorFree(OrtAllocator *allocator, void *memory) {
    allocator->Free(allocator, memory);
    return NULL;
}

static OrtStatus *AllocatorGetInfo(const OrtAllocator *allocator, const OrtMemoryInfo **out) {
    *out = allocator->Info(allocator);
    return NULL;
}

/* A copy for the program, which frees it with that allocator. */
static OrtStatus *give_text(OrtAllocator *allocator, const char *text, char **out) {
    TRY(AllocatorAlloc(allocator, strlen(or_empty(text)) + 1, (void **)out));
    strcpy(*out, or_empty(text));
    return NULL;
}
