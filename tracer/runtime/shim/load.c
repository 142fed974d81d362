/* The entry points that the runtime calls, and the thread that looks for finished work. */
#include "shim.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define BUSY_PAUSE_NS 1000000
#define CHECK_EVERY_NS 100000000 /* for the tracer; also how long it takes to become idle */
#define POPULATE_WRITE 23 /* madvise, from Linux 5.14 */

static __thread struct thread thread;
static struct {
    pthread_t thread;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool running, idle, woken;
} collector;

struct thread *this_thread(void) {
    if (!thread.tid) thread.tid = syscall(SYS_gettid);
    return &thread;
}

/* The job's signals must keep going to the job's own threads. */
bool start_thread(pthread_t *started, void *(*run)(void *), void *argument) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool ok = !pthread_create(started, NULL, run, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (ok) pthread_setname_np(*started, "kfd-tracer");
    return ok;
}

bool collect(void) {
    if (!LOAD(&state.hooked)) return false;
    callbacks_keep();
    bool kernels = dispatches_collect();
    return copies_collect() || kernels;
}

void collect_soon(void) {
    if (!__atomic_load_n(&collector.idle, __ATOMIC_SEQ_CST)) return;
    pthread_mutex_lock(&collector.lock);
    STORE(&collector.idle, false);
    collector.woken = true;
    pthread_cond_signal(&collector.changed);
    pthread_mutex_unlock(&collector.lock);
}

static size_t buffer_bytes(void) { return (ring.log - (uint8_t *)ring.header) & ~(size_t)0xffff; }

/* Takes the page faults of a new buffer here and not in the job's calls. Gives how far it got. */
static size_t touch_buffer(size_t done) {
    size_t size = buffer_bytes(), step = 1 << 20;
    if (done >= size) return done;
    if (step > size - done) step = size - done;
    return madvise((char *)ring.header + done, step, POPULATE_WRITE) ? size : done + step;
}

static void *run_collector(void *unused) {
    int64_t busy_at = now_ns(), checked_at = busy_at;
    size_t touched = 0;
    pthread_mutex_lock(&collector.lock);
    while (collector.running) {
        pthread_mutex_unlock(&collector.lock);
        touched = touch_buffer(touched);
        int64_t now = now_ns();
        /* Set before looking, so that work which comes just after is sure to wake us. */
        __atomic_store_n(&collector.idle, now - busy_at > CHECK_EVERY_NS, __ATOMIC_SEQ_CST);
        if (collect() || touched < buffer_bytes()) {
            busy_at = now;
            STORE(&collector.idle, false);
        }
        if (now - checked_at > CHECK_EVERY_NS) {
            checked_at = now;
            link_check();
            if (is_recording()) callbacks_attach(false);
        }
        pthread_mutex_lock(&collector.lock);
        struct timespec until;
        clock_gettime(CLOCK_MONOTONIC, &until);
        until.tv_nsec += LOAD(&collector.idle) ? CHECK_EVERY_NS : BUSY_PAUSE_NS;
        until.tv_sec += until.tv_nsec / 1000000000;
        until.tv_nsec %= 1000000000;
        if (collector.running) pthread_cond_timedwait(&collector.changed, &collector.lock, &until);
        if (collector.woken) busy_at = now_ns();
        collector.woken = false;
    }
    pthread_mutex_unlock(&collector.lock);
    collect();
    link_check();
    return unused;
}

static void start_collector(void) {
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&collector.changed, &attributes);
    pthread_mutex_init(&collector.lock, NULL);
    collector.running = true;
    if (start_thread(&collector.thread, run_collector, NULL)) return;
    collector.running = false;
    notice("the job cannot start another thread, so kernels are recorded only when it waits for "
           "them: raise its limit (ulimit -u)");
}

/* At exit our hooks go on working, but no thread of ours may meet the runtime's destructors.
 * exit() may be called from a signal handler, over a lock of ours, so this waits only so long. */
static void stop_collector(void) {
    if (!LOAD(&state.hooked) || !LOAD(&collector.running)) return;
    pthread_mutex_lock(&collector.lock);
    bool was_running = collector.running;
    collector.running = false;
    pthread_cond_signal(&collector.changed);
    pthread_mutex_unlock(&collector.lock);
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_sec += 2;
    if (was_running) pthread_timedjoin_np(collector.thread, NULL, &until);
}

static void on_exit_of_process(void) {
    if (LOAD(&state.linked)) STORE(&ring.header->exited, 1);
    stop_collector();
}

/* The runtime does not survive a fork. A child that starts it afresh is linked afresh. */
static void leave_parent(void) {
    libraries_unlock();
    link_forget();
    hip_forget();
    ranges_forget();
    callbacks_forget();
    state.hooked = collector.running = false;
    state.forked = true;
    state.forks++;
    thread = (struct thread){0};
}

/* HIP calls this too, and may be loaded only after something else has started the runtime. */
static int init(void) {
    int status = hsa.init();
    if (!status && is_recording()) callbacks_attach(true);
    return status;
}

/* By the time that ROCm 7 unloads us it refuses to destroy a signal, and a build with assertions
 * then reports ours as the job's leak. */
static int shut_down(void) {
    if (LOAD(&state.hooked)) {
        dispatches_collect();
        dispatches_free_spares();
    }
    return hsa.shut_down();
}

static void stay_loaded(void) {
    Dl_info self;
    if (dladdr(&collector, &self)) dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
    pthread_atfork(libraries_lock, libraries_unlock, leave_parent);
    atexit(on_exit_of_process);
}

EXPORT bool OnLoad(struct table *root, uint64_t version, uint64_t failures, const char **failed) {
    (void)version, (void)failures, (void)failed;
    static bool loaded_before;
    if (!loaded_before) stay_loaded();
    if (!loaded_before || state.forked) {
        state.forked = false;
        ring = (struct ring){0};
        link_open();
    }
    loaded_before = true;
    if (!is_recording() || !tables_read(root)) return true;
    agents_start();
    counters_start();
    code_start();
    signals_start();
    handlers_start();
    copies_start();
    queues_start();
    stacks_start();
    allocations_start();
    HOOK(init, init);
    HOOK(shut_down, shut_down);
    STORE(&state.hooked, true);
    callbacks_attach(true);
    start_collector();
    return true;
}

/* The runtime restores its tables itself. */
EXPORT void OnUnload(void) {
    if (!LOAD(&state.hooked)) return;
    stop_collector();
    collect();
    STORE(&state.hooked, false);
    queues_stop();
    dispatches_stop();
    counters_stop();
    copies_stop();
    signals_stop();
    code_stop();
}
