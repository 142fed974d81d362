/* Per-dispatch counters: the packets that the user's aqlprofile library makes, and their results.
 * The tracer has looked the names up and checked the limits. Its settings are:
 *     COUNTERS    "gfx90a BLOCK INSTANCES ID BLOCK INSTANCES ID;gfx942 ..."
 *     KERNELS     patterns, one a line
 *     DISPATCHES  "FIRST LAST", counting from 1 among the kernels that match */
#include "shim.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#define MAX_COUNTERS 128
#define MAX_INSTANCES 1024
#define MAX_READINGS 16384
enum { AQLPROFILE = 0x202, INFO_ENABLE_PACKET = 6, EXECUTABLE_MEMORY = 4 };
enum { POOL_SEGMENT, POOL_FLAGS, SEGMENT_GLOBAL = 0, FLAG_KERNEL_ARGUMENTS = 1, STOP_VISITING = 1 };

struct event {
    uint32_t block, instance, id;
};

struct request {
    handle agent;
    uint32_t type;
    const struct event *events;
    uint32_t event_count;
    const void *parameters;
    uint32_t parameter_count;
    struct {
        void *memory;
        uint32_t size;
    } output, commands;
};
_Static_assert(sizeof(struct request) == 80, "aqlprofile's profile");

struct sample {
    uint32_t id, unused;
    struct event event;
    uint64_t value;
};

static struct {
    void *unused[4];
    int (*start)(struct request *request, struct packet *out);
    int (*stop)(const struct request *request, struct packet *out);
    int (*read)(const struct request *request, struct packet *out);
    void *legacy;
    int (*info)(const struct request *request, int attribute, void *out);
    int (*iterate)(const struct request *request, int (*visit)(int, struct sample *, void *),
                   void *data);
} library;

/* The buffers and packets for one dispatch. They serve again once it has been read. */
struct reading {
    struct reading *next;
    struct request request;
    struct packet start, read, stop;
    bool has_read; /* otherwise the stop packet reads */
};

struct profile {
    struct event counters[MAX_COUNTERS], *events; /* `events` has each instance of each counter */
    uint32_t counter_count, event_count, reading_count;
    struct request enabling;
    struct packet enable;
    bool has_enable;
    struct reading *spare;
};

static char *patterns;
static size_t patterns_size;
static uint64_t first, last, matched;
static handle pool;

bool counters_match(const char *name) {
    for (char *pattern = patterns; pattern < patterns + patterns_size; pattern += strlen(pattern) + 1)
        if (!fnmatch(pattern, name, 0)) return true;
    return !patterns;
}

bool counters_are_over(void) { return LOAD(&matched) >= last || !is_recording(); }

static bool allocate(struct gpu *gpu, uint32_t size, uint32_t flags, void **out) {
    size = (size + 4095) & ~4095u;
    if (hsa.allocate(pool, size, flags, out) && hsa.allocate(pool, size, 0, out)) {
        *out = NULL;
        return false;
    }
    memset(*out, 0, size);
    return !hsa.allow_access(1, &gpu->agent, NULL, *out);
}

static void free_reading(struct reading *reading) {
    if (reading->request.output.memory) hsa.release(reading->request.output.memory);
    if (reading->request.commands.memory) hsa.release(reading->request.commands.memory);
    free(reading);
}

static struct reading *new_reading(struct gpu *gpu) {
    struct profile *profile = gpu->profile;
    struct reading *reading = profile->reading_count < MAX_READINGS ? calloc(1, sizeof *reading) : NULL;
    if (!reading) return NULL;
    struct request *request = &reading->request;
    *request = (struct request){
        .agent = gpu->agent, .events = profile->events, .event_count = profile->event_count};
    /* With no buffers, `start` gives their sizes. */
    if (library.start(request, NULL) ||
        !allocate(gpu, request->output.size, 0, &request->output.memory) ||
        !allocate(gpu, request->commands.size, EXECUTABLE_MEMORY, &request->commands.memory) ||
        library.start(request, &reading->start) || library.stop(request, &reading->stop)) {
        free_reading(reading);
        return NULL;
    }
    reading->has_read = !library.read(request, &reading->read);
    profile->reading_count++;
    return reading;
}

static void prepare_enabling(struct gpu *gpu) {
    struct profile *profile = gpu->profile;
    struct request *request = &profile->enabling;
    request->agent = gpu->agent;
    profile->has_enable =
        !library.info(request, INFO_ENABLE_PACKET, NULL) && request->commands.size &&
        allocate(gpu, request->commands.size, EXECUTABLE_MEMORY, &request->commands.memory) &&
        !library.info(request, INFO_ENABLE_PACKET, &profile->enable);
}

struct reading *counters_begin(struct gpu *gpu, bool matches) {
    uint64_t number = matches ? ADD(&matched, 1) + 1 : 0;
    if (number < first || number > last) return NULL;
    struct profile *profile = gpu->profile;
    if (!profile->enabling.agent) prepare_enabling(gpu);
    struct reading *reading = profile->spare ? profile->spare : new_reading(gpu);
    if (reading) {
        profile->spare = reading->next;
        return reading;
    }
    static bool told;
    if (!__atomic_exchange_n(&told, true, __ATOMIC_RELAXED))
        notice("aqlprofile refused these counters on %s, or memory ran out, so some kernels were "
               "not counted: try fewer counters", gpu->architecture);
    ring_lose(&ring, LOST_COUNTERS);
    return NULL;
}

static struct packet in_order(struct packet packet) {
    packet.header = PACKET_VENDOR | PACKET_WAITS | PACKET_SYSTEM_FENCES;
    packet.completion = 0;
    return packet;
}

