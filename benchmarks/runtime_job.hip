/* usage: runtime_job BURSTS [CORE]   Prints what a HIP call, a launch, an allocation and a free
 * take, in microseconds.
 * Each is the calling thread's median over bursts. Between bursts the GPU and the tracer
 * catch up, so that neither a full queue nor a full trace buffer is what is measured.
 * With CORE, the calling thread alone moves to that core.
 *
 *        runtime_job steady SECONDS   Makes a million HIP calls a second, and prints the rate. */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned n) : x(n), y(1), z(1) {}
};
extern "C" {
int hipGetDevice(int *device);
int hipDeviceSynchronize();
int hipMalloc(void **memory, size_t size);
int hipFree(void *memory);
int hipLaunchKernel(const void *function, dim3 grid, dim3 block, void **args, size_t shared, void *stream);
int __hipPushCallConfiguration(dim3 grid, dim3 block, size_t shared = 0, void *stream = 0);
}
enum { CALLS = 10000, LAUNCHES = 1000, ALLOCATIONS = 1000, MAX_BURSTS = 1000 };

__attribute__((global)) void nothing(int) {}

static double now_us(clockid_t clock) {
    timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static double median(double *values, int count) {
    qsort(values, count, sizeof *values, [](const void *a, const void *b) {
        return *(const double *)a < *(const double *)b ? -1 : 1;
    });
    return values[count / 2];
}

template <class Before, class Work, class After>
static void time_bursts(const char *name, int bursts, int count, Before before, Work work, After after) {
    static double wall[MAX_BURSTS], cpu[MAX_BURSTS];
    for (int burst = 0; burst < bursts; burst++) {
        before();
        double cpu_start = now_us(CLOCK_THREAD_CPUTIME_ID), start = now_us(CLOCK_MONOTONIC);
        for (int i = 0; i < count; i++) work();
        wall[burst] = (now_us(CLOCK_MONOTONIC) - start) / count;
        cpu[burst] = (now_us(CLOCK_THREAD_CPUTIME_ID) - cpu_start) / count;
        after();
        if (hipDeviceSynchronize()) exit(1);
        usleep(40000);
    }
    printf("\"%s\": {\"wall\": %f, \"CPU\": %f, \"count\": %d}", name, median(wall, bursts),
           median(cpu, bursts), bursts * count);
}

/* Allocates from this many frames down, as a framework does. */
__attribute__((noinline)) static void *allocate_at_depth(int depth) {
    void *volatile memory = 0;
    if (depth)
        memory = allocate_at_depth(depth - 1);
    else if (hipMalloc((void **)&memory, 4096))
        exit(1);
    return memory;
}

/* Only the allocations are timed, and then only the frees. */
static void time_allocations(int bursts) {
    static void *buffers[ALLOCATIONS];
    int made = 0;
    auto free_all = [&] {
        while (made) hipFree(buffers[--made]);
    };
    time_bursts("allocation", bursts, ALLOCATIONS, [] {}, [&] { buffers[made++] = allocate_at_depth(20); }, free_all);
    auto allocate_all = [&] {
        while (made < ALLOCATIONS) buffers[made++] = allocate_at_depth(20);
    };
    printf(", ");
    time_bursts("free", bursts, ALLOCATIONS, allocate_all, [&] { hipFree(buffers[--made]); }, [] {});
}

/* A thousand calls each millisecond. */
static int call_steadily(int seconds) {
    int device, thousands = seconds * 1000;
    hipGetDevice(&device);
    double start = now_us(CLOCK_MONOTONIC);
    for (int done = 0; done < thousands; done++) {
        while (now_us(CLOCK_MONOTONIC) < start + 1000.0 * done) {}
        for (int i = 0; i < 1000; i++) hipGetDevice(&device);
    }
    double took = now_us(CLOCK_MONOTONIC) - start;
    printf("{\"count\": %d, \"rate\": %f, \"cpu_s\": %f}\n", 1000 * thousands + 1,
           1e9 * thousands / took, now_us(CLOCK_PROCESS_CPUTIME_ID) / 1e6);
    return 0;
}

int main(int argc, char **argv) {
    if (argc > 2 && !strcmp(argv[1], "steady")) return call_steadily(atoi(argv[2]));
    int bursts = argc > 1 ? atoi(argv[1]) : 0, device;
    if (bursts < 1 || bursts > MAX_BURSTS) return 2;
    nothing<<<1, 64>>>(0); /* every other thread starts now, and so stays where it is */
    if (hipDeviceSynchronize()) return 1;
    if (argc > 2) {
        cpu_set_t core;
        CPU_ZERO(&core);
        CPU_SET(atoi(argv[2]), &core);
        if (sched_setaffinity(0, sizeof core, &core)) return 1;
    }
    printf("{");
    time_bursts("launch", bursts, LAUNCHES, [] {}, [] { nothing<<<1, 64>>>(0); }, [] {});
    printf(", ");
    time_bursts("call", bursts, CALLS, [] {}, [&] { hipGetDevice(&device); }, [] {});
    printf(", ");
    time_allocations(bursts);
    printf("}\n");
}
