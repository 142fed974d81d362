/* The trace buffer: memory that a job's threads write and the tracer reads.
 *
 *     header | a state byte for each entry | entries | log
 *
 * Entries are for what happens often: calls, copies and kernels. Each changes hands by its state
 * byte alone, so one that stays begun holds up no other. The log is a byte queue for what is rare
 * or has no fixed size. tracer/runtime/{buffer,decoder}.py know the same layout. */
#ifndef RING_H
#define RING_H
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))
#define LOAD(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
#define STORE(p, v) __atomic_store_n(p, v, __ATOMIC_RELEASE)
#define ADD(p, n) __atomic_fetch_add(p, n, __ATOMIC_ACQ_REL)

#define RING_HEADER_BYTES 4096
#ifndef RING_LOG_BYTES
#define RING_LOG_BYTES (4u << 20)
#endif
#define RING_RUN 64 /* a thread takes this many entries at a time: one cache line of states */
#define RING_MAX_TEXT 16384
#define NO_SLOT UINT32_MAX

/* What the tracer's columns use for None. */
#define NO_TIME INT64_MIN
#define NO_U32 UINT32_MAX
#define NO_U64 UINT64_MAX

/* A reserved entry is still invalid to the reader, but no other thread can have it. */
enum { INVALID, RESERVED, BEGUN, COMPLETE };
enum { API_CALL, COPY, KERNEL, ENTRY_TYPES };
enum { LOST_COUNTERS = ENTRY_TYPES, LOST_CODE, LOST_MARK, LOST_ALLOCATION, LOST_TYPES };
enum { OUTCOME_COMPLETE = 0, OUTCOME_OPEN = 1, OUTCOME_ORPHANED = 3 };
enum {
    LOG_NOTICE = 1, LOG_NAME, LOG_LOAD, LOG_UNLOAD, LOG_SYMBOL, LOG_COUNTERS, LOG_UNSEEN,
    LOG_RANGE_BEGIN, LOG_RANGE_END, LOG_ALLOCATION, LOG_FREE, LOG_MAPPING,
};

struct ring_header {
    uint64_t lost[LOST_TYPES];
    uint64_t forked; /* a forked child used its parent's runtime */
    /* The tracer writes these three. */
    _Alignas(64) uint64_t stopped;
    uint64_t frees; /* rises whenever entries were made invalid again */
    uint64_t log_tail;
    _Alignas(64) uint64_t next_run;
    _Alignas(64) uint64_t log_head;
    _Alignas(64) uint64_t launches; /* HIP calls that launch, since the last kernel that we saw */
    uint64_t exited;                /* the process has reached exit() */
};

struct entry {
    int64_t time_ns, duration_ns;
    uint64_t correlation_id;
    int32_t tid;
    uint32_t name;
    uint16_t type;
    int16_t outcome;
    uint32_t gpu_id; /* for a copy, the source */
    union {
        struct {
            uint64_t size_bytes;
            uint32_t dst_gpu_id;
        };
        struct {
            uint64_t dispatch_id;
            int64_t dispatch_ns, complete_ns;
            uint64_t queue_id;
            uint32_t grid[3], workgroup[3];
        };
    };
};
_Static_assert(sizeof(struct entry) == 96, "the tracer's columns are cut at fixed offsets");

/* Then `words` 64-bit numbers, then text up to `size`. */
struct message {
    uint32_t size;
    uint16_t type, words;
};

/* One side's view of the memory. Nothing in here is shared. */
struct ring {
    struct ring_header *header;
    uint8_t *states, *log;
    struct entry *entries;
    uint32_t count;   /* a multiple of RING_RUN */
    uint64_t full_at; /* `frees` + 1 when a search last found no room */
    uint64_t log_head;
    pthread_mutex_t log_lock;
};

/* The entries that one thread tries next. */
struct run {
    uint32_t next, end;
};

size_t ring_bytes(uint32_t count);
void ring_init(struct ring *ring, void *memory, uint32_t count);
/* Never waits. With no room it counts a loss and gives NO_SLOT. */
uint32_t ring_reserve(struct ring *ring, struct run *run, int type);
bool ring_log(struct ring *ring, int type, const uint64_t *words, size_t count, const char *text);
/* The same for what a job can do in a loop. It leaves a quarter of the log to the other messages. */
bool ring_log_frequent(struct ring *ring, int type, const uint64_t *words, size_t count,
                       const char *text);

static inline void ring_begin(struct ring *r, uint32_t slot) { STORE(&r->states[slot], BEGUN); }
static inline void ring_finish(struct ring *r, uint32_t slot) { STORE(&r->states[slot], COMPLETE); }
static inline void ring_lose(struct ring *r, int type) { ADD(&r->header->lost[type], 1); }

/* One pass of the reader over every entry, made in as many calls as it takes. */
struct pass {
    uint32_t last;    /* in: also take the entries that are only begun */
    uint32_t room;    /* in: how many entries of each type fit in `out` */
    uint32_t start;   /* where the pass began */
    uint32_t visited; /* it is over when this reaches the number of entries */
    uint32_t taken[ENTRY_TYPES], unreadable;
};

/* The tracer calls these through ctypes. They trust nothing in `memory`. */
EXPORT void kfd_tracer_take_entries(void *memory, uint32_t count, struct pass *pass,
                                    struct entry *out);
EXPORT int64_t kfd_tracer_take_log(void *memory, uint32_t count, uint64_t *tail, uint8_t *out);
/* These two work on the tracer's own copy of some entries. */
EXPORT void kfd_tracer_cut_column(const char *entries, uint32_t count, uint32_t offset,
                                  uint32_t width, char *out);
EXPORT bool kfd_tracer_code_names(const struct entry *entries, uint32_t count, const uint32_t *codes,
                                  uint32_t code_count, uint32_t *out);
#endif
