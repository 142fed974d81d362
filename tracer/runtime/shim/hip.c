/* HIP's calls, through the one callback that it offers to tracers.
 *
 * HIP calls it as each call begins, with room on the caller's stack: a correlation id, the call's
 * arguments, and a `hip_tail`. If the tail has an `on_entry`, HIP fills in the arguments and calls
 * that. It calls `on_exit` as the call returns. */
#include "shim.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>

#define MAX_OPERATIONS 4096
#define IDS_AT_ONCE 64
#define KNOWN_TAIL 1520 /* the same in every release of HIP 6, and up to 7.2 */
#define ARGUMENTS_AT 16
#define MAX_SHARED_DEPTH 16

enum role { UNNAMED, PLAIN, WAITS, LAUNCHES, BEGINS_CAPTURE, ENDS_CAPTURE };

static struct {
    bool found;
    size_t tail;
    uintptr_t code_start, code_size;
    const char *(*name_of)(uint32_t operation);
} hip;
static struct {
    uint8_t role, allocator;
} operations[MAX_OPERATIONS];
static uint64_t last_call;
static int captures; /* streams whose launches go into a graph, and so make no kernel now */

static struct hip_tail *tail_of(char *data) { return (struct hip_tail *)(data + hip.tail); }

static enum role role_of(const char *name) {
    if (strstr(name, "Synchronize") || strstr(name, "Query")) return WAITS;
    if (strstr(name, "Memcpy") && !strstr(name, "Async")) return WAITS;
    if (strstr(name, "StreamBeginCapture")) return BEGINS_CAPTURE;
    if (strstr(name, "StreamEndCapture")) return ENDS_CAPTURE;
    if (strstr(name, "Launch") && (strstr(name, "Kernel") || strstr(name, "Graph"))) return LAUNCHES;
    return PLAIN;
}

/* If the log is full, the next call tries again. */
static void name(uint32_t operation) {
    const char *text = hip.name_of(operation);
    if (!text || !ring_log(&ring, LOG_NAME, (uint64_t[]){operation}, 1, text)) return;
    STORE(&operations[operation].allocator, allocations_classify(text));
    STORE(&operations[operation].role, role_of(text));
}

/* The tracer tells from this count when the job launches kernels that we do not see. */
static void count_launches(enum role role) {
    if (role == BEGINS_CAPTURE) ADD(&captures, 1);
    if (role == ENDS_CAPTURE && LOAD(&captures) > 0) ADD(&captures, -1);
    if (role == LAUNCHES && LOAD(&captures) <= 0)
        STORE(&ring.header->launches, LOAD(&ring.header->launches) + 1);
}

static void on_entry_of_allocator(uint32_t operation, char *data) {
    allocations_enter(LOAD(&operations[operation].allocator), (uintptr_t *)(data + ARGUMENTS_AT));
}

static void on_exit_of_call(uint32_t operation, char *data) {
    struct hip_tail *tail = tail_of(data);
    if (tail->ours[0] >> 32 != state.forks) return; /* the call began in our parent */
    uint32_t slot = tail->ours[0];
    if (slot != NO_SLOT) {
        ring.entries[slot].duration_ns = now_ns() - ring.entries[slot].time_ns;
        ring_finish(&ring, slot);
    }
    if (tail->on_entry)
        allocations_exit(LOAD(&operations[operation].allocator), (uintptr_t *)(data + ARGUMENTS_AT));
    this_thread()->call = tail->ours[1];
    /* The job now knows that work has finished, so the buffer should too. */
    if (LOAD(&operations[operation].role) == WAITS) collect();
}

static void begin_call(uint32_t operation, struct hip_tail *tail) {
    if (LOAD(&operations[operation].role) == UNNAMED) name(operation);
    enum role role = LOAD(&operations[operation].role);
    if (role >= LAUNCHES) count_launches(role);
    struct thread *thread = this_thread();
    if (thread->next_call == thread->last_call) {
        thread->next_call = ADD(&last_call, IDS_AT_ONCE);
        thread->last_call = thread->next_call + IDS_AT_ONCE;
    }
    uint32_t slot = ring_reserve(&ring, &thread->run, API_CALL);
    *tail = (struct hip_tail){{(uint64_t)state.forks << 32 | slot, thread->call}, NULL, on_exit_of_call};
    if (LOAD(&operations[operation].allocator)) tail->on_entry = on_entry_of_allocator;
    thread->call = ++thread->next_call;
    if (slot == NO_SLOT) return;
    struct entry *entry = &ring.entries[slot];
    entry->correlation_id = thread->call;
    entry->tid = thread->tid;
    entry->name = operation;
    entry->outcome = OUTCOME_COMPLETE;
    entry->time_ns = now_ns();
    ring_begin(&ring, slot);
}

/* ---- a call that roctracer follows too. It keeps the tail's data, and ours waits here. ---- */

static __thread struct shared_call {
    struct hip_tail ours, rivals;
} shared_calls[MAX_SHARED_DEPTH];
static __thread unsigned shared_depth;

