/* The trace buffer, when the other side may write anything to it at any moment.
 * The input is a script: write an entry, log, scribble on the memory, or read. */
#define RING_LOG_BYTES 512u
#include "../../tracer/runtime/shim/ring.c"

#include <assert.h>
#include <stdlib.h>

enum { COUNT = 3 * RING_RUN };

static void read_all(void *memory, bool last, uint32_t room, uint64_t *tail) {
    struct entry *out = malloc(ENTRY_TYPES * room * sizeof *out);
    uint8_t *log = malloc(RING_LOG_BYTES);
    uint32_t total = 0;
    for (struct pass pass = {.last = last, .room = room}; pass.visited < COUNT;) {
        uint32_t before = pass.visited;
        kfd_tracer_take_entries(memory, COUNT, &pass, out);
        assert(before < pass.visited && pass.visited <= COUNT);
        total += pass.unreadable;
        uint32_t calls = pass.taken[API_CALL], *column = malloc(calls * sizeof *column);
        kfd_tracer_code_names(out, calls, (uint32_t[]){0, NO_U32, 1}, 3, column);
        kfd_tracer_cut_column((char *)out, calls, sizeof *out - 4, 4, (char *)column);
        free(column);
        for (int type = 0; type < ENTRY_TYPES; type++)
            for (uint32_t i = 0; i < pass.taken[type]; i++, total++) {
                const struct entry *e = &out[type * room + i];
                assert(i < room && e->type == type && e->tid >= 0 && e->time_ns >= 0);
                assert(e->duration_ns >= 0 || e->duration_ns == NO_TIME);
                assert(e->outcome != OUTCOME_OPEN || (last && e->duration_ns == NO_TIME));
            }
    }
    assert(total <= COUNT);
    assert(kfd_tracer_take_log(memory, COUNT, tail, log) <= RING_LOG_BYTES);
    free(out);
    free(log);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    size_t bytes = ring_bytes(COUNT);
    uint8_t *memory = memset(aligned_alloc(64, bytes), 0, bytes);
    struct ring ring;
    struct run run = {0, 0};
    uint64_t tail = 0;
    ring_init(&ring, memory, COUNT);
    for (const uint8_t *step = data; step + 4 <= data + size; step += 4) {
        size_t place = step[1] | step[2] << 8;
        switch (step[0] % 6) {
        case 0:
            for (int n = 0; n <= step[1]; n++) {
                uint32_t slot = ring_reserve(&ring, &run, step[2] % ENTRY_TYPES);
                assert(slot == NO_SLOT || slot < COUNT);
                if (slot != NO_SLOT && step[3] & 1) ring_begin(&ring, slot);
                if (slot != NO_SLOT && step[3] & 2) ring_finish(&ring, slot);
            }
            break;
        case 1:
            (step[1] % 2 ? ring_log : ring_log_frequent)(&ring, step[1], (uint64_t[32]){0}, step[2] % 32,
                                                         &"some text"[step[3] % 10]);
            break;
        case 2:
            memory[place % sizeof(struct ring_header)] = step[3];
            break;
        case 3:
            ring.states[place % COUNT] = step[3];
            break;
        case 4:
            memory[RING_HEADER_BYTES + place % (bytes - RING_HEADER_BYTES)] = step[3];
            break;
        default:
            read_all(memory, step[1] & 1, 1 + step[2], &tail);
        }
    }
    read_all(memory, true, 50, &tail);
    free(memory);
    return 0;
}
