/* usage: runtime_job BURSTS [CORE]   Prints what a HIP call and a launch take, in microseconds.
 * Each is the calling thread's median over bursts. Between bursts the GPU and the tracer
 * catch up, so that neither a full queue nor a full trace buffer is what is measured.
 * With CORE, the calling thread alone moves to that core. */
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned n) : x(n), y(1), z(1) {}
};
extern "C" {
int hipGetDevice(int *device);
int hipDeviceSynchronize();
int hipLaunchKernel(const void *function, dim3 grid, dim3 block, void **args, size_t shared, void *stream);
int __hipPushCallConfiguration(dim3 grid, dim3 block, size_t shared = 0, void *stream = 0);
}
enum { CALLS = 10000, LAUNCHES = 1000, MAX_BURSTS = 1000 };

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

template <class Work> static void time_bursts(const char *name, int bursts, int count, Work work) {
    static double wall[MAX_BURSTS], cpu[MAX_BURSTS];
    for (int burst = 0; burst < bursts; burst++) {
        double cpu_start = now_us(CLOCK_THREAD_CPUTIME_ID), start = now_us(CLOCK_MONOTONIC);
        for (int i = 0; i < count; i++) work();
        wall[burst] = (now_us(CLOCK_MONOTONIC) - start) / count;
        cpu[burst] = (now_us(CLOCK_THREAD_CPUTIME_ID) - cpu_start) / count;
        if (hipDeviceSynchronize()) exit(1);
        usleep(40000);
    }
    printf("\"%s\": {\"wall\": %f, \"CPU\": %f, \"count\": %d}", name, median(wall, bursts),
           median(cpu, bursts), bursts * count);
}

int main(int argc, char **argv) {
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
    time_bursts("launch", bursts, LAUNCHES, [] { nothing<<<1, 64>>>(0); });
    printf(", ");
    time_bursts("call", bursts, CALLS, [&] { hipGetDevice(&device); });
    printf("}\n");
}
