/* Makes the job's queues pass their packets through us, and remembers who wrote each packet.
 *
 * The runtime may show us a packet in any thread: another's doorbell can flush it, and when the
 * hardware's ring is full it comes later from the runtime's own. So the thread, call and time are
 * noted earlier, where the job reserves the packet's place. */
#include "shim.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define MAX_QUEUES 1024
#define COOPERATIVE 2

static pthread_mutex_t lock; /* for changing the list; finding needs none */
static struct hsa_queue *publics[MAX_QUEUES];
static struct queue *queues[MAX_QUEUES];
static unsigned queue_top;
static bool another_tool_creates;

static int place_of(const struct hsa_queue *public) {
    for (unsigned i = 0, top = LOAD(&queue_top); i < top; i++)
        if (LOAD(&publics[i]) == public) return i;
    return -1;
}

static struct queue *find(const struct hsa_queue *public) {
    int place = public && LOAD(&state.hooked) ? place_of(public) : -1;
    return place < 0 ? NULL : queues[place];
}

static struct origin here_and_now(uint64_t index) {
    struct thread *thread = this_thread();
    return (struct origin){index + 1, thread->call, now_ns(), thread->tid};
}

static struct origin *origin_of(struct queue *queue, uint64_t index) {
    return &queue->origins[index & (2 * queue->public->size - 1)];
}

static void reserved(struct hsa_queue *public, uint64_t index, uint64_t count) {
    struct queue *queue = is_recording() ? find(public) : NULL;
    if (!queue || count > public->size) return;
    for (struct origin origin = here_and_now(index); count--; origin.index++)
        *origin_of(queue, index++) = origin;
}

#define RESERVERS(n)                                                                        \
    static uint64_t add_##n(struct hsa_queue *queue, uint64_t count) {                      \
        uint64_t index = hsa.add_write_index[n](queue, count);                              \
        reserved(queue, index, count);                                                      \
        return index;                                                                       \
    }                                                                                       \
    static uint64_t swap_##n(struct hsa_queue *queue, uint64_t expected, uint64_t next) {   \
        uint64_t index = hsa.swap_write_index[n](queue, expected, next);                    \
        if (index == expected) reserved(queue, index, next - index);                        \
        return index;                                                                       \
    }
RESERVERS(0)
RESERVERS(1)
RESERVERS(2)
RESERVERS(3)

static void on_packets(const struct packet *packets, uint64_t count, uint64_t index, void *data,
                       packet_writer write) {
    if (!LOAD(&state.hooked)) {
        write(packets, count);
        return;
    }
    struct queue *queue = data;
    for (uint64_t i = 0; i < count; i++) {
        struct origin origin = *origin_of(queue, index);
        if (origin.index != index + 1) origin = here_and_now(index);
        dispatches_submit(queue, &packets[i], &origin, write);
    }
}

/* The runtime would name the hardware's queue, which the job has never seen. */
static void on_error(int status, struct hsa_queue *hardware, void *data) {
    struct queue *queue = data;
    collect();
    queue->on_error(status, queue->public ? queue->public : hardware, queue->error_data);
}

static bool intercept(struct queue *queue) {
    if (!(queue->origins = calloc(2 * queue->public->size, sizeof *queue->origins))) return false;
    pthread_mutex_lock(&lock);
    int place = place_of(NULL);
    if (place < 0 && queue_top < MAX_QUEUES) place = queue_top;
    if (place >= 0) {
        queues[place] = queue;
        STORE(&publics[place], queue->public);
        if ((unsigned)place == queue_top) STORE(&queue_top, place + 1);
    }
    pthread_mutex_unlock(&lock);
    if (place < 0) return false;
    queue->running_end = &queue->running;
    pthread_mutex_lock(&queue->gpu->lock);
    queue->next = queue->gpu->queues;
    queue->gpu->queues = queue;
    pthread_mutex_unlock(&queue->gpu->lock);
    return !hsa.time_queue(queue->public, true) &&
           !hsa.intercept_register(queue->public, on_packets, queue);
}

