/* A stand-in for AMD's reader, in its manner: poll, read, sscanf for each line, a hash table for
 * pairing, and no output but two counts at the end.
 *
 *   baseline FILE                   read a log
 *   baseline --live GPUS [--realtime]    one descriptor for each GPU, until SIGTERM
 */
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

enum { FIRST_GPU = 40001, MAX_GPUS = 64, BUCKETS = 4096 };

static struct start {
    struct start *next;
    unsigned long address;
    long long time_ns;
    unsigned gpu, id;
    int pid;
} *buckets[BUCKETS];
static long events, spans;
static volatile long long total_ns;
static volatile sig_atomic_t stopping;

static void pair(unsigned start_id, int is_start, int pid, unsigned gpu, unsigned long address,
                 long long time_ns)
{
    struct start **link = &buckets[(address ^ address >> 9 ^ gpu ^ start_id) % BUCKETS], *found;
    while ((found = *link) && !(found->address == address && found->gpu == gpu &&
                                found->pid == pid && found->id == start_id))
        link = &found->next;
    if (is_start) {
        if (!found)
            found = *link = calloc(1, sizeof *found);
        *found = (struct start){found->next, address, time_ns, gpu, start_id, pid};
    } else if (found) {
        spans++;
        total_ns += time_ns - found->time_ns;
        *link = found->next;
        free(found);
    }
}

static void parse(const char *line)
{
    unsigned id = (unsigned)strtoul(line, NULL, 16), gpu = 0, to = 0, prefetch, preferred;
    unsigned long address = 0, size;
    long long ns;
    int pid, trigger, error, fields = 0;
    char flag = 0;
    line += 2;
    if (id == 5)
        fields = sscanf(line, "%lld -%d @%lx(%lx) %x->%x %x:%x %d", &ns, &pid, &address, &size, &gpu,
                        &to, &prefetch, &preferred, &trigger);
    else if (id == 6)
        fields = sscanf(line, "%lld -%d @%lx(%lx) %x->%x %d %d", &ns, &pid, &address, &size, &gpu,
                        &to, &trigger, &error);
    else if (id == 7 || id == 8)
        fields = sscanf(line, "%lld -%d @%lx(%x) %c", &ns, &pid, &address, &gpu, &flag);
    else if (id == 9)
        fields = sscanf(line, "%lld -%d %x %d", &ns, &pid, &gpu, &trigger);
    else if (id == 10)
        fields = sscanf(line, "%lld -%d %x %c", &ns, &pid, &gpu, &flag);
    else if (id == 11)
        fields = sscanf(line, "%lld -%d @%lx(%lx) %x %d", &ns, &pid, &address, &size, &gpu, &trigger);
    if (fields < 4)
        return;
    events++;
    if (id != 11 && !(id == 10 && flag == 'R'))
        pair(id - !(id & 1), id & 1, pid, gpu | to, address, ns);
}

/* Returns whether it read anything. */
static int consume(int fd)
{
    static char buffer[65536];
    static size_t held; /* only a file's reads end inside a line */
    ssize_t size = read(fd, buffer + held, sizeof buffer - held);
    if (size <= 0)
        return 0;
    char *line = buffer, *end = buffer + held + size;
    for (char *newline; (newline = memchr(line, '\n', (size_t)(end - line))); line = newline + 1) {
        *newline = 0;
        parse(line);
    }
    memmove(buffer, line, held = (size_t)(end - line));
    return 1;
}

static void stop(int number)
{
    stopping = number;
}

static int live(int gpus, int realtime)
{
    struct pollfd fds[MAX_GPUS];
    uint64_t mask = UINT64_MAX;
    int device = open("/dev/kfd", O_RDWR);
    signal(SIGTERM, stop);
    if (realtime && sched_setscheduler(0, SCHED_FIFO, &(struct sched_param){.sched_priority = 1}))
        return 1;
    for (int i = 0; i < gpus; i++) {
        uint32_t words[2] = {(uint32_t)(FIRST_GPU + i), 0};
        if (ioctl(device, 0xC0084B1F, words) || write((int)words[1], &mask, 8) != 8)
            return 1;
        fds[i] = (struct pollfd){.fd = (int)words[1], .events = POLLIN};
    }
    while (poll(fds, (nfds_t)gpus, 100) > 0 || !stopping)
        for (int i = 0; i < gpus; i++)
            if (fds[i].revents)
                consume(fds[i].fd);
    return 0;
}

int main(int argc, char **argv)
{
    if (argc > 2) {
        if (live(atoi(argv[2]), argc > 3))
            return 1;
    } else {
        int fd = argc == 2 ? open(argv[1], O_RDONLY) : -1;
        if (fd < 0)
            return 1;
        while (consume(fd)) {
        }
    }
    printf("%ld %ld\n", events, spans);
    return 0;
}
