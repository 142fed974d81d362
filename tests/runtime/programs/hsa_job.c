/* usage: hsa_job STEP[:N]...   A job on the HSA runtime that checks its own results.
 * It has one small queue, so a storm fills it. The steps are in `steps`, at the end. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define BYTES 65536
#define THREADS 8
#define IN_ORDER (1 << HSA_PACKET_HEADER_BARRIER)
#define OK(call) expect((call) == HSA_STATUS_SUCCESS, #call)

static hsa_agent_t cpu, gpu;
static hsa_queue_t *queue, *second;
static hsa_executable_t executable;
static uint64_t scale, shift, hang;
static char *host, *back, *device;
static const hsa_signal_t none;
static unsigned queue_size = 64;

static void expect(int holds, const char *what) {
    if (!holds) fprintf(stderr, "hsa_job: failed: %s\n", what), _exit(1);
}

static hsa_status_t pick_agent(hsa_agent_t agent, void *unused) {
    hsa_device_type_t type;
    OK(hsa_agent_get_info(agent, HSA_AGENT_INFO_DEVICE, &type));
    *(type == HSA_DEVICE_TYPE_GPU ? &gpu : &cpu) = agent;
    return HSA_STATUS_SUCCESS;
}

static hsa_status_t allocate(hsa_amd_memory_pool_t pool, void *out) {
    OK(hsa_amd_memory_pool_allocate(pool, BYTES, 0, out));
    OK(hsa_amd_agents_allow_access(1, &gpu, NULL, *(void **)out));
    return HSA_STATUS_INFO_BREAK;
}

static hsa_status_t pick_kernel(hsa_executable_t e, hsa_executable_symbol_t symbol, void *unused) {
    char name[256] = "";
    uint64_t object;
    OK(hsa_executable_symbol_get_info(symbol, HSA_EXECUTABLE_SYMBOL_INFO_NAME, name));
    OK(hsa_executable_symbol_get_info(symbol, HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT, &object));
    if (strstr(name, ".kd")) *(strstr(name, "shift") ? &shift : strstr(name, "hang") ? &hang : &scale) = object;
    return HSA_STATUS_SUCCESS;
}

static void load(long n) {
    hsa_code_object_reader_t reader;
    OK(hsa_code_object_reader_create_from_file(open(getenv("ROCM_RIG_CODE_OBJECT"), O_RDONLY), &reader));
    OK(hsa_executable_create_alt(HSA_PROFILE_FULL, HSA_DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT, NULL, &executable));
    OK(hsa_executable_load_agent_code_object(executable, gpu, reader, NULL, NULL));
    OK(hsa_executable_freeze(executable, NULL));
    OK(hsa_executable_iterate_symbols(executable, pick_kernel, NULL));
}

static void unload(long n) { OK(hsa_executable_destroy(executable)); }

/* One at a time: the 6.3 runtime adds each queue to a vector without a lock, traced or not. */
static hsa_queue_t *new_queue(void) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    hsa_queue_t *made;
    pthread_mutex_lock(&lock);
    OK(hsa_queue_create(gpu, queue_size, HSA_QUEUE_TYPE_MULTI, NULL, NULL, UINT32_MAX, UINT32_MAX, &made));
    pthread_mutex_unlock(&lock);
    return made;
}

static void start(long n) {
    OK(hsa_init());
    OK(hsa_iterate_agents(pick_agent, NULL));
    queue = new_queue();
    hsa_amd_agent_iterate_memory_pools(cpu, allocate, &host);
    hsa_amd_agent_iterate_memory_pools(cpu, allocate, &back);
    hsa_amd_agent_iterate_memory_pools(gpu, allocate, &device);
    load(0);
}

static void stop(long n) {
    OK(hsa_queue_destroy(queue));
    OK(hsa_shut_down());
}

static hsa_signal_t new_signal(long value) {
    hsa_signal_t signal;
    OK(hsa_signal_create(value, 0, NULL, &signal));
    return signal;
}

static void wait_for(hsa_signal_t signal) {
    while (hsa_signal_wait_scacquire(signal, HSA_SIGNAL_CONDITION_EQ, 0, UINT64_MAX, HSA_WAIT_STATE_BLOCKED)) {}
}

/* The three ways to take places in a queue. With STORE, the index is raised after writing. */
static enum { ADD, SWAP, STORE } reserving;

static void reserve_by(long n) { reserving = n; }