static int create(queue_creator preferred, queue_creator otherwise, handle agent, uint32_t size,
                  uint32_t type, queue_error_handler handler, void *data, uint32_t private_bytes,
                  uint32_t group_bytes, struct hsa_queue **out) {
    struct gpu *gpu = is_recording() ? gpu_of(agent) : NULL;
    /* The runtime shares one cooperative queue among all who ask, and an interceptor would own it. */
    struct queue *queue = gpu && type != COOPERATIVE ? calloc(1, sizeof *queue) : NULL;
    if (queue) {
        *queue = (struct queue){.gpu = gpu, .on_error = handler, .error_data = data};
        if (!preferred(agent, size, type, handler ? on_error : NULL, queue, private_bytes,
                       group_bytes, out)) {
            queue->public = *out;
            if (!intercept(queue))
                notice("the kernels of a queue are not traced: another tool has taken it, or the "
                       "job has more than %d queues", MAX_QUEUES);
            return 0;
        }
        free(queue);
    }
    int status = otherwise(agent, size, type, handler, data, private_bytes, group_bytes, out);
    if (!status && gpu)
        notice("the kernels of a %squeue are not traced, because it cannot be intercepted",
               type == COOPERATIVE ? "cooperative " : "");
    return status;
}

static int queue_create(handle agent, uint32_t size, uint32_t type, queue_error_handler handler,
                        void *data, uint32_t private_bytes, uint32_t group_bytes,
                        struct hsa_queue **out) {
    /* A tool that was here first keeps its hook. If it intercepts, we can join in. */
    return create(another_tool_creates ? hsa.queue_create : hsa.intercept_create, hsa.queue_create,
                  agent, size, type, handler, data, private_bytes, group_bytes, out);
}

/* A tool that came after us calls this in place of our hook above. */
static int intercept_create(handle agent, uint32_t size, uint32_t type, queue_error_handler handler,
                            void *data, uint32_t private_bytes, uint32_t group_bytes,
                            struct hsa_queue **out) {
    return create(hsa.intercept_create, hsa.intercept_create, agent, size, type, handler, data,
                  private_bytes, group_bytes, out);
}

static int queue_destroy(struct hsa_queue *public) {
    struct queue *queue = find(public);
    /* First, because a new queue may have the same address as soon as this one is gone. */
    if (queue) STORE(&publics[place_of(public)], NULL);
    int status = hsa.queue_destroy(public);
    if (queue && !status) {
        collect();
        dispatches_abandon(queue, true);
        free(queue->origins);
        free(queue);
    }
    return status;
}

static int time_queue(struct hsa_queue *public, int on) {
    return hsa.time_queue(public, on || find(public));
}

void queues_start(void) {
    pthread_mutex_init(&lock, NULL);
    memset(publics, 0, sizeof publics);
    queue_top = 0;
    Dl_info owner;
    another_tool_creates = dladdr(hsa.queue_create, &owner) && !strstr(owner.dli_fname, "libhsa-runtime");
    HOOK(queue_create, queue_create);
    if (!another_tool_creates) HOOK(intercept_create, intercept_create);
    HOOK(queue_destroy, queue_destroy);
    HOOK(time_queue, time_queue);
#define HOOK_RESERVERS(n) HOOK(add_write_index[n], add_##n); HOOK(swap_write_index[n], swap_##n)
    HOOK_RESERVERS(0);
    HOOK_RESERVERS(1);
    HOOK_RESERVERS(2);
    HOOK_RESERVERS(3);
}

/* Queues that the job never destroyed may still call back, so they are not freed. */
void queues_stop(void) {
    for (unsigned i = 0; i < gpu_count; i++)
        while (gpus[i].queues) dispatches_abandon(gpus[i].queues, false);
}