unsigned counters_before(struct reading *reading, struct queue *queue, struct packet *out) {
    struct profile *profile = queue->gpu->profile;
    unsigned count = 0;
    if (profile->has_enable && !queue->counters_enabled) out[count++] = in_order(profile->enable);
    queue->counters_enabled = true;
    out[count++] = in_order(reading->start);
    return count;
}

unsigned counters_after(struct reading *reading, struct packet *out) {
    unsigned count = 0;
    if (reading->has_read) out[count++] = in_order(reading->read);
    out[count++] = in_order(reading->stop);
    return count;
}

enum { KERNEL_WORDS = 10 };
struct result {
    const struct profile *profile;
    uint64_t words[KERNEL_WORDS + MAX_COUNTERS];
};

static int add_sample(int type, struct sample *sample, void *data) {
    (void)type;
    struct result *result = data;
    for (uint32_t i = 0; i < result->profile->counter_count; i++) {
        const struct event *counter = &result->profile->counters[i];
        if (counter->block == sample->event.block && counter->id == sample->event.id)
            result->words[KERNEL_WORDS + i] += sample->value;
    }
    return 0;
}

void counters_end(struct gpu *gpu, struct reading *reading, const struct entry *k) {
    struct profile *profile = gpu->profile;
    if (k && is_recording()) {
        struct result result = {profile, {k->time_ns, k->duration_ns, k->dispatch_ns, k->complete_ns,
                                          k->dispatch_id, k->correlation_id, k->queue_id, k->gpu_id,
                                          k->tid, k->name}};
        if (library.iterate(&reading->request, add_sample, &result) ||
            !ring_log(&ring, LOG_COUNTERS, result.words, KERNEL_WORDS + profile->counter_count, NULL))
            ring_lose(&ring, LOST_COUNTERS);
    }
    reading->next = profile->spare;
    profile->spare = reading;
}

static bool add_counter(struct profile *profile, uint32_t block, uint32_t instances, uint32_t id) {
    if (profile->counter_count == MAX_COUNTERS || instances > MAX_INSTANCES) return false;
    bool repeated = false; /* under another name */
    for (uint32_t i = 0; i < profile->counter_count; i++)
        repeated |= profile->counters[i].block == block && profile->counters[i].id == id;
    profile->counters[profile->counter_count++] = (struct event){block, 0, id};
    if (repeated) return true;
    struct event *events = realloc(profile->events, (profile->event_count + instances) * sizeof *events);
    if (!events) return false;
    profile->events = events;
    for (uint32_t instance = 0; instance < instances; instance++)
        events[profile->event_count++] = (struct event){block, instance, id};
    return true;
}

static struct profile *profile_for(const char *architecture, const char *setting) {
    size_t length = strlen(architecture);
    while (strncmp(setting, architecture, length) || setting[length] != ' ') {
        if (!(setting = strchr(setting, ';'))) return NULL;
        setting++;
    }
    struct profile *profile = calloc(1, sizeof *profile);
    for (char *at = (char *)setting + length; profile && *at == ' ';) {
        uint32_t block = strtoul(at, &at, 10), instances = strtoul(at, &at, 10);
        if (instances && add_counter(profile, block, instances, strtoul(at, &at, 10))) continue;
        free(profile->events);
        free(profile);
        return NULL;
    }
    return profile;
}

/* The pool for kernel arguments is host memory that the GPU does not cache. */
static int pick_pool(handle candidate, void *unused) {
    (void)unused;
    uint32_t segment, flags;
    if (hsa.pool_info(candidate, POOL_SEGMENT, &segment) || segment != SEGMENT_GLOBAL ||
        hsa.pool_info(candidate, POOL_FLAGS, &flags) || !(flags & FLAG_KERNEL_ARGUMENTS))
        return 0;
    pool = candidate;
    return STOP_VISITING;
}

static void read_choice(void) {
    const char *kernels = secure_getenv(SETTING("KERNELS"));
    char *range = secure_getenv(SETTING("DISPATCHES"));
    first = range ? strtoull(range, &range, 10) : 1;
    last = range ? strtoull(range, NULL, 10) : UINT64_MAX;
    if (!first) first = 1;
    if (patterns || !kernels || !(patterns = strdup(kernels))) return;
    patterns_size = strlen(patterns) + 1;
    for (char *at = patterns; (at = strchr(at, '\n'));) *at++ = 0;
}

void counters_start(void) {
    const char *setting = secure_getenv(SETTING("COUNTERS"));
    if (!setting) return;
    read_choice();
    pool = 0;
    hsa.iterate_pools(first_cpu, pick_pool, NULL);
    if (!pool || hsa.extension_table(AQLPROFILE, 1, sizeof library, &library) || !library.start ||
        !library.stop || !library.read || !library.info || !library.iterate) {
        notice("the job's runtime cannot load libhsa-amd-aqlprofile64.so, so GPU counters are off: "
               "put its folder in the job's LD_LIBRARY_PATH");
        return;
    }
    for (struct gpu *gpu = gpus; gpu < gpus + gpu_count; gpu++)
        if (!(gpu->profile = profile_for(gpu->architecture, setting)))
            notice("the counters were not checked for %s, so they are off on that GPU",
                   gpu->architecture);
}

void counters_stop(void) {
    for (struct gpu *gpu = gpus; gpu < gpus + gpu_count; gpu++) {
        struct profile *profile = gpu->profile;
        if (!profile) continue;
        for (struct reading *reading; (reading = profile->spare); free_reading(reading))
            profile->spare = reading->next;
        if (profile->enabling.commands.memory) hsa.release(profile->enabling.commands.memory);
        free(profile->events);
        free(profile);
        gpu->profile = NULL;
    }
}
