/* Allocations and frees, each with the stack that asked for it.
 *
 * For a job that uses HIP they come from HIP's calls, because that is what its author wrote: HIP makes
 * managed memory without the HSA runtime, and allocates much for itself. The hooks on the HSA runtime
 * are for everyone else, such as OpenMP offloading. */
#include "shim.h"

#include <string.h>

enum memory { DEVICE, MANAGED, HOST, REGISTERED }; /* as in records.Allocation */

/* How a HIP function's arguments lie in the callback's data. One that points to a result is followed
 * by a spare word. */
enum shape {
    RESULT_AND_SIZE,  /* &address, spare, size */
    RESULT_AND_PITCH, /* &address, spare, &pitch, spare, width, height */
    ADDRESS_AND_SIZE,
    ADDRESS_TO_FREE,
};

static const struct function {
    const char *name;
    enum shape shape;
    enum memory memory;
} functions[] = {
    {0}, /* 0 is any other function */
    {"hipMalloc", RESULT_AND_SIZE, DEVICE},
    {"hipExtMallocWithFlags", RESULT_AND_SIZE, DEVICE},
    {"hipMallocAsync", RESULT_AND_SIZE, DEVICE},
    {"hipMallocFromPoolAsync", RESULT_AND_SIZE, DEVICE},
    {"hipMallocPitch", RESULT_AND_PITCH, DEVICE},
    {"hipMemAllocPitch", RESULT_AND_PITCH, DEVICE},
    {"hipMemMap", ADDRESS_AND_SIZE, DEVICE},
    {"hipMallocManaged", RESULT_AND_SIZE, MANAGED},
    {"hipHostMalloc", RESULT_AND_SIZE, HOST},
    {"hipHostAlloc", RESULT_AND_SIZE, HOST},
    {"hipExtHostAlloc", RESULT_AND_SIZE, HOST},
    {"hipMallocHost", RESULT_AND_SIZE, HOST},
    {"hipMemAllocHost", RESULT_AND_SIZE, HOST},
    {"hipHostRegister", ADDRESS_AND_SIZE, REGISTERED},
    {.name = "hipFree", ADDRESS_TO_FREE},
    {.name = "hipFreeAsync", ADDRESS_TO_FREE},
    {.name = "hipFreeHost", ADDRESS_TO_FREE},
    {.name = "hipHostFree", ADDRESS_TO_FREE},
    {.name = "hipHostUnregister", ADDRESS_TO_FREE},
    {.name = "hipMemUnmap", ADDRESS_TO_FREE},
};

static void report(int type, const uint64_t *fields, size_t count, const struct stack *stack) {
    uint64_t words[8 + MAX_FRAMES];
    memcpy(words, fields, count * sizeof *words);
    memcpy(words + count, stack->frames, stack->depth * sizeof *words);
    if (!ring_log_frequent(&ring, type, words, count + stack->depth, NULL)) ring_lose(&ring, LOST_ALLOCATION);
}

static void report_allocation(uintptr_t address, uint64_t size, enum memory memory, uint32_t gpu_id,
                              const struct stack *stack) {
    uint64_t fields[] = {now_ns(), this_thread()->tid, address, size, memory, gpu_id ? gpu_id : NO_U32};
    report(LOG_ALLOCATION, fields, 6, stack);
}

static void report_free(uintptr_t address, int64_t time_ns, const struct stack *stack) {
    report(LOG_FREE, (uint64_t[]){time_ns, this_thread()->tid, address}, 3, stack);
}

/* ---- HIP ---- */

uint8_t allocations_classify(const char *name) {
    for (size_t i = 1; i < sizeof functions / sizeof *functions; i++)
        if (!strcmp(name, functions[i].name)) return i;
    return 0;
}

static bool has_result(const struct function *function) { return function->shape <= RESULT_AND_PITCH; }

void allocations_enter(uint8_t number, const uintptr_t *arguments) {
    struct thread *thread = this_thread();
    if (thread->allocating.call || !arguments[0]) return; /* one such function may call another */
    thread->allocating.call = thread->call;
    thread->allocating.before = has_result(&functions[number]) ? *(void **)arguments[0] : NULL;
    thread->allocating.released_ns = 0;
}

