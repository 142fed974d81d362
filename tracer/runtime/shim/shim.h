/* The library that the ROCm runtime loads into a traced job.
 *
 * It lives in someone else's process, so it never waits for the tracer, and when anything fails it
 * says so and lets the job's call through unchanged. No progress of the job depends on a thread of
 * ours: the GPU itself still completes each of the job's signals.
 *
 * Locks, outermost first: a GPU's, then `signals_lock`, then the log's. The others are taken alone,
 * or just outside the log's. */
#ifndef SHIM_H
#define SHIM_H
#include <limits.h>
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
/* Tells the tracer that an unknown number of records of this LOST_ type are missing. */
void report_unseen(int type);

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
    struct {                 /* the outermost HIP call that allocates or frees, if it is in one */
        uint64_t call;
        void *before;        /* what its result pointer held at entry */
        int64_t released_ns; /* when the runtime was asked to give the memory back */
    } allocating;
};
struct thread *this_thread(void);
bool start_thread(pthread_t *thread, void *(*run)(void *), void *argument);
/* Records all that has finished. Gives whether anything is still running. */
bool collect(void);
void collect_soon(void); /* after starting something */

static inline int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_BOOTTIME, &now);
    return now.tv_sec * 1000000000ll + now.tv_nsec;
}

/* ---- libraries.c: what the job has loaded ---- */

struct segment {
    uintptr_t start, size, file_offset;
    unsigned flags; /* PF_R, PF_W, PF_X */
    char path[PATH_MAX], build_id[41];
};

static inline bool is_within(uintptr_t address, uintptr_t start, uintptr_t size) {
    return address - start < size;
}

/* A dlopen handle for a library that is already loaded and has `stem` in its file's name. */
void *open_loaded(const char *stem);
bool is_loaded(const char *stem);
/* Gives "" if there is none. Links are followed, since the real name has the version. */
void real_path_of_loaded(const char *stem, char path[PATH_MAX]);
bool find_segment(uintptr_t address, struct segment *out);
uint64_t count_loads(void); /* rises with each library that is loaded */
void libraries_lock(void);
void libraries_unlock(void);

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
uint32_t gpu_id_of(handle agent);         /* 0 for a CPU */
uint32_t gpu_id_at(const void *pointer); /* 0 for system memory, NO_U32 if unknown */
int64_t system_ns(uint64_t timestamp);

/* ---- code.c: code objects and their kernels ---- */

struct kernel_name {
    uint32_t id;
    bool matches; /* one of the profile's patterns */
};
void code_start(void);
void code_stop(void);
struct kernel_name code_name(uint64_t kernel_object);

/* ---- queues.c, batches.c and dispatches.c ---- */

struct origin {
    uint64_t index; /* of its packet, plus 1 */
    uint64_t call;
    int64_t time_ns;
    int32_t tid;
};

struct queue {
    struct hsa_queue *public, *hardware; /* the second is NULL until it is needed */
    struct gpu *gpu;
    struct queue *next;
    struct dispatch *running, **running_end;
    uint64_t written, consumed; /* packets on the hardware's ring; `consumed` is a lower bound */
    bool joined, stuck, counters_enabled;
    struct origin *origins; /* twice as many as it has packets */
    struct packet *gathered; /* what replaces a batch */
    size_t gathered_room;
    queue_error_handler on_error;
    void *error_data;
};
#define MAX_PACKETS 7 /* for one kernel: wait, enable, start, itself, read, stop, the job's signal */
#define PATIENCE_NS 2000000000

void queues_start(void);
void queues_stop(void);
struct queue *queue_of(const struct hsa_queue *public);

void batches_start(void);
void batches_rewrite(const struct packet *packets, uint64_t count, uint64_t index, void *queue,
                     packet_writer write);

bool is_kernel(const struct packet *packet);
/* Fills `out` with the packets that replace this one, and gives their number. */
unsigned dispatches_rewrite(struct queue *queue, const struct packet *packet,
                            const struct origin *origin, struct packet out[MAX_PACKETS]);
bool dispatches_have_room(struct queue *queue); /* for certain, for one more kernel */
void dispatches_wait_for_room(struct queue *queue);
bool dispatches_collect(void);
void dispatches_abandon(struct queue *queue, bool destroyed);
void dispatches_free_spares(void);
void dispatches_stop(void);

/* ---- handlers.c: HIP's completion handlers ---- */

void handlers_start(void);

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

/* ---- callbacks.c: the one place for a tracer that HIP has, and the one that ROCTX has ---- */

typedef int (*tracer_callback)(uint32_t domain, uint32_t operation, char *data);
typedef void (*callback_setter)(tracer_callback callback);

struct callback_slot {
    const char *library_stem, *setter_name;
    const char *records; /* what comes through it, for notices */
    int lost_type;
    tracer_callback ours;      /* it must pass everything on to `rival` */
    callback_setter set_rival; /* stores its argument in `rival` */
    /* The rest begins as zeros. */
    const char *path;
    callback_setter set;
    tracer_callback *word; /* where the library keeps its callback, once we share it */
    tracer_callback rival;
    enum { SLOT_UNUSED, SLOT_OURS_ALONE, SLOT_SHARED, SLOT_LEFT_TO_RIVAL } use;
};
extern struct callback_slot hip_slot, roctx_slot;

/* Gives the library's handle if it is loaded, and then sets `path`, and `set` if it has one. */
void *callback_find(struct callback_slot *slot);
bool callback_take(struct callback_slot *slot);
/* Attaches to libraries that were loaded since the last call. It may take a while. */
void callbacks_attach(bool at_start);
void callbacks_keep(void); /* takes back a word that a rival has overwritten; very cheap */
void callbacks_forget(void);

/* ---- hip.c, ranges.c and trial.c ---- */

#define HIP_API_DOMAIN 3

/* What follows the arguments in a callback's data. Where it is depends on HIP's version. */
struct hip_tail {
    uint64_t ours[2];
    void (*on_entry)(uint32_t operation, char *data);
    void (*on_exit)(uint32_t operation, char *data);
};

void hip_attach(void);
void hip_forget(void);
bool is_hip_code(uintptr_t address);
void ranges_attach(bool at_start);
void ranges_forget(void);
/* Experiments in a throwaway process. Each gives 0 on any doubt. */
size_t trial_find_hip_tail(const char *library);
ptrdiff_t trial_find_word(const char *library, const char *setter); /* its distance from the setter */

/* ---- allocations.c and stacks.c ---- */

#define MAX_FRAMES 16
struct stack {
    unsigned depth;
    bool through_hip;
    uint64_t frames[MAX_FRAMES]; /* return addresses, from the innermost that is the job's own */
};

void allocations_start(void);
/* Gives 0 unless the HIP function of this name allocates or frees, and else a number for these: */
uint8_t allocations_classify(const char *name);
void allocations_enter(uint8_t function, const uintptr_t *arguments);
void allocations_exit(uint8_t function, const uintptr_t *arguments);

void stacks_start(void);
void stacks_capture(struct stack *out);
#endif