static void on_exit_of_shared_call(uint32_t operation, char *data) {
    struct shared_call *call = &shared_calls[shared_depth - 1];
    if (call->rivals.on_exit) call->rivals.on_exit(operation, data);
    *tail_of(data) = call->ours;
    shared_depth--;
    on_exit_of_call(operation, data);
}

/* roctracer chooses its exit function only in its entry function. */
static void on_entry_of_shared_call(uint32_t operation, char *data) {
    struct shared_call *call = &shared_calls[shared_depth - 1];
    struct hip_tail *tail = tail_of(data);
    if (call->rivals.on_entry) {
        tail->on_exit = call->rivals.on_exit;
        call->rivals.on_entry(operation, data);
        call->rivals.on_exit = tail->on_exit;
        tail->on_exit = on_exit_of_shared_call;
    }
    if (call->ours.on_entry) call->ours.on_entry(operation, data);
}

static void begin_shared_call(uint32_t operation, struct hip_tail *tail) {
    if (shared_depth == MAX_SHARED_DEPTH) {
        ring_lose(&ring, API_CALL);
        return;
    }
    struct shared_call *call = &shared_calls[shared_depth++];
    call->rivals = *tail;
    begin_call(operation, &call->ours);
    tail->on_entry = on_entry_of_shared_call;
    tail->on_exit = on_exit_of_shared_call;
}

/* Anything but 0 tells HIP to go on as if there were no tracer. */
static int on_call(uint32_t domain, uint32_t operation, char *data) {
    tracer_callback rival = LOAD(&hip_slot.rival);
    int rivals_answer = rival ? rival(domain, operation, data) : -1;
    if (domain != HIP_API_DOMAIN || operation >= MAX_OPERATIONS || !data || !is_recording())
        return rivals_answer;
    if (rivals_answer == 0) {
        begin_shared_call(operation, tail_of(data));
    } else {
        *(uint64_t *)data = 0; /* an id of ours would turn up in roctracer's records of kernels */
        begin_call(operation, tail_of(data));
    }
    return 0;
}

/* ---- attaching ---- */

static void set_rival(tracer_callback rival) { STORE(&hip_slot.rival, rival); }

struct callback_slot hip_slot = {
    .library_stem = "libamdhip64", .setter_name = "hipRegisterTracerCallback",
    .records = "HIP calls and allocations", .lost_type = API_CALL,
    .ours = on_call, .set_rival = set_rival};

static void *measure_and_turn_on(void *unused) {
    hip.tail = trial_find_hip_tail(hip_slot.path);
    if (!hip.tail)
        notice("the callback layout of %s could not be established, so HIP calls and allocations "
               "are not recorded; kernels and copies are", hip_slot.path);
    else if (callback_take(&hip_slot))
        notice("the callback layout of %s had to be measured, so the job's first HIP calls and "
               "allocations are not recorded", hip_slot.path);
    return unused;
}

static const char *soname_of(void *library) {
    struct link_map *map;
    if (dlinfo(library, RTLD_DI_LINKMAP, &map)) return "";
    uintptr_t strings = 0, soname = 0;
    for (const ElfW(Dyn) *tag = map->l_ld; tag->d_tag; tag++) {
        if (tag->d_tag == DT_STRTAB) strings = tag->d_un.d_ptr;
        if (tag->d_tag == DT_SONAME) soname = tag->d_un.d_val;
    }
    if (strings < map->l_addr) strings += map->l_addr; /* not every loader relocates it */
    return soname ? (const char *)(strings + soname) : "";
}

/* Releases of HIP 7 are still coming, and a later one could move the tail. */
static bool has_known_tail(void *library) {
    const char *soname = soname_of(library);
    if (!strcmp(soname, "libamdhip64.so.6")) return true;
    return !strcmp(soname, "libamdhip64.so.7") && !quirks.untested;
}

/* HIP is in the middle of starting, so none of its calls can be made from here. */
void hip_attach(void) {
    if (LOAD(&hip.found) || !is_loaded(hip_slot.library_stem)) return;
    if (__atomic_exchange_n(&hip.found, true, __ATOMIC_ACQ_REL)) return;
    void *library = callback_find(&hip_slot);
    if (!library) return;
    struct segment code;
    if (find_segment((uintptr_t)dlsym(library, "hipMalloc"), &code)) {
        hip.code_start = code.start;
        STORE(&hip.code_size, code.size);
    }
    hip.name_of = dlsym(library, "hipApiName");
    pthread_t thread;
    if (!hip_slot.set || !hip.name_of) {
        notice("this version of HIP has no callback for tracers, so its calls and allocations are "
               "not recorded; kernels and copies are");
    } else if (has_known_tail(library)) {
        hip.tail = KNOWN_TAIL;
        callback_take(&hip_slot);
    } else if (start_thread(&thread, measure_and_turn_on, NULL)) {
        pthread_detach(thread);
    } else {
        notice("the job cannot start another thread, so HIP calls and allocations are not recorded");
    }
}

bool is_hip_code(uintptr_t address) {
    uintptr_t size = LOAD(&hip.code_size);
    return size && is_within(address, hip.code_start, size);
}

void hip_forget(void) { memset(operations, UNNAMED, sizeof operations); }
