/* Copies. Each keeps the job's own signal, so the job's timing of it is untouched, and we read the
 * same stamps before the signal is used again. Copies that share a signal overwrite each other's
 * stamps, and so have no duration. */
#include "shim.h"

#include <stdlib.h>

#define MAX_RUNNING 16384
#define CLOCK_SLACK_NS 1000000000
enum { HOST_TO_DEVICE = 1, DEVICE_TO_HOST };
enum { BATCH_LINEAR, BATCH_BROADCAST, BATCH_SWAP, BATCH_LAST_KNOWN = 5 };

struct copy {
    struct copy *next, **link; /* among all that are running */
    struct copy *sibling;      /* on the same signal */
    struct watch *watch;
    struct signal *signal;
    int64_t first_value, submitted_ns;
    uint32_t slot;
    bool shared, submitting;
};

static struct copy *running;
static uint32_t running_count;
static bool timing;

static uint32_t begin(uint64_t size, uint32_t from, uint32_t to, int64_t time_ns) {
    struct thread *thread = this_thread();
    uint32_t slot = ring_reserve(&ring, &thread->run, COPY);
    if (slot == NO_SLOT) return slot;
    ring.entries[slot] = (struct entry){
        .type = COPY, .time_ns = time_ns, .duration_ns = NO_TIME, .tid = thread->tid,
        .correlation_id = thread->call ? thread->call : NO_U64,
        .size_bytes = size, .gpu_id = from, .dst_gpu_id = to};
    ring_begin(&ring, slot);
    return slot;
}

static void finish(struct copy *copy, int outcome) {
    struct copy **link = &copy->watch->copies;
    while (*link != copy) link = &(*link)->sibling;
    *link = copy->sibling;
    if ((*copy->link = copy->next)) copy->next->link = copy->link;
    STORE(&running_count, running_count - 1);
    if (copy->slot != NO_SLOT) {
        ring.entries[copy->slot].outcome = outcome;
        ring_finish(&ring, copy->slot);
    }
    free(copy);
}

/* Asked for the times of a copy that has none yet, some builds of the runtime complain on stderr. */
static bool is_stamped(struct signal *signal) {
    if (LOAD(&signal->engine_end)) return LOAD(&signal->engine_start);
    return LOAD(&signal->ticks[0]) && LOAD(&signal->ticks[1]);
}

/* The stamps tell better than the value, which the job may have set again already. */
static bool has_finished(const struct copy *copy) {
    if (copy->submitting) return false;
    int64_t value = LOAD(&copy->signal->value);
    if (copy->shared) return value <= 0;
    uint64_t times[2];
    if (is_stamped(copy->signal) && !hsa.copy_time((uintptr_t)copy->signal, times)) {
        int64_t start = system_ns(times[0]), end = system_ns(times[1]);
        if (start > copy->submitted_ns - CLOCK_SLACK_NS && start <= end &&
            end < now_ns() + CLOCK_SLACK_NS && copy->slot != NO_SLOT) {
            ring.entries[copy->slot].time_ns = start;
            ring.entries[copy->slot].duration_ns = end - start;
            return true;
        }
    }
    return value < copy->first_value;
}

void copies_settle(struct watch *watch, enum occasion occasion) {
    for (struct copy *copy = watch->copies, *next; copy; copy = next) {
        next = copy->sibling;
        if (has_finished(copy)) {
            finish(copy, OUTCOME_COMPLETE);
        } else if (occasion == SIGNAL_DESTROYED) {
            finish(copy, OUTCOME_ORPHANED);
        } else if (copy->shared && !copy->submitting) {
            break; /* and so are all the older ones */
        } else if (occasion == SIGNAL_REUSED) {
            copy->shared = true;
        }
    }
}

bool copies_collect(void) {
    if (!LOAD(&running_count)) return false;
    pthread_mutex_lock(&signals_lock);
    for (struct copy *copy = running, *next; copy; copy = next) {
        next = copy->next;
        if (has_finished(copy)) finish(copy, OUTCOME_COMPLETE);
    }
    pthread_mutex_unlock(&signals_lock);
    return true;
}

static struct copy *before_submitting(handle signal, uint64_t size) {
    if (!LOAD(&state.hooked) || !signal || !size) return NULL;
    bool recording = is_recording();
    /* Not at start-up: this makes the runtime set up its copy engines. */
    if (recording && !LOAD(&timing)) STORE(&timing, !hsa.time_copies(true));
    pthread_mutex_lock(&signals_lock);
    struct watch *watch = watch_of(signal, recording);
    if (watch) {
        copies_settle(watch, SIGNAL_REUSED);
        watch->dispatch_id = watch->ticks[1] = 0;
    }
    struct copy *copy = recording && watch && running_count < MAX_RUNNING ? malloc(sizeof *copy) : NULL;
    if (copy) {
        struct signal *stamped = signal_at(signal);
        *copy = (struct copy){.next = running, .link = &running, .sibling = watch->copies,
                              .watch = watch, .signal = stamped, .slot = NO_SLOT,
                              .first_value = LOAD(&stamped->value), .submitted_ns = now_ns(),
                              .shared = watch->copies != NULL, .submitting = true};
        /* Stamps from an earlier use must not pass for this copy's. */
        if (!copy->shared) stamped->ticks[0] = stamped->ticks[1] = 0;
        if (running) running->link = &copy->next;
        running = watch->copies = copy;
        STORE(&running_count, running_count + 1);
    } else if (recording) {
        ring_lose(&ring, COPY);
    }
    pthread_mutex_unlock(&signals_lock);
    return copy;
}