static uint64_t size_of(const struct function *function, const uintptr_t *arguments) {
    if (function->shape == ADDRESS_AND_SIZE) return arguments[1];
    if (function->shape == RESULT_AND_SIZE) return arguments[2];
    return arguments[2] ? *(size_t *)arguments[2] * arguments[5] : 0;
}

/* HIP does not show a tracer what a call returned. Running out of memory leaves a null result, and
 * bad arguments leave the result as it was. So does getting the same address again. */
static bool has_failed(const struct function *function, void *address, void *before) {
    if (!address) return true;
    if (address != before || function->memory == MANAGED) return false;
    struct pointer_info info = {.size = sizeof info};
    return !hsa.pointer_info(address, &info, NULL, NULL, NULL) && info.type == POINTER_UNKNOWN;
}

void allocations_exit(uint8_t number, const uintptr_t *arguments) {
    const struct function *function = &functions[number];
    struct thread *thread = this_thread();
    if (thread->allocating.call != thread->call) return;
    thread->allocating.call = 0;
    if (!is_recording() || !LOAD(&state.hooked)) return;
    struct stack stack;
    if (function->shape == ADDRESS_TO_FREE) {
        /* Not at entry, as hipFree first waits for kernels that may be using the memory. */
        int64_t time_ns = thread->allocating.released_ns ? thread->allocating.released_ns : now_ns();
        stacks_capture(&stack);
        report_free(arguments[0], time_ns, &stack);
        return;
    }
    void *address = has_result(function) ? *(void **)arguments[0] : (void *)arguments[0];
    uint64_t size = size_of(function, arguments);
    if (!size || has_failed(function, address, thread->allocating.before)) return;
    stacks_capture(&stack);
    uint32_t gpu_id = function->memory == DEVICE ? gpu_id_at(address) : 0;
    report_allocation((uintptr_t)address, size, function->memory, gpu_id, &stack);
}

/* ---- HSA ---- */

/* Gives whether the job itself is calling, and not HIP, and then its stack. */
static bool is_jobs_own(struct stack *stack) {
    if (!is_recording() || this_thread()->call) return false;
    stacks_capture(stack);
    return !stack->through_hip;
}

static int allocate(handle pool, size_t size, uint32_t flags, void **out) {
    int status = hsa.allocate(pool, size, flags, out);
    struct stack stack;
    if (!status && is_jobs_own(&stack)) {
        uint32_t gpu_id = gpu_id_at(*out);
        report_allocation((uintptr_t)*out, size, gpu_id ? DEVICE : HOST, gpu_id, &stack);
    }
    return status;
}

static int pinned(int status, void *memory, size_t size) {
    struct stack stack;
    if (!status && is_jobs_own(&stack)) report_allocation((uintptr_t)memory, size, REGISTERED, 0, &stack);
    return status;
}

static int pin(void *memory, size_t size, handle *agents, int count, void **out) {
    return pinned(hsa.pin(memory, size, agents, count, out), memory, size);
}

static int pin_to_pool(void *memory, size_t size, handle *agents, int count, handle pool,
                       uint32_t flags, void **out) {
    return pinned(hsa.pin_to_pool(memory, size, agents, count, pool, flags, out), memory, size);
}

/* The time is taken first, so that it comes before another thread's allocation of that address. */
static int give_back(int (*original)(void *), void *memory) {
    int64_t time_ns = this_thread()->allocating.released_ns = now_ns();
    int status = original(memory);
    struct stack stack;
    if (!status && memory && is_jobs_own(&stack)) report_free((uintptr_t)memory, time_ns, &stack);
    return status;
}

static int release(void *memory) { return give_back(hsa.release, memory); }
static int unpin(void *memory) { return give_back(hsa.unpin, memory); }

void allocations_start(void) {
    HOOK(allocate, allocate);
    HOOK(release, release);
    HOOK(pin, pin);
    HOOK(pin_to_pool, pin_to_pool);
    HOOK(unpin, unpin);
}
