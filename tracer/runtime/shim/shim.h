/* The library that the ROCm runtime loads into a traced job.
 *
 * It lives in someone else's process, so it never waits for the tracer, and when anything fails it
 * says so and lets the job's call through unchanged. No progress of the job depends on a thread of
 * ours: the GPU itself still completes each of the job's signals.
 *
 * Locks, outermost first: a GPU's, then `signals_lock`, then the log's. code.c's is taken alone. */
#ifndef SHIM_H
#define SHIM_H
#include <time.h>

#include "hsa.h"
#include "ring.h"

#define SETTING(name) "KFD_TRACER_SHIM_" name
#define MAX_GPUS 256

/* ---- link.c: the tracer ---- */

extern struct ring ring;
extern struct state {
    bool linked; /* the tracer was given `ring`, and is alive as far as we know */
    bool hooked; /* the runtime that we hooked is running, and in this very process */
    bool forked; /* all of this belongs to the parent */
    uint32_t forks;
} state;

void link_open(void);
void link_check(void);
void link_forget(void);
void notice(const char *format, ...) __attribute__((format(printf, 1, 2)));

static inline bool is_recording(void) {
    if (LOAD(&state.linked)) return !LOAD(&ring.header->stopped);
    if (state.forked && ring.header) STORE(&ring.header->forked, 1);
    return false;
}

/* ---- load.c: start, stop and threads ---- */

struct thread {
    int32_t tid;
    uint64_t call; /* the correlation id of the HIP call that it is in, or 0 */
    uint64_t next_call, last_call;
    struct run run;
};
struct thread *this_thread(void);
bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument);
/* A dlopen handle for a library that is already loaded and has `stem` in its file's name. */
void *open_loaded(const char *stem);
/* Records all that has finished. Gives whether anything is still running. */
bool collect(void);
void collect_soon(void); /* after starting something */

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

/* ---- map.c: from handles to pointers. The caller locks. ---- */

struct map {
    struct pair {
        uint64_t key;
        void *value;
    } *pairs;
    size_t size, used;
};
void *map_get(const struct map *map, uint64_t key);
bool map_put(struct map *map, uint64_t key, void *value);
void *map_take(struct map *map, uint64_t key);
void map_clear(struct map *map); /* frees the values too */

/* ---- agents.c ---- */

struct gpu {
    handle agent;
    uint32_t id;
    char architecture[64];
    pthread_mutex_t lock; /* for all below, and its queues' dispatches */
    struct queue *queues;
    struct dispatch *spare, *latest;
    uint32_t running;
    struct profile *profile;
};
extern struct gpu gpus[MAX_GPUS];
extern unsigned gpu_count;
extern handle first_cpu;

void agents_start(void);
struct gpu *gpu_of(handle agent);
int64_t system_ns(uint64_t timestamp);

/* ---- code.c: code objects and their kernels ---- */

struct kernel_name {
    uint32_t id;
    bool matches; /* one of the profile's patterns */
};
void code_start(void);
void code_stop(void);
struct kernel_name code_name(uint64_t kernel_object);

/* ---- queues.c and dispatches.c ---- */

struct origin {
    uint64_t index; /* of its packet, plus 1 */
    uint64_t call;
    int64_t time_ns;
    int32_t tid;
};

struct queue {
    struct hsa_queue *public;
    struct gpu *gpu;
    struct queue *next;
    struct dispatch *running, **running_end;
    uint64_t written, consumed; /* packets on the hardware's ring; `consumed` is a lower bound */
    bool stuck, counters_enabled;
    struct origin *origins; /* twice as many as it has packets */
    queue_error_handler on_error;
    void *error_data;
};
extern bool overflow_is_unsafe;

void queues_start(void);
void queues_stop(void);
void dispatches_submit(struct queue *queue, const struct packet *packet,
                       const struct origin *origin, packet_writer write);
bool dispatches_collect(void);
void dispatches_abandon(struct queue *queue, bool destroyed);
void dispatches_stop(void);

/* ---- signals.c and copies.c: the job's own signals ---- */

struct watch {
    uint64_t dispatch_id; /* of the kernel that last used the signal, or 0 */
    uint64_t ticks[2];    /* that kernel's times, once it has finished */
    struct copy *copies;
};
extern pthread_mutex_t signals_lock;

void signals_start(void);
void signals_stop(void);
struct watch *watch_of(handle signal, bool create); /* with `signals_lock` */
void signal_used_by(handle signal, uint64_t dispatch_id);
void signal_timed(handle signal, uint64_t dispatch_id, const uint64_t ticks[2]);

enum occasion { LOOKING, SIGNAL_REUSED, SIGNAL_DESTROYED };
void copies_start(void);
void copies_stop(void);
void copies_settle(struct watch *watch, enum occasion occasion); /* with `signals_lock` */
bool copies_collect(void);

/* ---- counters.c. All but the first three need the GPU's lock. ---- */

struct reading;
void counters_start(void);
void counters_stop(void);
bool counters_match(const char *name);
bool counters_are_over(void);
/* Gives NULL unless this dispatch is chosen. */
struct reading *counters_begin(struct gpu *gpu, bool matches);
unsigned counters_before(struct reading *reading, struct queue *queue, struct packet *out);
unsigned counters_after(struct reading *reading, struct packet *out);
/* With no `kernel`, nothing is reported. */
void counters_end(struct gpu *gpu, struct reading *reading, const struct entry *kernel);

/* ---- hip.c and hip_layout.c ---- */

#define HIP_API_DOMAIN 3
typedef int (*hip_callback)(uint32_t domain, uint32_t operation, char *data);

/* What follows the arguments in a callback's data. Where it is depends on HIP's version. */
struct hip_tail {
    uint64_t ours[2];
    void (*on_entry)(uint32_t operation, char *data);
    void (*on_exit)(uint32_t operation, char *data);
};

void hip_attach(void);
void hip_check_rival(void);
void hip_forget(void);
size_t hip_measure_tail(const char *library); /* its offset, or 0 */
#endif
