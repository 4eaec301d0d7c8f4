/* ---- Arenas: the shared memory in which requests lie. ----
 *
 * An arena never changes its size. When it is full, or has long been far too large, the client asks the server for
 * another, and gives up the old one once that is empty. A request that finds no room meanwhile goes through the socket.
 */

enum { CLPOOL_BLOCK_ = 1024, CLPOOL_SMALLEST_ARENA_ = 1 << 16, CLPOOL_REVIEW_SECONDS_ = 2 };
enum { CLPOOL_HEADROOM_ = 2, CLPOOL_TOO_LARGE_ = 8 }; /* times what is in flight */

typedef struct {
    uint64_t base; /* the address of its first byte, as the server knows it */
    uint8_t *memory;
    uint8_t *used; /* a byte for each block, 0 if it is free */
    size_t size, regions;
    size_t next; /* the block after the newest region */
} clpool_arena_;

typedef struct {
    clpool_arena_ *arena; /* NULL for none */
    size_t offset, size;
} clpool_region_;

typedef struct {
    int offered;          /* by the server */
    uint32_t asking;      /* the size in a MAP that is unanswered, or 0 */
    clpool_arena_ *arena; /* where new regions go, or NULL */
    size_t bytes, peak;   /* in flight, through the socket too: now, and at most since the last review */
    double next_review, refused_until;
} clpool_allocator_;

/* NULL if it cannot be mapped. */
static inline clpool_arena_ *clpool_open_arena_(uint64_t base, size_t size, const char *name, int file) {
    clpool_arena_ *arena = (clpool_arena_ *)calloc(1, sizeof *arena + size / CLPOOL_BLOCK_);
    if (arena && (arena->memory = clpool_map_(name, file, size))) {
        arena->base = base;
        arena->size = size;
        arena->used = (uint8_t *)(arena + 1);
        return arena;
    }
    free(arena);
    return NULL;
}

static inline void clpool_close_arena_(clpool_arena_ *arena) {
    clpool_unmap_(arena->memory, arena->size);
    free(arena);
}

/* The first of `count` free blocks in a row, from block `from` on, or NULL. */
static inline uint8_t *clpool_first_fit_(const clpool_arena_ *arena, size_t from, size_t count) {
    uint8_t *at = arena->used + from, *end = arena->used + arena->size / CLPOOL_BLOCK_, *taken;
    for (; (at = (uint8_t *)memchr(at, 0, (size_t)(end - at))) && count <= (size_t)(end - at); at = taken)
        if (!(taken = (uint8_t *)memchr(at, 1, count))) return at;
    return NULL;
}

/* Next fit, so that a batch's regions lie side by side, and reach a GPU in one transfer. An empty arena starts again,
 * in memory that is still cached. The region has no arena if there is no room. */
static inline clpool_region_ clpool_allocate_(clpool_allocator_ *allocator, uint64_t size) {
    clpool_arena_ *arena = allocator->arena;
    clpool_region_ region = {NULL, 0, (size_t)clpool_round_up_(size + !size, CLPOOL_BLOCK_)};
    size_t count = region.size / CLPOOL_BLOCK_;
    if ((allocator->bytes += region.size) > allocator->peak) allocator->peak = allocator->bytes;
    if (!arena) return region;
    uint8_t *at = arena->regions ? clpool_first_fit_(arena, arena->next, count) : NULL;
    if (!at && !(at = clpool_first_fit_(arena, 0, count))) return region;
    memset(at, 1, count);
    arena->regions++;
    arena->next = (size_t)(at - arena->used) + count;
    region.arena = arena;
    region.offset = (size_t)(at - arena->used) * CLPOOL_BLOCK_;
    return region;
}

/* Returns the region's arena if that is now done with. */
static inline clpool_arena_ *clpool_free_region_(clpool_allocator_ *allocator, clpool_region_ region) {
    clpool_arena_ *arena = region.arena;
    allocator->bytes -= region.size;
    if (!arena) return NULL;
    memset(arena->used + region.offset / CLPOOL_BLOCK_, 0, region.size / CLPOOL_BLOCK_);
    return --arena->regions || arena == allocator->arena ? NULL : arena;
}

/* The size of the arena to ask for after an allocation, or 0 to keep the present one. */
static inline uint32_t clpool_wanted_size_(clpool_allocator_ *allocator, int was_full) {
    uint64_t present = allocator->arena ? allocator->arena->size : 0, needed = allocator->peak, size;
    double now = clpool_now_();
    if (!allocator->offered || allocator->asking) return 0;
    if (now < (was_full ? allocator->refused_until : allocator->next_review)) return 0;
    allocator->next_review = now + CLPOOL_REVIEW_SECONDS_;
    allocator->peak = allocator->bytes;
    if (was_full) needed = allocator->bytes > present ? allocator->bytes : present;
    size = clpool_round_up_(CLPOOL_HEADROOM_ * needed, CLPOOL_SMALLEST_ARENA_);
    if (!was_full && (CLPOOL_TOO_LARGE_ * needed >= present || size >= present)) return 0;
    return size < 1u << 31 ? (uint32_t)size : 1u << 31;
}