static uint64_t reserve(hsa_queue_t *q, unsigned count) {
    uint64_t index = reserving == ADD ? hsa_queue_add_write_index_relaxed(q, count) : hsa_queue_load_write_index_relaxed(q);
    for (uint64_t seen; reserving == SWAP; index = seen)
        if ((seen = hsa_queue_cas_write_index_relaxed(q, index, index + count)) == index) break;
    while (index + count - hsa_queue_load_read_index_scacquire(q) > q->size) usleep(20);
    return index;
}

/* With no kernel, a barrier packet, which waits for `gate` if there is one. */
static void fill(hsa_queue_t *q, uint64_t index, uint64_t kernel, unsigned width, hsa_signal_t signal,
                 hsa_signal_t gate) {
    hsa_kernel_dispatch_packet_t packet = {.header = HSA_PACKET_TYPE_INVALID};
    if (kernel)
        packet = (hsa_kernel_dispatch_packet_t){
            .header = HSA_PACKET_TYPE_INVALID, .setup = 3, .kernel_object = kernel, .kernarg_address = host,
            .workgroup_size_x = 32, .workgroup_size_y = 2, .workgroup_size_z = 1,
            .grid_size_x = width, .grid_size_y = 4, .grid_size_z = 3};
    packet.completion_signal = signal;
    hsa_kernel_dispatch_packet_t *slot = (hsa_kernel_dispatch_packet_t *)q->base_address + index % q->size;
    *slot = packet;
    if (!kernel) ((hsa_barrier_and_packet_t *)slot)->dep_signal[0] = gate;
    int type = kernel ? HSA_PACKET_TYPE_KERNEL_DISPATCH : HSA_PACKET_TYPE_BARRIER_AND;
    __atomic_store_n(&slot->header, type | IN_ORDER, __ATOMIC_RELEASE);
}

static void ring(hsa_queue_t *q, uint64_t last) {
    if (reserving == STORE) hsa_queue_store_write_index_screlease(q, last + 1);
    hsa_signal_store_screlease(q->doorbell_signal, last);
}

static void submit(hsa_queue_t *q, uint64_t kernel, unsigned width, hsa_signal_t signal) {
    uint64_t index = reserve(q, 1);
    fill(q, index, kernel, width, signal, none);
    ring(q, index);
}

/* Every third kernel counts down one signal, which must be at 0 once a later barrier has passed. */
static void run_on(hsa_queue_t *q, long n, unsigned width) {
    hsa_signal_t counted = new_signal((n + 2) / 3), end = new_signal(1);
    for (long i = 0; i < n; i++) submit(q, i % 2 ? shift : scale, width ? width : 32 * (i % 100 + 1), i % 3 ? none : counted);
    submit(q, 0, 0, end);
    wait_for(end);
    expect(hsa_signal_load_scacquire(counted) == 0, "each kernel's signal comes before the barrier's");
    OK(hsa_signal_destroy(counted));
    OK(hsa_signal_destroy(end));
}

static void kernels(long n) { run_on(queue, n, 0); }

static void resize(long n) {
    queue_size = n;
    queue = new_queue();
}

static void finish_queue(void) {
    hsa_signal_t end = new_signal(1);
    submit(queue, 0, 0, end);
    wait_for(end);
}

/* Rings once for `count` kernels. Their widths count up, and every other one has a signal. */
static void submit_numbered(unsigned count) {
    static unsigned number;
    static hsa_signal_t counted;
    if (!counted.handle) counted = new_signal(1 << 30);
    uint64_t index = reserve(queue, count);
    for (unsigned i = 0; i < count; i++) fill(queue, index + i, scale, ++number, i % 2 ? none : counted, none);
    ring(queue, index + count - 1);
}

static void in_order(long n) {
    for (long i = 0; i < n; i++) submit_numbered(1);
    finish_queue();
}

static void batches(long n) {
    for (int i = 0; i < 8; i++) submit_numbered(n);
    finish_queue();
}

/* Nothing runs until all are submitted, as when the driver has stopped the queue. */
static void gated(long n) {
    hsa_signal_t gate = new_signal(1);
    uint64_t index = reserve(queue, 1);
    fill(queue, index, 0, 0, none, gate);
    hsa_signal_store_screlease(queue->doorbell_signal, index);
    for (long i = 0; i < n; i += 2) submit_numbered(2);
    hsa_signal_store_screlease(gate, 0);
    finish_queue();
}

/* ---- ROCm 10's functions, from next_runtime.c ---- */

