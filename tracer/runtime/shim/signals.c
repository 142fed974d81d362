/* The job's own signals: what each was last used for, and the moments when the job looks at one. */
#include "shim.h"

#include <stdlib.h>
#include <string.h>

pthread_mutex_t signals_lock;
static struct map watches;

struct watch *watch_of(handle signal, bool create) {
    struct watch *watch = map_get(&watches, signal);
    if (watch || !create || !(watch = calloc(1, sizeof *watch))) return watch;
    if (map_put(&watches, signal, watch)) return watch;
    free(watch);
    return NULL;
}

void signal_used_by(handle signal, uint64_t dispatch_id) {
    pthread_mutex_lock(&signals_lock);
    struct watch *watch = watch_of(signal, dispatch_id);
    if (watch) {
        copies_settle(watch, SIGNAL_REUSED);
        watch->dispatch_id = dispatch_id;
        watch->ticks[1] = 0;
    }
    pthread_mutex_unlock(&signals_lock);
}

void signal_timed(handle signal, uint64_t dispatch_id, const uint64_t ticks[2]) {
    pthread_mutex_lock(&signals_lock);
    struct watch *watch = watch_of(signal, false);
    if (watch && watch->dispatch_id == dispatch_id) memcpy(watch->ticks, ticks, sizeof watch->ticks);
    pthread_mutex_unlock(&signals_lock);
}

/* The GPU stamped the job's signal with the times of our barrier packet. Give it the kernel's. */
static int dispatch_time(handle agent, handle signal, uint64_t out[2]) {
    if (LOAD(&state.hooked)) {
        dispatches_collect();
        pthread_mutex_lock(&signals_lock);
        struct watch *watch = watch_of(signal, false);
        if (watch && watch->ticks[1])
            memcpy(signal_at(signal)->ticks, watch->ticks, sizeof watch->ticks);
        pthread_mutex_unlock(&signals_lock);
    }
    return hsa.dispatch_time(agent, signal, out);
}

/* What the job has waited for is in the buffer before it goes on, even if it is killed next. */
static int64_t waited(handle signal, int64_t value) {
    if (!LOAD(&state.hooked)) return value;
    dispatches_collect();
    pthread_mutex_lock(&signals_lock);
    struct watch *watch = watch_of(signal, false);
    if (watch) copies_settle(watch, LOOKING);
    pthread_mutex_unlock(&signals_lock);
    return value;
}

static int64_t wait_relaxed(handle signal, int test, int64_t value, uint64_t timeout, int hint) {
    return waited(signal, hsa.signal_wait[0](signal, test, value, timeout, hint));
}

static int64_t wait_acquire(handle signal, int test, int64_t value, uint64_t timeout, int hint) {
    return waited(signal, hsa.signal_wait[1](signal, test, value, timeout, hint));
}

static int signal_destroy(handle signal) {
    if (LOAD(&state.hooked)) {
        pthread_mutex_lock(&signals_lock);
        struct watch *watch = map_take(&watches, signal);
        if (watch) copies_settle(watch, SIGNAL_DESTROYED);
        pthread_mutex_unlock(&signals_lock);
        free(watch);
    }
    return hsa.signal_destroy(signal);
}

void signals_start(void) {
    pthread_mutex_init(&signals_lock, NULL);
    watches = (struct map){0};
    HOOK(dispatch_time, dispatch_time);
    HOOK(signal_wait[0], wait_relaxed);
    HOOK(signal_wait[1], wait_acquire);
    HOOK(signal_destroy, signal_destroy);
}

void signals_stop(void) { map_clear(&watches); }
