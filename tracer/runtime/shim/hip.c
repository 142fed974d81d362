/* HIP's calls, through the one callback that it offers to tracers. */
#include "shim.h"

#include <dlfcn.h>
#include <link.h>
#include <string.h>

#define MAX_OPERATIONS 4096
#define IDS_AT_ONCE 64
#define HIP_6_TAIL 1520 /* the same in every release of HIP 6 */
enum { UNNAMED, NAMED, NAMED_AND_WAITS };

static struct {
    bool found, registered;
    size_t tail;
    const char *path;
    void (*set_callback)(hip_callback callback);
    const char *(*name_of)(uint32_t operation);
} hip;
static uint8_t operations[MAX_OPERATIONS];
static uint64_t last_call;

static void name(uint32_t operation) {
    const char *text = hip.name_of(operation);
    if (!text || !ring_log(&ring, LOG_NAME, (uint64_t[]){operation}, 1, text)) return;
    bool waits = strstr(text, "Synchronize") || strstr(text, "Query") ||
                 (strstr(text, "Memcpy") && !strstr(text, "Async"));
    STORE(&operations[operation], waits ? NAMED_AND_WAITS : NAMED);
}

static void on_exit_of_call(uint32_t operation, char *data) {
    struct hip_tail *tail = (struct hip_tail *)(data + hip.tail);
    if (tail->ours[0] >> 32 != state.forks) return; /* the call began in our parent */
    uint32_t slot = tail->ours[0];
    this_thread()->call = tail->ours[1];
    if (slot != NO_SLOT) {
        ring.entries[slot].duration_ns = now_ns() - ring.entries[slot].time_ns;
        ring_finish(&ring, slot);
    }
    /* The job now knows that work has finished, so the buffer should too. */
    if (LOAD(&operations[operation]) == NAMED_AND_WAITS) collect();
}

/* Anything but 0 tells HIP to go on as if there were no tracer. */
static int on_call(uint32_t domain, uint32_t operation, char *data) {
    if (domain != HIP_API_DOMAIN || operation >= MAX_OPERATIONS || !data || !is_recording()) return -1;
    if (LOAD(&operations[operation]) == UNNAMED) name(operation);
    struct thread *thread = this_thread();
    if (thread->next_call == thread->last_call) {
        thread->next_call = ADD(&last_call, IDS_AT_ONCE);
        thread->last_call = thread->next_call + IDS_AT_ONCE;
    }
    uint32_t slot = ring_reserve(&ring, &thread->run, API_CALL);
    *(struct hip_tail *)(data + hip.tail) = (struct hip_tail){
        {(uint64_t)state.forks << 32 | slot, thread->call}, NULL, on_exit_of_call};
    *(uint64_t *)data = thread->call = ++thread->next_call;
    if (slot != NO_SLOT) {
        struct entry *entry = &ring.entries[slot];
        entry->correlation_id = thread->call;
        entry->tid = thread->tid;
        entry->name = operation;
        entry->outcome = OUTCOME_COMPLETE;
        entry->time_ns = now_ns();
        ring_begin(&ring, slot);
    }
    return 0;
}

static bool has_rival(void) {
    void *roctracer = open_loaded("libroctracer64");
    if (!roctracer) return false;
    dlclose(roctracer);
    notice("the job has loaded roctracer, and HIP has room for one tracer only, so its calls are "
           "left to roctracer; kernels and copies are still recorded");
    return true;
}

void hip_check_rival(void) {
    if (LOAD(&hip.registered) && has_rival()) STORE(&hip.registered, false);
}

static bool turn_on(size_t tail) {
    if (has_rival()) return false;
    hip.tail = tail;
    hip.set_callback(on_call);
    STORE(&hip.registered, true);
    return true;
}

static void *measure_and_turn_on(void *unused) {
    size_t tail = hip_measure_tail(hip.path);
    if (!tail)
        notice("the callback layout of %s could not be established, so HIP calls are not "
               "recorded; kernels and copies are", hip.path);
    else if (turn_on(tail))
        notice("the callback layout of %s had to be measured, so the job's first HIP calls are "
               "not recorded", hip.path);
    return unused;
}

static bool is_hip_6(const struct link_map *library) {
    uintptr_t strings = 0, soname = 0;
    for (const ElfW(Dyn) *tag = library->l_ld; tag->d_tag; tag++) {
        if (tag->d_tag == DT_STRTAB) strings = tag->d_un.d_ptr;
        if (tag->d_tag == DT_SONAME) soname = tag->d_un.d_val;
    }
    if (strings < library->l_addr) strings += library->l_addr; /* not every loader relocates it */
    return soname && !strcmp((const char *)(strings + soname), "libamdhip64.so.6");
}

/* HIP is in the middle of starting, so none of its calls can be made from here. */
void hip_attach(void) {
    void *library = LOAD(&hip.found) ? NULL : open_loaded("libamdhip64");
    struct link_map *map;
    if (!library || __atomic_exchange_n(&hip.found, true, __ATOMIC_ACQ_REL)) return;
    hip.set_callback = dlsym(library, "hipRegisterTracerCallback");
    hip.name_of = dlsym(library, "hipApiName");
    if (!hip.set_callback || !hip.name_of || dlinfo(library, RTLD_DI_LINKMAP, &map)) {
        notice("this version of HIP has no callback for tracers, so its calls are not recorded; "
               "kernels and copies are");
        return;
    }
    hip.path = map->l_name;
    pthread_t thread;
    if (is_hip_6(map))
        turn_on(HIP_6_TAIL);
    else if (has_rival())
        return;
    else if (start_thread(&thread, measure_and_turn_on, NULL))
        pthread_detach(thread);
    else
        notice("the job cannot start another thread, so HIP calls are not recorded");
}

void hip_forget(void) { memset(operations, UNNAMED, sizeof operations); }
