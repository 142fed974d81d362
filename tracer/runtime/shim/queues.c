/* Makes the job's queues pass their packets through batches.c, however the job creates them. */
#include "shim.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#define MAX_QUEUES 1024
#define COOPERATIVE 2
#define MIN_PACKETS 4
#define CU_MASK_REDUCED 44 /* a status that is no failure */
enum { ENGINE_COMPUTE = 0, PRIORITY_NORMAL = 1 };
enum { RING_IN_VRAM = 1, DESCRIPTOR_IN_VRAM = 2 };

static pthread_mutex_t lock; /* for changing the list; finding needs none */
static struct hsa_queue *publics[MAX_QUEUES];
static struct queue *queues[MAX_QUEUES];
static unsigned queue_top;
static bool another_tool_creates, another_tool_takes_requests;

static int place_of(const struct hsa_queue *public) {
    for (unsigned i = 0, top = LOAD(&queue_top); i < top; i++)
        if (LOAD(&publics[i]) == public) return i;
    return -1;
}

struct queue *queue_of(const struct hsa_queue *public) {
    int place = public && LOAD(&state.hooked) ? place_of(public) : -1;
    return place < 0 ? NULL : queues[place];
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
    queue->joined = !hsa.time_queue(queue->public, true) &&
                    !hsa.intercept_register(queue->public, batches_rewrite, queue);
    return queue->joined;
}

static void say_untraced(const char *why) {
    notice("the kernels of one of the job's queues are not recorded, because %s", why);
    report_unseen(KERNEL);
}

/* Gives NULL for a queue that is to be left alone. */
static struct queue *prepare(handle agent, uint32_t type, queue_error_handler handler, void *data) {
    struct gpu *gpu = is_recording() ? gpu_of(agent) : NULL;
    /* The runtime shares one cooperative queue among all who ask, and an interceptor would own it. */
    struct queue *queue = gpu && type != COOPERATIVE ? calloc(1, sizeof *queue) : NULL;
    if (queue) *queue = (struct queue){.gpu = gpu, .on_error = handler, .error_data = data};
    return queue;
}

static void join(struct queue *queue, struct hsa_queue *public) {
    queue->public = public;
    if (!intercept(queue))
        say_untraced("another tool has made it, or the job has over 1,024 queues: run without that "
                     "tool, or for rocprofiler-sdk set ROCPROFILER_QUEUE_INTERPOSITION=0");
}

static void left_alone(handle agent, uint32_t type) {
    if (!is_recording() || !gpu_of(agent)) return;
    say_untraced(type == COOPERATIVE ? "it is cooperative, and those cannot be intercepted"
                                     : "it cannot be intercepted");
}

