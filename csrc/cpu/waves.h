// Rows are sorted by expert and handled a wave at a time, so scratch memory stays small and in cache at
// any batch size. A wave is a list of blocks, each holding rows of one expert.

enum { WAVE_BYTES_MOST = 64 << 20 };

// The scratch that a wave aims for. With less than 1 MB each, threads mostly wait for each other. With more than 16 MB
// in all, glibc hands the memory back after each call, and the next one faults it in again.
static int64_t wave_bytes(const Team *team) { return least(most(team->threads, 4), 16) << 20; }

typedef struct {
    int64_t expert, first, rows;  // `first` counts from the start of the wave
} Block;

typedef struct {
    const int64_t *offsets;  // [experts + 1], ascending
    int64_t experts, capacity;
    Block *blocks;
    Rows gathered;  // room for a copy of a projection's rows in bf16, which only some kernels touch
    int64_t count, first, rows, expert;  // the present wave: its blocks, its rows, and the expert it ended in
} Wave;

// Room for waves of up to `rows` rows, each of which needs `floats` of scratch.
static Wave allocate_wave(Scratch *scratch, const Team *team, const int64_t *offsets, int64_t experts, int64_t rows, int64_t floats) {
    int64_t bytes = floats * sizeof(float);
    int64_t capacity = least(most(wave_bytes(team) / bytes, BLOCK_ROWS), WAVE_BYTES_MOST / bytes);
    capacity = most(1, least(capacity, rows));
    return (Wave){offsets, experts, capacity, allocate(scratch, capacity, sizeof(Block)), allocate_rows(scratch, capacity, floats / 2)};
}

static void rewind_waves(Wave *wave) {
    wave->first = wave->offsets[0];
    wave->rows = wave->expert = 0;
}

static bool next_wave(Wave *wave) {
    wave->first += wave->rows;
    wave->rows = wave->count = 0;
    while (wave->expert < wave->experts) {
        int64_t left = wave->offsets[wave->expert + 1] - wave->first - wave->rows;
        if (!left) {
            wave->expert++;
            continue;
        }
        int64_t rows = divide_up(left, divide_up(left, least(BLOCK_ROWS, wave->capacity)));
        if (wave->rows + rows > wave->capacity) break;
        wave->blocks[wave->count++] = (Block){wave->expert, wave->rows, rows};
        wave->rows += rows;
    }
    return wave->rows > 0;
}
