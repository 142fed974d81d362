/* Allocates each kind of memory through HIP, and frees it. It prints what a tracer should find:
 * "allocation" or "free", the address, the size, the kind and the line. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int hipMalloc(void *out, size_t size), hipFree(void *memory), hipHostFree(void *memory);
int hipMallocManaged(void *out, size_t size, unsigned flags), hipHostUnregister(void *memory);
int hipHostMalloc(void *out, size_t size, unsigned flags), hipMemAllocHost(void *out, size_t size);
int hipHostRegister(void *memory, size_t size, unsigned flags);
int hipMallocPitch(void *out, size_t *pitch, size_t width, size_t height);

#define OK(call) if (call) fprintf(stderr, "memory_job: failed: %s\n", #call), _exit(1)
#define MADE(call, size, kind) OK(call); printf("allocation %zu %zu %s %d\n", (size_t)memory, (size_t)(size), kind, __LINE__)
#define FREED(call) OK(call); printf("free %zu 0 - %d\n", (size_t)memory, __LINE__)

static void *memory;

/* Its two callers have the same depth, and differ only in the second frame. */
__attribute__((noinline)) static void helper(void) {
    MADE(hipMalloc(&memory, 5000), 5000, "device");
    FREED(hipFree(memory));
}

int main(void) {
    size_t pitch;
    MADE(hipMalloc(&memory, 1 << 20), 1 << 20, "device");
    FREED(hipFree(memory));
    for (int i = 0; i < 3; i++) {
        helper(); /* first caller */
        helper(); /* second caller */
    }
    MADE(hipMallocManaged(&memory, 2 << 20, 1), 2 << 20, "managed");
    FREED(hipFree(memory));
    MADE(hipHostMalloc(&memory, 12345, 0), 12345, "host");
    FREED(hipHostFree(memory));
    MADE(hipMemAllocHost(&memory, 777), 777, "host");
    FREED(hipHostFree(memory));
    MADE(hipMallocPitch(&memory, &pitch, 1000, 30), pitch * 30, "device");
    FREED(hipFree(memory));
    memory = aligned_alloc(4096, 65536);
    MADE(hipHostRegister(memory, 65536, 0), 65536, "registered");
    FREED(hipHostUnregister(memory));

    /* None of these makes a record. */
    OK(!hipMalloc(&memory, 1ul << 50));
    OK(!hipMalloc(NULL, 4096));
    memory = &pitch;
    OK(!hipHostMalloc(&memory, 4096, 0xc0000000));
    OK(hipMalloc(&memory, 0));
    OK(hipFree(NULL));
}
