/* Both sides of the trace buffer. See ring.h. */
#include "ring.h"

#include <string.h>

#define MAX_NS (INT64_MAX / 4) /* a time plus a duration must fit */

size_t ring_bytes(uint32_t count) {
    return RING_HEADER_BYTES + (size_t)count * (1 + sizeof(struct entry)) + RING_LOG_BYTES;
}

void ring_init(struct ring *ring, void *memory, uint32_t count) {
    uint8_t *states = (uint8_t *)memory + RING_HEADER_BYTES;
    struct entry *entries = (struct entry *)(states + count);
    *ring = (struct ring){.header = memory, .states = states, .entries = entries,
                          .log = (uint8_t *)(entries + count), .count = count,
                          .log_lock = PTHREAD_MUTEX_INITIALIZER};
}

static uint64_t eight_states(const struct ring *ring, uint32_t slot) {
    typedef uint64_t __attribute__((may_alias)) word;
    return __atomic_load_n((word *)(ring->states + slot), __ATOMIC_RELAXED);
}

/* ---- the job's side ---- */

static uint32_t claim(struct ring *ring, struct run *run) {
    while (run->next < run->end) {
        uint32_t slot = run->next++;
        uint8_t expected = INVALID;
        if (__atomic_compare_exchange_n(&ring->states[slot], &expected, RESERVED, false,
                                        __ATOMIC_ACQUIRE, __ATOMIC_RELAXED)) {
            __builtin_prefetch(&ring->entries[slot + 1], 1);
            return slot;
        }
    }
    return NO_SLOT;
}

static bool has_room(const struct ring *ring, uint32_t first) {
    const uint64_t ones = 0x0101010101010101;
    for (uint32_t slot = first; slot < first + RING_RUN; slot += 8) {
        uint64_t states = eight_states(ring, slot);
        if ((states - ones) & ~states & ones << 7) return true; /* some byte is zero */
    }
    return false;
}

static uint32_t search(struct ring *ring, struct run *run) {
    /* One fruitless search settles it until the tracer has freed something. */
    uint64_t moment = LOAD(&ring->header->frees) + 1;
    if (LOAD(&ring->full_at) == moment) return NO_SLOT;
    uint32_t runs = ring->count / RING_RUN;
    uint32_t start = ADD(&ring->header->next_run, 1) % runs;
    for (uint32_t passed = 0; passed < runs; passed++) {
        uint32_t first = (start + passed) % runs * RING_RUN;
        if (!has_room(ring, first)) continue;
        *run = (struct run){first, first + RING_RUN};
        uint32_t slot = claim(ring, run);
        if (slot == NO_SLOT) continue;
        if (passed) ADD(&ring->header->next_run, passed);
        return slot;
    }
    STORE(&ring->full_at, moment);
    return NO_SLOT;
}

uint32_t ring_reserve(struct ring *ring, struct run *run, int type) {
    uint32_t slot = claim(ring, run);
    if (slot == NO_SLOT) slot = search(ring, run);
    if (slot == NO_SLOT)
        ring_lose(ring, type);
    else
        ring->entries[slot].type = type;
    return slot;
}

static void log_bytes(struct ring *ring, const void *data, size_t size) {
    if (!size) return;
    size_t at = ring->log_head % RING_LOG_BYTES;
    size_t first = size < RING_LOG_BYTES - at ? size : RING_LOG_BYTES - at;
    memcpy(ring->log + at, data, first);
    memcpy(ring->log, (const uint8_t *)data + first, size - first);
    ring->log_head += size;
}

static bool log_within(uint64_t limit, struct ring *ring, int type, const uint64_t *words,
                       size_t count, const char *text) {
    size_t length = text ? strnlen(text, RING_MAX_TEXT) : 0;
    struct message message = {sizeof message + 8 * count + length, type, count};
    pthread_mutex_lock(&ring->log_lock);
    uint64_t used = ring->log_head - LOAD(&ring->header->log_tail);
    bool fits = used <= limit && message.size <= limit - used;
    if (fits) {
        log_bytes(ring, &message, sizeof message);
        log_bytes(ring, words, 8 * count);
        log_bytes(ring, text, length);
        STORE(&ring->header->log_head, ring->log_head);
    }
    pthread_mutex_unlock(&ring->log_lock);
    return fits;
}

bool ring_log(struct ring *ring, int type, const uint64_t *words, size_t count, const char *text) {
    return log_within(RING_LOG_BYTES, ring, type, words, count, text);
}

