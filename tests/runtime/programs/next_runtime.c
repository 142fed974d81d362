/* A stand-in for what ROCm 10 adds to the HSA runtime, made from its published interface.
 *
 * Preload it, and name it in HSA_TOOLS_LIB before the shim, to which it then shows a longer AMD table.
 * It prints each priority and CU mask that reaches the runtime.
 *
 * With NEXT_RUNTIME_SLOT it keeps hsa_amd_queue_create in another slot than the one that we expect.
 * Built with -DSDK, it plays rocprofiler-sdk too: it drops the priority and the mask, and makes queues
 * that others can join only if ROCPROFILER_QUEUE_INTERPOSITION is 0. */
#include <hsa/hsa.h>
#include <hsa/hsa_ext_amd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CU_MASK = 10, COPY = 15, INTERCEPT_CREATE = 37, PRIORITY = 39, BATCH_COPY = 78, SLOTS = 90 };

struct table {
    uint32_t major, size, step, unused;
    void *slots[SLOTS];
};

struct queue_request {
    uint16_t version, flags;
    uint8_t engine, unused[3];
    uint32_t size_bytes, priority;
    void *on_error, *error_data;
    hsa_queue_t *queue;
    uint32_t *cu_mask, type, private_bytes, cu_mask_bits, reserved[9];
};

struct copy_request {
    uint16_t version, type, entries, unused;
    hsa_signal_t done;
    void *from;
    hsa_agent_t from_agent;
    union { hsa_agent_t to_agent, *to_agents; };
    void *to;
    union { size_t size, *sizes; };
    uint64_t reserved[9];
};

static struct table longer, original;
static __typeof__(hsa_queue_create) *create_plain;
static int create_slot = 86;

static int set_priority(hsa_queue_t *queue, int priority) {
    printf("priority %d\n", priority);
    return ((int (*)(hsa_queue_t *, int))original.slots[PRIORITY])(queue, priority);
}

static int set_cu_mask(hsa_queue_t *queue, uint32_t bits, uint32_t *mask) {
    printf("mask %x of %u\n", *mask, bits);
    return ((int (*)(hsa_queue_t *, uint32_t, uint32_t *))original.slots[CU_MASK])(queue, bits, mask);
}

static int create_queues(hsa_agent_t agent, struct queue_request *requests, uint32_t count) {
    if (!requests) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    for (struct queue_request *r = requests; r < requests + count; r++) {
        if (r->engine) {
            r->queue = (hsa_queue_t *)1;
            continue;
        }
        __typeof__(create_plain) create = create_plain;
#ifdef SDK
        const char *inline_hooks = getenv("ROCPROFILER_QUEUE_INTERPOSITION");
        if (inline_hooks && !strcmp(inline_hooks, "0")) create = original.slots[INTERCEPT_CREATE];
#endif
        int status = create(agent, r->size_bytes / 64, r->type, r->on_error, r->error_data,
                            r->private_bytes, UINT32_MAX, &r->queue);
        if (status) return status;
#ifndef SDK
        set_priority(r->queue, r->priority);
        set_cu_mask(r->queue, r->cu_mask_bits, r->cu_mask);
#endif
    }
    return 0;
}

static int copy_batch(struct copy_request *requests, uint32_t count, uint32_t waits, hsa_signal_t *after) {
    __typeof__(hsa_amd_memory_async_copy) *copy = original.slots[COPY];
    for (struct copy_request *r = requests; r < requests + count; r++) {
        if (r > requests)
            while (hsa_signal_load_scacquire(r[-1].done)) {}
        /* The test's lists are of adjoining pieces, so one copy does for them. */
        size_t size = r->entries ? r->sizes[0] + r->sizes[1] : r->size;
        int status = r->entries ? copy(*(void **)r->to, r->to_agents[0], *(void **)r->from, r->from_agent,
                                       size, waits, after, r->done)
                                : copy(r->to, r->to_agent, r->from, r->from_agent, size, waits, after, r->done);
        if (status) return status;
    }
    return 0;
}

int hsa_amd_queue_create(hsa_agent_t agent, struct queue_request *requests, uint32_t count) {
    return ((__typeof__(create_queues) *)longer.slots[create_slot])(agent, requests, count);
}

int hsa_amd_memory_async_batch_copy(struct copy_request *requests, uint32_t count, uint32_t waits,
                                    hsa_signal_t *after) {
    return ((__typeof__(copy_batch) *)longer.slots[BATCH_COPY])(requests, count, waits, after);
}

bool OnLoad(struct table *root) {
    if (getenv("NEXT_RUNTIME_SLOT")) create_slot = atoi(getenv("NEXT_RUNTIME_SLOT"));
    create_plain = ((struct table *)root->slots[0])->slots[7];
    struct table *real = root->slots[1];
    memcpy(&original, real, real->size < sizeof original ? real->size : sizeof original);
    longer = original;
    longer.size = sizeof longer;
    longer.step = 0x10;
    longer.slots[PRIORITY] = set_priority;
    longer.slots[CU_MASK] = set_cu_mask;
    longer.slots[BATCH_COPY] = copy_batch;
    longer.slots[create_slot] = create_queues;
    root->slots[1] = &longer;
    return true;
}
