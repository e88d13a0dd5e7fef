// Scratch memory.

// An op's allocations. It checks `failed` once, and releases them all together.
typedef struct {
    void *blocks[16];
    int count;
    bool failed;
} Scratch;

static void *allocate(Scratch *scratch, int64_t count, int64_t size) {
    // Not posix_memalign: glibc cannot reuse the blocks that it frees for the same request, so the heap grows.
    char *block = malloc(count * size + CACHE_LINE);
    scratch->blocks[scratch->count++] = block;
    scratch->failed |= !block;
    return block ? block + -(uintptr_t)block % CACHE_LINE : NULL;
}

// Returns the op's status.
static int release(Scratch *scratch) {
    while (scratch->count) free(scratch->blocks[--scratch->count]);
    return scratch->failed ? -1 : 0;
}

// Rows are padded, so that tiles may overrun the width and neighbours use different cache sets.
INLINE int64_t pitch_for(int64_t width) { return round_up(width, 64) + 16; }

static Rows allocate_rows(Scratch *scratch, int64_t count, int64_t width) {
    return (Rows){allocate(scratch, count * pitch_for(width), sizeof(float)), pitch_for(width)};
}
