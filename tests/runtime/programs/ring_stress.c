/* Many writers and one reader on a small trace buffer, for the sanitizers to watch.
 * Every entry must be delivered once and whole, or be counted as lost. */
#define RING_LOG_BYTES 4096u
#include "../../../tracer/runtime/shim/ring.c"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

enum { WRITERS = 6, EACH = 40000, COUNT = 512, ROOM = 100, HELD = 7 };
#define EXPECT(holds) if (!(holds)) fprintf(stderr, "line %d: %s\n", __LINE__, #holds), exit(1)

static struct ring ring;
static uint8_t seen[WRITERS][EACH];
static uint64_t delivered, left_open, messages_sent, messages_read, writers_done;

/* Each writer leaves its first few entries begun for good, and finishes the rest late. */
static void *write_entries(void *argument) {
    int writer = (intptr_t)argument;
    struct run run = {0, 0};
    uint32_t previous = NO_SLOT;
    for (int i = 0, held = 0; i < EACH; i++) {
        uint32_t slot = ring_reserve(&ring, &run, i % ENTRY_TYPES);
        if (previous != NO_SLOT) ring_finish(&ring, previous);
        previous = NO_SLOT;
        if (slot == NO_SLOT) {
            sched_yield();
            continue;
        }
        ring.entries[slot] = (struct entry){.type = i % ENTRY_TYPES, .tid = writer, .time_ns = i,
                                            .duration_ns = 3 * i, .workgroup = {0, 0, i ^ writer}};
        ring_begin(&ring, slot);
        if (held++ >= HELD) previous = slot;
        uint64_t words[] = {i, ~(uint64_t)i};
        if (i % 50 == 0 && ring_log(&ring, LOG_NAME, words, 2, &"abcdefg"[i % 7])) ADD(&messages_sent, 1);
    }
    if (previous != NO_SLOT) ring_finish(&ring, previous);
    ADD(&writers_done, 1);
    return NULL;
}

static void read_log(void) {
    static uint8_t out[RING_LOG_BYTES];
    static uint64_t tail;
    int64_t size = kfd_tracer_take_log(ring.header, COUNT, &tail, out), at = 0;
    for (struct message message; at < size; at += message.size, messages_read++) {
        uint64_t words[2];
        memcpy(&message, out + at, sizeof message);
        memcpy(words, out + at + sizeof message, sizeof words);
        EXPECT(words[0] == ~words[1] && message.size == 24 + 7 - words[0] % 7);
        EXPECT(out[at + message.size - 1] == 'g');
    }
    EXPECT(at == size);
}

static void read_entries(bool last) {
    static struct entry out[ENTRY_TYPES][ROOM];
    for (struct pass pass = {.last = last, .room = ROOM}; pass.visited < COUNT;) {
        kfd_tracer_take_entries(ring.header, COUNT, &pass, out[0]);
        EXPECT(!pass.unreadable);
        for (int type = 0; type < ENTRY_TYPES; type++)
            for (struct entry *e = out[type]; e < out[type] + pass.taken[type]; e++) {
                EXPECT(e->time_ns % ENTRY_TYPES == type && e->workgroup[2] == (e->time_ns ^ e->tid));
                EXPECT(!seen[e->tid][e->time_ns]++);
                bool is_open = e->outcome == OUTCOME_OPEN;
                EXPECT(is_open ? last && e->duration_ns == NO_TIME : e->duration_ns == 3 * e->time_ns);
                left_open += is_open;
                delivered++;
            }
    }
    read_log();
}

/* With no reader, exactly as many entries fit as there are places. */
static void fill(void) {
    struct run runs[3] = {{0, 0}};
    uint64_t lost = ring.header->lost[COPY];
    for (int i = 0; i < COUNT; i++) ring_reserve(&ring, &runs[i % 3], COPY);
    EXPECT(ring.header->lost[COPY] - lost == WRITERS * HELD);
}

int main(void) {
    void *memory = aligned_alloc(64, ring_bytes(COUNT));
    ring_init(&ring, memset(memory, 0, ring_bytes(COUNT)), COUNT);
    pthread_t writers[WRITERS];
    for (intptr_t i = 0; i < WRITERS; i++) pthread_create(&writers[i], NULL, write_entries, (void *)i);
    for (; LOAD(&writers_done) < WRITERS; sched_yield()) read_entries(false);
    for (int i = 0; i < WRITERS; i++) pthread_join(writers[i], NULL);
    read_entries(true);
    uint64_t lost = ring.header->lost[0] + ring.header->lost[1] + ring.header->lost[2];
    EXPECT(delivered + lost == WRITERS * EACH && delivered > 4 * COUNT);
    EXPECT(left_open == WRITERS * HELD && messages_read == messages_sent);
    fill();
    free(memory);
    puts("ok");
}