static int create(queue_creator preferred, queue_creator otherwise, handle agent, uint32_t size,
                  uint32_t type, queue_error_handler handler, void *data, uint32_t private_bytes,
                  uint32_t group_bytes, struct hsa_queue **out) {
    struct queue *queue = prepare(agent, type, handler, data);
    if (queue && !preferred(agent, size, type, handler ? on_error : NULL, queue, private_bytes,
                            group_bytes, out)) {
        join(queue, *out);
        return 0;
    }
    free(queue);
    int status = otherwise(agent, size, type, handler, data, private_bytes, group_bytes, out);
    if (!status) left_alone(agent, type);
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

/* ---- ROCm 10's way, whose queues cannot be intercepted: we make them the old way instead ---- */

static bool can_be_made_the_old_way(const struct queue_request *request) {
    static const struct queue_request zeros;
    uint32_t packets = request->size_bytes / sizeof(struct packet);
    return !(request->flags & ~(RING_IN_VRAM | DESCRIPTOR_IN_VRAM)) &&
           !(request->size_bytes % sizeof(struct packet)) && packets >= MIN_PACKETS &&
           !memcmp(request->other, zeros.other, sizeof zeros.other) &&
           !memcmp(request->reserved, zeros.reserved, sizeof zeros.reserved);
}

static bool apply_priority_and_mask(struct hsa_queue *public, const struct queue_request *request) {
    if (request->priority != PRIORITY_NORMAL && hsa.set_priority(public, request->priority)) return false;
    if (!request->cu_mask_bits) return true;
    int status = hsa.set_cu_mask(public, request->cu_mask_bits, request->cu_mask);
    return !status || status == CU_MASK_REDUCED;
}

/* Gives NULL if it cannot be made just as the job asked. */
static struct hsa_queue *make_joinable(handle agent, struct queue_request request, struct queue *queue) {
    request.on_error = request.on_error ? on_error : NULL;
    request.error_data = queue;
    if (another_tool_takes_requests) {
        if (hsa.create_queues(agent, &request, 1)) return NULL;
        apply_priority_and_mask(request.queue, &request); /* rocprofiler-sdk drops them */
        return request.queue;
    }
    if (!can_be_made_the_old_way(&request) ||
        hsa.intercept_create(agent, request.size_bytes / sizeof(struct packet), request.type,
                             request.on_error, queue, request.private_bytes, UINT32_MAX, &request.queue))
        return NULL;
    if (!apply_priority_and_mask(request.queue, &request)) {
        hsa.queue_destroy(request.queue);
        return NULL;
    }
    if (request.flags)
        notice("a queue that the job wanted in the GPU's memory is in system memory while it is "
               "traced, so its launches may take a little longer");
    return request.queue;
}

static int create_requested(handle agent, struct queue_request *request) {
    if (request->engine != ENGINE_COMPUTE) return hsa.create_queues(agent, request, 1);
    struct queue *queue = prepare(agent, request->type, request->on_error, request->error_data);
    struct hsa_queue *public = queue ? make_joinable(agent, *request, queue) : NULL;
    if (public) {
        join(queue, public);
        request->queue = public;
        return 0;
    }
    free(queue);
    int status = hsa.create_queues(agent, request, 1);
    if (!status) left_alone(agent, request->type);
    return status;
}

static int create_queues(handle agent, struct queue_request *requests, uint32_t count) {
    /* Another version's requests may have another size. */
    if (!requests || !count || requests[0].version != 1) {
        int status = hsa.create_queues(agent, requests, count);
        if (!status) left_alone(agent, 0);
        return status;
    }
    int first_failure = 0;
    for (uint32_t i = 0; i < count; i++) {
        int status = create_requested(agent, &requests[i]);
        if (!first_failure) first_failure = status;
    }
    return first_failure;
}

static int queue_destroy(struct hsa_queue *public) {
    struct queue *queue = queue_of(public);
    /* First, because a new queue may have the same address as soon as this one is gone. */
    if (queue) STORE(&publics[place_of(public)], NULL);
    int status = hsa.queue_destroy(public);
    if (queue && !status) {
        collect();
        dispatches_abandon(queue, true);
        free(queue->origins);
        free(queue->gathered);
        free(queue);
    }
    return status;
}

static int time_queue(struct hsa_queue *public, int on) {
    return hsa.time_queue(public, on || queue_of(public));
}

static bool is_another_tools(void *function) {
    Dl_info owner;
    return function && dladdr(function, &owner) && !strstr(owner.dli_fname, "libhsa-runtime");
}

void queues_start(void) {
    pthread_mutex_init(&lock, NULL);
    memset(publics, 0, sizeof publics);
    queue_top = 0;
    another_tool_creates = is_another_tools(hsa.queue_create);
    another_tool_takes_requests = is_another_tools(hsa.create_queues);
    HOOK(create_queues, create_queues);
    HOOK(queue_create, queue_create);
    if (!another_tool_creates) HOOK(intercept_create, intercept_create);
    HOOK(queue_destroy, queue_destroy);
    HOOK(time_queue, time_queue);
    batches_start();
}

/* Queues that the job never destroyed may still call back, so they are not freed. */
void queues_stop(void) {
    for (unsigned i = 0; i < gpu_count; i++)
        while (gpus[i].queues) dispatches_abandon(gpus[i].queues, false);
}