/* Another thread may have seen the copy finish and destroyed its signal, so look it up again. */
static int submitted(int status, struct copy *copy, handle signal, uint64_t size, uint32_t from,
                     uint32_t to) {
    if (!copy) return status;
    pthread_mutex_lock(&signals_lock);
    struct watch *watch = watch_of(signal, false);
    struct copy *found = watch ? watch->copies : NULL;
    while (found && found != copy) found = found->sibling;
    if (found && status) {
        finish(copy, OUTCOME_ORPHANED); /* it has no entry, and so leaves no record */
    } else if (found) {
        copy->slot = begin(size, from, to, copy->submitted_ns);
        copy->submitting = false;
    } else if (!status) {
        ring_lose(&ring, COPY);
    }
    pthread_mutex_unlock(&signals_lock);
    collect_soon();
    return status;
}

static int copy_later(void *to, handle to_agent, const void *from, handle from_agent, size_t size,
                      uint32_t count, const handle *after, handle done) {
    struct copy *copy = before_submitting(done, size);
    int status = hsa.copy(to, to_agent, from, from_agent, size, count, after, done);
    return submitted(status, copy, done, size, gpu_id_of(from_agent), gpu_id_of(to_agent));
}

static int copy_on_engine(void *to, handle to_agent, const void *from, handle from_agent,
                          size_t size, uint32_t count, const handle *after, handle done, int engine,
                          bool force) {
    struct copy *copy = before_submitting(done, size);
    int status =
        hsa.copy_on_engine(to, to_agent, from, from_agent, size, count, after, done, engine, force);
    return submitted(status, copy, done, size, gpu_id_of(from_agent), gpu_id_of(to_agent));
}

static int copy_box(void *const *to, const void *to_offset, void *const *from,
                    const void *from_offset, const uint32_t *range, handle agent, int direction,
                    uint32_t count, const handle *after, handle done) {
    uint64_t size = to && from && range ? (uint64_t)range[0] * range[1] * range[2] : 0;
    struct copy *copy = before_submitting(done, size);
    int status =
        hsa.copy_box(to, to_offset, from, from_offset, range, agent, direction, count, after, done);
    if (!copy) return status;
    return submitted(status, copy, done, size, direction == HOST_TO_DEVICE ? 0 : gpu_id_at(*from),
                     direction == DEVICE_TO_HOST ? 0 : gpu_id_at(*to));
}

/* One record stands for a whole operation, since its parts share one signal and so one time. */
struct batched_copy {
    struct copy *copy;
    uint64_t size;
    uint32_t to;
};

static struct batched_copy measure(const struct copy_request *request) {
    struct batched_copy found = {0};
    if (!request->entries) {
        found.size = request->size + (request->type == BATCH_SWAP ? request->size_back : 0);
        found.to = gpu_id_of(request->to_agent);
        return found;
    }
    bool has_one_size = request->type == BATCH_BROADCAST;
    if (!request->to_agents || !request->sizes) return found; /* the runtime will refuse it */
    found.to = gpu_id_of(request->to_agents[0]);
    for (unsigned i = 0; i < request->entries; i++) {
        found.size += has_one_size ? request->size : request->sizes[i];
        if (gpu_id_of(request->to_agents[i]) != found.to) found.to = NO_U32;
    }
    if (request->type == BATCH_SWAP) found.size *= 2;
    return found;
}

static bool is_known(const struct copy_request *request) {
    if (request->version != 1 || request->type > BATCH_LAST_KNOWN) return false;
    return request->type <= BATCH_SWAP || !request->entries;
}

static int copy_batch(const struct copy_request *requests, uint32_t count, uint32_t after_count,
                      const handle *after) {
    /* Another version's requests may have another size, so only the first can be looked at. */
    bool readable = requests && count && requests[0].version == 1;
    struct batched_copy *batch = readable ? calloc(count, sizeof *batch) : NULL;
    for (uint32_t i = 0; batch && i < count; i++) {
        if (is_known(&requests[i])) batch[i] = measure(&requests[i]);
        batch[i].copy = before_submitting(requests[i].done, batch[i].size);
    }
    int status = hsa.copy_batch(requests, count, after_count, after);
    for (uint32_t i = 0; i < count; i++) {
        if (batch && is_known(&requests[i]) && requests[i].done)
            submitted(status, batch[i].copy, requests[i].done, batch[i].size,
                      gpu_id_of(requests[i].from_agent), batch[i].to);
        else if (!status && is_recording())
            ring_lose(&ring, COPY);
    }
    free(batch);
    return status;
}

/* This one has no signal: it is timed on the host. */
static int copy_now(void *to, const void *from, size_t size) {
    bool recording = size && to && from && is_recording();
    uint32_t source = recording ? gpu_id_at(from) : 0, target = recording ? gpu_id_at(to) : 0;
    int64_t start = now_ns();
    uint32_t slot = recording ? begin(size, source, target, start) : NO_SLOT;
    int status = hsa.copy_now(to, from, size);
    if (slot == NO_SLOT) return status;
    if (status)
        ring.entries[slot].outcome = OUTCOME_ORPHANED;
    else
        ring.entries[slot].duration_ns = now_ns() - start;
    ring_finish(&ring, slot);
    return status;
}

/* HIP turns timing on and off around its own measurements. */
static int time_copies(bool on) { return hsa.time_copies(on || LOAD(&timing)); }

void copies_start(void) {
    running = NULL;
    running_count = timing = 0;
    HOOK(copy, copy_later);
    HOOK(copy_on_engine, copy_on_engine);
    HOOK(copy_box, copy_box);
    HOOK(copy_batch, copy_batch);
    HOOK(copy_now, copy_now);
    HOOK(time_copies, time_copies);
}

void copies_stop(void) {
    while (running) finish(running, OUTCOME_ORPHANED);
}