/* Asks for a queue of 128 packets with priority `n` and a CU mask, and for one on a copy engine. */
static void next_queue(long n) {
    int (*create)(hsa_agent_t, void *, uint32_t) = dlsym(RTLD_DEFAULT, "hsa_amd_queue_create");
    uint32_t mask = 0xf0f;
    uint64_t requests[2][12] = {
        {1, 128 * 64 | (uint64_t)n << 32, [5] = (uintptr_t)&mask, (uint64_t)UINT32_MAX << 32, 32},
        {1 | 1ull << 32, 4096 | 1ull << 32}};
    OK(create(gpu, requests, 2));
    queue = (hsa_queue_t *)requests[0][4];
    expect(queue->size == 128 && requests[1][4] == 1, "both queues are as asked for");
}

static void extended(long n) {
    uint64_t index = reserve(queue, 1);
    hsa_signal_t done = new_signal(1);
    struct {
        uint16_t header;
        uint8_t format, setup;
        uint16_t workgroup[4];
        uint32_t clusters_x;
        uint16_t clusters_y, clusters_z;
        uint8_t workgroups[4];
        uint64_t segments, kernel, arguments, dependency, done;
    } *slot = (void *)((char *)queue->base_address + index % queue->size * 64);
    *slot = (__typeof__(*slot)){HSA_PACKET_TYPE_INVALID, 3, 3, {32, 2, 1}, 5, 7, 11, {2, 3, 1},
                                0, shift, (uintptr_t)host, 0, done.handle};
    __atomic_store_n(&slot->header, HSA_PACKET_TYPE_VENDOR_SPECIFIC | IN_ORDER, __ATOMIC_RELEASE);
    hsa_signal_store_screlease(queue->doorbell_signal, index);
    wait_for(done);
}

/* One plain copy to the GPU, and then a list of two back. */
static void batch_copies(long n) {
    int (*copy)(void *, uint32_t, uint32_t, void *) = dlsym(RTLD_DEFAULT, "hsa_amd_memory_async_batch_copy");
    hsa_signal_t there = new_signal(1), home = new_signal(1);
    uint64_t from[] = {(uintptr_t)device, (uintptr_t)device + 512}, to[] = {(uintptr_t)back, (uintptr_t)back + 512};
    uint64_t agents[] = {cpu.handle, cpu.handle}, sizes[] = {512, 1024};
    uint64_t requests[2][16] = {
        {1, there.handle, (uintptr_t)host, cpu.handle, gpu.handle, (uintptr_t)device, 4096},
        {1 | 2ull << 32, home.handle, (uintptr_t)from, gpu.handle, (uintptr_t)agents, (uintptr_t)to, (uintptr_t)sizes}};
    memset(host, 7, 4096);
    OK(copy(requests, 2, 0, NULL));
    wait_for(home);
    wait_for(there);
    expect(back[1535] == 7, "the bytes come back");
}

static void pin_and_release(long n) {
    void *memory = aligned_alloc(4096, 8192), *pinned;
    OK(hsa_amd_memory_lock(memory, 8192, NULL, 0, &pinned));
    OK(hsa_amd_memory_unlock(memory));
    OK(hsa_amd_memory_pool_free(device));
    printf("%lu %lu %lu %lu\n", (uintptr_t)host, (uintptr_t)back, (uintptr_t)device, (uintptr_t)memory);
}

/* A thread's kernels have its id as their width. */
static void *shared_queue_thread(void *n) { return run_on(queue, (long)n, gettid()), NULL; }

static void *own_queue_thread(void *n) {
    hsa_queue_t *own = new_queue();
    run_on(own, (long)n, gettid());
    OK(hsa_queue_destroy(own));
    return NULL;
}

static void in_threads(void *(*run)(void *), long n) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, run, (void *)n);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
}

static void threads(long n) { in_threads(shared_queue_thread, n); }
static void queues(long n) { in_threads(own_queue_thread, n); }

static void copies(long n) {
    hsa_signal_t done = new_signal(1);
    for (long i = 0; i < n; i++) {
        memset(host, i + 1, BYTES);
        OK(i % 2 ? hsa_amd_memory_async_copy(back, cpu, device, gpu, BYTES, 0, NULL, done)
                 : hsa_amd_memory_async_copy(device, gpu, host, cpu, BYTES, 0, NULL, done));
        while (hsa_signal_load_scacquire(done)) sched_yield(); /* no call that tells the shim */
        expect(i % 2 == 0 || back[BYTES - 1] == (char)i, "the bytes come back");
        hsa_signal_store_relaxed(done, 1);
    }
    OK(hsa_signal_destroy(done));
}

