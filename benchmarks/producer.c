/* A realistic mix of the driver's lines.
 *
 *   producer COUNT GPUS                                  print them
 *   producer COUNT GPUS FOLDER QUEUE_BYTES RATE BURST    queue them in kfd-standin's pipes
 *
 * A line is queued only if it fits, as in the driver. Each BURST lines come 1 us apart. Prints how
 * many were accepted and dropped, and the rate that was reached.
 */
#include <fcntl.h>
#include <glob.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

enum { FIRST_GPU = 40001, MAX_GPUS = 64, BLOCK = 512, BLOCKS = 4096, MAX_QUEUES = 1024 };
/* A producer that was held up would catch up in a burst that nobody asked for. It slips instead,
 * and makes the time up by running a quarter faster. */
enum { MAX_LATE_NS = 100000 };

struct line {
    uint8_t gpu, id, size;
    char text[77];
};

static struct line *lines;
static long count, made;
static int gpus;
static uint64_t state = 1, clock_ns = 86400000000000;

static uint32_t below(uint32_t limit)
{
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(state >> 33) % limit;
}

static void add(int gpu, int id, uint32_t after_ns, const char *format, ...)
{
    struct line line = {.gpu = (uint8_t)gpu, .id = (uint8_t)id};
    va_list rest;
    va_start(rest, format);
    clock_ns += after_ns / 2 + below(after_ns);
    int size = sprintf(line.text, "%x %" PRIu64 " -%d ", id, clock_ns, 3100200 + gpu % 4);
    line.size = (uint8_t)(size + vsprintf(line.text + size, format, rest));
    va_end(rest);
    if (made < count && lines)
        lines[made] = line;
    else if (made < count)
        fwrite(line.text, 1, line.size, stdout);
    made++;
}

/* Each GPU sweeps through 8 GiB, and one block in four is anywhere in it. */
static void episode(void)
{
    static uint32_t sweep[MAX_GPUS];
    int gpu = (int)below((uint32_t)gpus), id = FIRST_GPU + gpu, choice = (int)below(100);
    uint64_t block = 0x7f3a00000 + (uint64_t)(below(4) ? sweep[gpu]++ % BLOCKS : below(BLOCKS)) * BLOCK;
    uint64_t page = block + below(BLOCK);
    if (choice < 75) {
        add(gpu, 7, 9000, "@%lx(%x) %c\n", page, id, "RW"[below(2)]);
        if (choice < 55) {
            add(gpu, 5, 2000, "@%lx(%x) 0->%x ffffffff:ffffffff 1\n", block, BLOCK, id);
            add(gpu, 6, 24000, "@%lx(%x) 0->%x 1 0\n", block, BLOCK, id);
        }
        add(gpu, 8, 5000, "@%lx(%x) %c\n", page, id, choice < 55 ? 'M' : 'U');
    } else if (choice < 93) {
        add(gpu, 5, 9000, "@%lx(%x) %x->0 ffffffff:ffffffff 2\n", block, BLOCK, id);
        add(gpu, 11, 2000, "@%lx(%x) %x 1\n", block, BLOCK, id);
        add(gpu, 6, 24000, "@%lx(%x) %x->0 2 0\n", block, BLOCK, id);
    } else if (choice < 98) {
        uint32_t pages = BLOCK << below(4);
        add(gpu, 5, 9000, "@%lx(%x) 0->%x %x:ffffffff 0\n", block, pages, id, id);
        add(gpu, 6, 48000, "@%lx(%x) 0->%x 0 0\n", block, pages, id);
    } else {
        add(gpu, 9, 9000, "%x %u\n", id, below(2));
        if (choice == 99)
            add(gpu, 10, 50000, "%x R\n", id);
        add(gpu, 10, 50000, "%x 0\n", id);
    }
}

static struct queue {
    int fd, held, size;
    char data[8192];
} queues[MAX_QUEUES], *routes[MAX_GPUS][16];

static void find_queues(const char *folder)
{
    char pattern[4096];
    glob_t found;
    snprintf(pattern, sizeof pattern, "%s/events/*.mask", folder);
    if (glob(pattern, 0, NULL, &found) || found.gl_pathc > MAX_QUEUES)
        exit(1);
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char *path = found.gl_pathv[i];
        uint64_t mask;
        if (read(open(path, O_RDONLY), &mask, 8) != 8)
            exit(1);
        *strrchr(path, '.') = 0;
        queues[i].fd = open(path, O_RDWR | O_NONBLOCK);
        /* A pipe holds whole pages, so it needs room to spare for the byte count alone to matter. */
        fcntl(queues[i].fd, F_SETPIPE_SZ, 65536);
        for (int id = 1; id < 16; id++)
            if (mask >> (id - 1) & 1)
                routes[atoi(strrchr(path, '/') + 1) - FIRST_GPU][id] = &queues[i];
    }
}

static int64_t now_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static void produce(int queue_bytes, long rate, long burst)
{
    long next = 0, dropped = 0;
    int64_t start = now_ns(), origin = start, before = start;
#define DUE(i) (origin + (i) / burst * burst * 1000000000 / rate + (i) % burst * 1000)
    while (next < count) {
        int64_t now = now_ns();
        origin -= (now - before) / 4 < origin - start ? (now - before) / 4 : origin - start;
        before = now;
        if (now - DUE(next) > MAX_LATE_NS)
            origin += now - DUE(next) - MAX_LATE_NS;
        struct queue *touched[MAX_QUEUES];
        int touches = 0;
        for (; next < count && DUE(next) <= now; next++) {
            struct line *line = &lines[next];
            struct queue *queue = routes[line->gpu][line->id];
            if (!queue->size && ioctl(queue->fd, FIONREAD, &queue->held))
                exit(1);
            if (queue->held + queue->size + line->size > queue_bytes) {
                dropped++;
                continue;
            }
            if (!queue->size)
                touched[touches++] = queue;
            memcpy(queue->data + queue->size, line->text, line->size);
            queue->size += line->size;
        }
        for (int i = 0; i < touches; touched[i++]->size = 0)
            if (write(touched[i]->fd, touched[i]->data, (size_t)touched[i]->size) != touched[i]->size)
                exit(1);
    }
    printf("%ld %ld %.0f\n", count - dropped, dropped, 1e9 * (double)count / (double)(now_ns() - start));
}

int main(int argc, char **argv)
{
    if (argc != 3 && argc != 7)
        return 2;
    count = atol(argv[1]);
    gpus = atoi(argv[2]);
    lines = argc == 7 ? malloc((size_t)count * sizeof *lines) : NULL;
    while (made < count)
        episode();
    if (lines) {
        find_queues(argv[3]);
        produce(atoi(argv[4]), atol(argv[5]), atol(argv[6]));
    }
    return 0;
}
