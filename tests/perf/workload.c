/* A known number of page faults, for the perf tests and benchmark.
 *
 *   workload PAGES [threads=N] [forks=N] [rounds=N] [wait] [spin=MS]
 *
 * Each thread or child, or else the main thread, prints "region PID TID ADDRESS" and writes to
 * PAGES fresh pages there, in order, `rounds` times. With `wait`, the threads start,
 * "ready" is printed, and nothing is touched until a byte or the end arrives on stdin; the main
 * thread then leaves first. At the end, "cpu SECONDS PARENT" gives its CPU time, and what its
 * parent had used when this process began.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static long pages, rounds = 1, spin_ms;
static pthread_rwlock_t gate = PTHREAD_RWLOCK_INITIALIZER;

static double seconds(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

__attribute__((noinline)) void touch(volatile char *region, long size, long step)
{
    for (long at = 0; at < size; at += step)
        region[at] = 1; /* THE FAULT */
}

__attribute__((noinline)) void *work(void *is_thread)
{
    long step = sysconf(_SC_PAGESIZE), size = pages * step;
    if (is_thread) {
        prctl(PR_SET_NAME, "w\x1b[2J\n\xff");
        pthread_rwlock_rdlock(&gate);
    }
    char *region = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (region == MAP_FAILED)
        exit(1);
    madvise(region, size, MADV_NOHUGEPAGE);
    dprintf(1, "region %d %d %lu\n", getpid(), gettid(), (unsigned long)region);
    for (long round = 0; round < rounds; round++) {
        touch(region, size, step);
        madvise(region, size, MADV_DONTNEED);
    }
    while (seconds(CLOCK_THREAD_CPUTIME_ID) < spin_ms * 1e-3)
        for (volatile int i = 0; i < 100000; i++)
            ;
    return NULL;
}

int main(int count, char **words)
{
    long threads = 0, forks = 0, waits = 0;
    pthread_t started[64];
    clockid_t parent;
    double parent_seconds = clock_getcpuclockid(getppid(), &parent) ? 0 : seconds(parent);
    pages = atol(words[1]);
    for (int i = 2; i < count; i++) {
        sscanf(words[i], "threads=%ld", &threads);
        sscanf(words[i], "forks=%ld", &forks);
        sscanf(words[i], "rounds=%ld", &rounds);
        sscanf(words[i], "spin=%ld", &spin_ms);
        waits |= !strcmp(words[i], "wait");
    }
    pthread_rwlock_wrlock(&gate);
    for (long i = 0; i < threads; i++)
        pthread_create(&started[i], NULL, work, &gate);
    if (waits) {
        char byte;
        dprintf(1, "ready\n");
        if (read(0, &byte, 1) < 0)
            return 1;
    }
    pthread_rwlock_unlock(&gate);
    for (long i = 0; i < forks; i++)
        if (!fork())
            _exit(work(NULL) != NULL);
    if (!threads && !forks)
        work(NULL);
    while (wait(NULL) > 0)
        ;
    if (waits && threads)
        pthread_exit(NULL);
    for (long i = 0; i < threads; i++)
        pthread_join(started[i], NULL);
    dprintf(1, "cpu %f %f\n", seconds(CLOCK_PROCESS_CPUTIME_ID), parent_seconds);
    return 0;
}
