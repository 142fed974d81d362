/* usage: runtime_job BURSTS   Prints what a HIP call and a launch take, in microseconds.
 * Each is the median over bursts of wall time in the calling thread. Between bursts the GPU and the
 * tracer catch up, so that neither a full queue nor a full trace buffer is what is measured. */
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
enum { CALLS = 20000, LAUNCHES = 1000, MAX_BURSTS = 1000 };

__attribute__((global)) void nothing(int) {}

static double now_us() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

template <class Work> static double median_us(int bursts, int count, Work work) {
    static double times[MAX_BURSTS];
    for (int burst = 0; burst < bursts; burst++) {
        double start = now_us();
        for (int i = 0; i < count; i++) work();
        times[burst] = (now_us() - start) / count;
        if (hipDeviceSynchronize()) exit(1);
        usleep(30000);
    }
    qsort(times, bursts, sizeof *times, [](const void *a, const void *b) {
        return *(const double *)a < *(const double *)b ? -1 : 1;
    });
    return times[bursts / 2];
}

int main(int argc, char **argv) {
    int bursts = argc > 1 ? atoi(argv[1]) : 0, device;
    if (bursts < 1 || bursts > MAX_BURSTS) return 2;
    double launch = median_us(bursts, LAUNCHES, [] { nothing<<<1, 64>>>(0); });
    double call = median_us(bursts, CALLS, [&] { hipGetDevice(&device); });
    printf("{\"call\": %f, \"launch\": %f, \"calls\": %d, \"launches\": %d}\n", call, launch,
           bursts * CALLS, bursts * LAUNCHES);
}
