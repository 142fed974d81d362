/* usage: hip_job THREADS LAUNCHES   Each thread launches on a stream of its own, without waiting. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int hipMalloc(void *out, size_t size), hipModuleLoad(void *out, const char *path);
int hipModuleGetFunction(void *out, void *module, const char *name);
int hipStreamCreate(void *out), hipStreamSynchronize(void *stream);
int hipModuleLaunchKernel(void *function, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                          unsigned shared, void *stream, void **arguments, void **extra);

#define OK(call) if (call) fprintf(stderr, "hip_job: failed: %s\n", #call), _exit(1)

static void *function, *memory;

static void *launch(void *count) {
    void *stream;
    OK(hipStreamCreate(&stream));
    for (long i = 0; i < (long)count; i++)
        OK(hipModuleLaunchKernel(function, 16, 1, 1, 64, 1, 1, 0, stream, (void *[]){&memory}, NULL));
    OK(hipStreamSynchronize(stream));
    return NULL;
}

int main(int argc, char **argv) {
    void *module;
    int count = atoi(argv[1]);
    pthread_t threads[count];
    OK(hipMalloc(&memory, 4096));
    OK(hipModuleLoad(&module, getenv("ROCM_RIG_CODE_OBJECT")));
    OK(hipModuleGetFunction(&function, module, "rig_scale"));
    for (int i = 0; i < count; i++) pthread_create(&threads[i], NULL, launch, (void *)atol(argv[2]));
    for (int i = 0; i < count; i++) pthread_join(threads[i], NULL);
    puts("done");
}