bool ring_log_frequent(struct ring *ring, int type, const uint64_t *words, size_t count,
                       const char *text) {
    return log_within(RING_LOG_BYTES / 4 * 3, ring, type, words, count, text);
}

/* ---- the tracer's side: it copies first, and then looks only at its copy ---- */

static bool is_time(int64_t ns) { return ns >= 0 && ns <= MAX_NS; }

static bool make_fit(struct entry *e, bool begun) {
    if (begun) {
        e->outcome = OUTCOME_OPEN;
        e->duration_ns = NO_TIME;
    } else if (e->outcome != OUTCOME_COMPLETE && e->outcome != OUTCOME_ORPHANED) {
        return false;
    }
    if (e->tid < 0 || !is_time(e->time_ns)) return false;
    if (!is_time(e->duration_ns)) e->duration_ns = NO_TIME;
    if (e->type != KERNEL) return e->type == API_CALL || (e->type == COPY && e->size_bytes != NO_U64);
    if (begun || !is_time(e->complete_ns)) e->complete_ns = NO_TIME;
    return is_time(e->dispatch_ns) && e->dispatch_id != NO_U64 && e->queue_id != NO_U64;
}

void kfd_tracer_take_entries(void *memory, uint32_t count, struct pass *pass, struct entry *out) {
    struct ring ring;
    ring_init(&ring, memory, count);
    /* The oldest entries lie just ahead of the writers. A false hint only changes the order. */
    if (!pass->visited) pass->start = LOAD(&ring.header->next_run) % (count / RING_RUN) * RING_RUN;
    memset(pass->taken, 0, sizeof pass->taken);
    pass->unreadable = 0;
    uint32_t handled = 0, visited = pass->visited, slot = (pass->start + visited) % count;
    for (uint32_t step; visited < count && handled < pass->room; visited += step, slot += step) {
        if (slot == count) slot = 0;
        step = slot % 8 || eight_states(&ring, slot) ? 1 : 8;
        uint8_t state = step == 1 ? LOAD(&ring.states[slot]) : INVALID;
        if (state == INVALID || (state < COMPLETE && !pass->last)) continue;
        handled++;
        struct entry entry = ring.entries[slot];
        __atomic_signal_fence(__ATOMIC_SEQ_CST); /* the compiler must not read it a second time */
        if (state >= COMPLETE) STORE(&ring.states[slot], INVALID);
        if ((state == BEGUN || state == COMPLETE) && make_fit(&entry, state == BEGUN))
            out[(size_t)entry.type * pass->room + pass->taken[entry.type]++] = entry;
        else
            pass->unreadable++;
    }
    pass->visited = visited;
    if (handled) ADD(&ring.header->frees, 1);
}

/* Copies what is new to `out`, which holds RING_LOG_BYTES. Gives its size, or -1 for nonsense. */
int64_t kfd_tracer_take_log(void *memory, uint32_t count, uint64_t *tail, uint8_t *out) {
    struct ring ring;
    ring_init(&ring, memory, count);
    uint64_t head = LOAD(&ring.header->log_head), size = head - *tail, at = *tail % RING_LOG_BYTES;
    if (size <= RING_LOG_BYTES) {
        size_t first = size < RING_LOG_BYTES - at ? size : RING_LOG_BYTES - at;
        memcpy(out, ring.log + at, first);
        memcpy(out + first, ring.log, size - first);
    }
    *tail = head;
    STORE(&ring.header->log_tail, head);
    return size <= RING_LOG_BYTES ? (int64_t)size : -1;
}

/* Packs the number of 2, 4 or 8 bytes that each entry has at this offset. */
void kfd_tracer_cut_column(const char *entries, uint32_t count, uint32_t offset, uint32_t width,
                           char *out) {
    const char *from = entries + offset;
    for (uint32_t i = 0; i < count; i++, from += sizeof(struct entry), out += width) {
        /* With a constant size, each copy is one instruction. */
        if (width == 8)
            memcpy(out, from, 8);
        else if (width == 4)
            memcpy(out, from, 4);
        else
            memcpy(out, from, 2);
    }
}

/* Looks up each entry's name in `codes`. Gives false if one is not there, or is NO_U32 there. */
bool kfd_tracer_code_names(const struct entry *entries, uint32_t count, const uint32_t *codes,
                           uint32_t code_count, uint32_t *out) {
    for (uint32_t i = 0; i < count; i++) {
        if (entries[i].name >= code_count || codes[entries[i].name] == NO_U32) return false;
        out[i] = codes[entries[i].name];
    }
    return true;
}