static void copies_on_one_signal(long n) {
    hsa_signal_t gate = new_signal(1), done = new_signal(n);
    for (long i = 0; i < n; i++) OK(hsa_amd_memory_async_copy(device, gpu, host, cpu, BYTES, 1, &gate, done));
    hsa_signal_store_screlease(gate, 0);
    wait_for(done);
}

static void odd_copies(long n) {
    hsa_signal_t done = new_signal(1);
    expect(hsa_amd_memory_async_copy(NULL, gpu, host, cpu, BYTES, 0, NULL, done), "a bad copy is refused");
    OK(hsa_amd_memory_async_copy(device, gpu, host, cpu, 0, 0, NULL, done));
    OK(hsa_memory_copy(device, host, 4096));
}

static void stuck_copy(long n) {
    hsa_signal_t gate = new_signal(1);
    OK(hsa_amd_memory_async_copy(back, cpu, device, gpu, 512, 1, &gate, new_signal(1)));
}

/* Prints what the job itself measures. It turns timing off again, as HIP does. */
static void own_times(long n) {
    hsa_signal_t done = new_signal(1);
    hsa_amd_profiling_dispatch_time_t kernel;
    hsa_amd_profiling_async_copy_time_t copy;
    OK(hsa_amd_profiling_set_profiler_enabled(queue, 1));
    OK(hsa_amd_profiling_async_copy_enable(true));
    for (long i = 0; i < n; i++) {
        submit(queue, scale, 64, done);
        while (hsa_signal_load_scacquire(done)) sched_yield();
        OK(hsa_amd_profiling_get_dispatch_time(gpu, done, &kernel));
        hsa_signal_store_relaxed(done, 1);
        OK(hsa_amd_memory_async_copy(device, gpu, host, cpu, BYTES, 0, NULL, done));
        wait_for(done);
        OK(hsa_amd_profiling_get_async_copy_time(done, &copy));
        hsa_signal_store_relaxed(done, 1);
        printf("%lu %lu %lu %lu\n", kernel.start, kernel.end, copy.start, copy.end);
    }
    OK(hsa_amd_profiling_set_profiler_enabled(queue, 0));
    OK(hsa_amd_profiling_async_copy_enable(false));
}

static void start_hang(long n) {
    submit(second = new_queue(), hang, 64, none);
    submit(second, scale, 64, none);
}

static void destroy_hang(long n) { OK(hsa_queue_destroy(second)); }
static void forever(long n) { pause(); }
static void crash(long n) { raise(SIGABRT); }
static void die(long n) { raise(SIGKILL); }
static void close_all(long n) { for (int fd = 3; fd < 100; fd++) if (lseek(fd, 0, SEEK_CUR) < 0) close(fd); }

static void pause_for_test(long n) {
    printf("paused %d\n", getpid());
    getchar();
}

/* The child pokes at the runtime that it inherited (n) or just exits, through atexit. */
static void fork_child(long n) {
    int status;
    if (!fork()) {
        if (n) hsa_init();
        exit(0);
    }
    expect(wait(&status) > 0 && status == 0, "the forked child exits cleanly");
}

static void exec_again(long n) { execl("/proc/self/exe", "hsa_job", "kernels:4", NULL); }

static const struct {
    const char *name;
    void (*run)(long n);
} steps[] = {
    {"start", start}, {"stop", stop}, {"load", load}, {"unload", unload},
    {"kernels", kernels}, {"threads", threads}, {"queues", queues}, {"own-times", own_times},
    {"copies", copies}, {"shared-copies", copies_on_one_signal}, {"odd-copies", odd_copies},
    {"stuck-copy", stuck_copy}, {"hang", start_hang}, {"destroy-hang", destroy_hang},
    {"die", die}, {"close-sockets", close_all}, {"pause", pause_for_test},
    {"forever", forever}, {"fork", fork_child}, {"exec", exec_again}, {"crash", crash},
    {"resize", resize}, {"in-order", in_order}, {"batches", batches}, {"gated", gated},
    {"next-queue", next_queue}, {"extended", extended}, {"batch-copies", batch_copies},
    {"reserve-by", reserve_by}, {"pin", pin_and_release}, {NULL, NULL},
};

int main(int argc, char **argv) {
    setlinebuf(stdout);
    start(0);
    for (int i = 1; i < argc; i++) {
        char *count = strchrnul(argv[i], ':');
        long n = *count ? atol(count + 1) : 0;
        *count = 0;
        int step = 0;
        while (steps[step].name && strcmp(steps[step].name, argv[i])) step++;
        expect(steps[step].name != NULL, "a known step");
        steps[step].run(n);
    }
    puts("done");
}
