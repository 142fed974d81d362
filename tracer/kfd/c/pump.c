/* A thread that empties descriptors into a bounded list of pieces. It never runs Python. */
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <time.h>
#include <unistd.h>

#include "native.h"

/* As in stream.py. */
enum { SMALL_QUEUE = 1024, LARGE_QUEUE = 8192, LONGEST_LINE = 96 };
enum { READ_BYTES = 65536, FIRST_PIECE = 2048, MAX_READY = 256 };
/* A real-time thread that woke for every line would starve the rest of its core. So it naps between
 * passes, for a fraction of what an 8 KiB queue holds at a million lines a second. The more queues
 * share the load, the longer a pass takes and the longer each holds out. */
enum { NAP_NS = 40000, NAP_EACH_NS = 8000 };
#define STOP UINT32_MAX

struct source {
    int fd;
    struct piece *open; /* its last piece, while short reads may still be added to that */
    uint32_t next_room;
    /* What no piece has told of yet: */
    uint64_t dropped;
    bool dropped_long_read;
    int error;
};

struct pump {
    pthread_t thread;
    pid_t owner;
    int epoll, ready, stop;
    bool is_running, is_realtime;
    size_t queue_bytes, buffer_bytes, count;
    char scratch[READ_BYTES];
    pthread_mutex_t lock; /* for all below; whoever holds it inherits the pump's priority */
    pthread_cond_t has_room;
    struct piece *first, *last;
    size_t held_bytes;
    bool is_stopping, has_signalled;
    struct source sources[];
};

static void signal_ready(struct pump *pump)
{
    if (!pump->has_signalled)
        pump->has_signalled = eventfd_write(pump->ready, 1) == 0;
}

/* A piece at the end of the list, which tells of what its source dropped before it. */
static struct piece *append(struct pump *pump, uint32_t index, uint32_t room)
{
    struct source *source = &pump->sources[index];
    struct piece *piece = malloc(sizeof *piece + room);
    if (!piece)
        return NULL;
    *piece = (struct piece){.source = index, .room = room, .dropped = source->dropped};
    piece->dropped_long_read = source->dropped_long_read;
    source->dropped = source->dropped_long_read = 0;
    *(pump->last ? &pump->last->next : &pump->first) = piece;
    pump->last = piece;
    pump->held_bytes += sizeof *piece + room;
    return piece;
}

static void store(struct pump *pump, uint32_t index, uint32_t size)
{
    struct source *source = &pump->sources[index];
    bool is_pipe = !pump->queue_bytes;
    bool shows_large = pump->queue_bytes == SMALL_QUEUE && size > SMALL_QUEUE;
    if (shows_large)
        pump->queue_bytes = LARGE_QUEUE;
    bool is_long = !is_pipe && size > pump->queue_bytes - LONGEST_LINE;
    bool is_one_read = is_long || shows_large; /* so that the reader learns the size when we do */
    struct piece *piece = source->open;
    if (!piece || is_one_read || piece->size + size > piece->room) {
        uint32_t room = is_one_read || size > source->next_room ? size : source->next_room;
        if (piece && !is_one_read && source->next_room < READ_BYTES)
            source->next_room *= 2;
        while (is_pipe && pump->held_bytes >= pump->buffer_bytes && !pump->is_stopping)
            pthread_cond_wait(&pump->has_room, &pump->lock);
        piece = is_pipe || pump->held_bytes < pump->buffer_bytes ? append(pump, index, room) : NULL;
        source->open = is_one_read ? NULL : piece;
    }
    if (piece) {
        memcpy(piece->data + piece->size, pump->scratch, size);
        piece->size += size;
        piece->is_one_read = is_one_read;
    } else if (is_pipe) {
        source->error = ENOMEM;
    } else {
        for (uint32_t i = 0; i < size; i++)
            source->dropped += pump->scratch[i] == '\n';
        source->dropped_long_read |= is_long;
    }
}

/* Returns how many bytes it read. */
static size_t serve(struct pump *pump, uint32_t index)
{
    struct source *source = &pump->sources[index];
    ssize_t size = read(source->fd, pump->scratch, sizeof pump->scratch);
    int error = size ? errno : -1;
    if (size < 0 && (error == EAGAIN || error == EINTR))
        return 0;
    pthread_mutex_lock(&pump->lock);
    if (size > 0)
        store(pump, index, (uint32_t)size);
    else
        source->error = error;
    if (source->error)
        epoll_ctl(pump->epoll, EPOLL_CTL_DEL, source->fd, NULL);
    signal_ready(pump);
    pthread_mutex_unlock(&pump->lock);
    return size > 0 ? (size_t)size : 0;
}

static void *run(void *argument)
{
    struct pump *pump = argument;
    struct epoll_event ready[MAX_READY];
    for (;;) {
        int count = epoll_wait(pump->epoll, ready, MAX_READY, -1);
        if (count < 0 && errno != EINTR)
            return NULL;
        size_t longest = 0;
        for (int i = 0; i < count; i++) {
            if (ready[i].data.u32 == STOP)
                return NULL;
            size_t size = serve(pump, ready[i].data.u32);
            longest = size > longest ? size : longest;
        }
        /* Without real-time priority, a nap gives the core away for much longer. */
        long nap_ns = NAP_NS + NAP_EACH_NS * (count < 16 ? count : 16);
        if (pump->is_realtime && pump->queue_bytes == LARGE_QUEUE && longest < LARGE_QUEUE / 2)
            nanosleep(&(struct timespec){.tv_nsec = nap_ns}, NULL);
    }
}

static int start_thread(struct pump *pump, bool realtime)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    if (realtime) {
        struct sched_param lowest = {.sched_priority = sched_get_priority_min(SCHED_FIFO)};
        pthread_attr_setinheritsched(&attributes, PTHREAD_EXPLICIT_SCHED);
        pthread_attr_setschedpolicy(&attributes, SCHED_FIFO);
        pthread_attr_setschedparam(&attributes, &lowest);
    }
    sigset_t all, before; /* signals are for Python's threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pump->is_realtime = realtime;
    int error = pthread_create(&pump->thread, &attributes, run, pump);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return error;
}

static bool watch(struct pump *pump, int fd, uint32_t index)
{
    struct epoll_event event = {.events = EPOLLIN, .data.u32 = index};
    return epoll_ctl(pump->epoll, EPOLL_CTL_ADD, fd, &event) == 0;
}

struct pump *pump_start(const int *fds, size_t count, size_t queue_bytes, size_t buffer_bytes)
{
    struct pump *pump = calloc(1, sizeof *pump + count * sizeof *pump->sources);
    if (!pump)
        return NULL;
    pump->owner = getpid();
    pump->count = count;
    pump->queue_bytes = queue_bytes;
    pump->buffer_bytes = buffer_bytes;
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setprotocol(&attributes, PTHREAD_PRIO_INHERIT);
    if (pthread_mutex_init(&pump->lock, &attributes))
        pthread_mutex_init(&pump->lock, NULL);
    pthread_mutexattr_destroy(&attributes);
    pthread_cond_init(&pump->has_room, NULL);
    pump->ready = pump->stop = -1;
    bool ok = (pump->epoll = epoll_create1(EPOLL_CLOEXEC)) >= 0 &&
              (pump->ready = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) >= 0 &&
              (pump->stop = eventfd(0, EFD_CLOEXEC)) >= 0 && watch(pump, pump->stop, STOP);
    for (uint32_t i = 0; ok && i < count; i++) {
        pump->sources[i] = (struct source){.fd = fds[i], .next_room = FIRST_PIECE};
        ok = watch(pump, fds[i], i);
    }
    int error = ok ? start_thread(pump, true) : errno;
    if (ok && error)
        error = start_thread(pump, false);
    if (!error) {
        pump->is_running = true;
        pthread_setname_np(pump->thread, "kfd-pump");
        return pump;
    }
    pump_free(pump);
    errno = error;
    return NULL;
}

void pump_fds(const struct pump *pump, int fds[PUMP_FDS])
{
    fds[0] = pump->epoll;
    fds[1] = pump->ready;
    fds[2] = pump->stop;
}

int pump_fileno(const struct pump *pump)
{
    return pump->ready;
}

bool pump_is_realtime(const struct pump *pump)
{
    return pump->is_realtime;
}

/* A drop or a failure that no data followed still has to be told. */
static void tell_the_rest(struct pump *pump)
{
    for (uint32_t i = 0; i < pump->count; i++) {
        struct source *source = &pump->sources[i];
        struct piece *piece;
        if ((source->dropped || source->dropped_long_read || source->error) &&
            (piece = append(pump, i, 0))) {
            piece->error = source->error;
            source->error = 0;
            source->open = NULL;
        }
    }
}

struct piece *pump_take(struct pump *pump, size_t most)
{
    pthread_mutex_lock(&pump->lock);
    tell_the_rest(pump);
    struct piece *first = pump->first, **end = &first;
    for (size_t size = 0; *end && size < most; end = &(*end)->next) {
        struct source *source = &pump->sources[(*end)->source];
        if (source->open == *end) {
            source->open = NULL;
            if (source->next_room > FIRST_PIECE && (*end)->size < (*end)->room / 4)
                source->next_room /= 2;
        }
        size += (*end)->size;
        pump->held_bytes -= sizeof **end + (*end)->room;
    }
    pump->first = *end;
    *end = NULL;
    if (!pump->first) {
        eventfd_t ignored;
        pump->last = NULL;
        if (pump->has_signalled)
            eventfd_read(pump->ready, &ignored);
        pump->has_signalled = false;
    }
    pthread_cond_signal(&pump->has_room);
    pthread_mutex_unlock(&pump->lock);
    return first;
}

void pump_stop(struct pump *pump)
{
    /* A forked child has no such thread, and must not stop its parent's. */
    if (!pump->is_running || pump->owner != getpid())
        return;
    pump->is_running = false;
    pthread_mutex_lock(&pump->lock);
    pump->is_stopping = true;
    pthread_cond_signal(&pump->has_room);
    pthread_mutex_unlock(&pump->lock);
    eventfd_write(pump->stop, 1);
    pthread_join(pump->thread, NULL);
}

void pump_free(struct pump *pump)
{
    if (!pump || pump->owner != getpid())
        return;
    pump_stop(pump);
    for (struct piece *piece; (piece = pump->first); free(piece))
        pump->first = piece->next;
    int fds[PUMP_FDS];
    pump_fds(pump, fds);
    for (int i = 0; i < PUMP_FDS; i++)
        if (fds[i] >= 0)
            close(fds[i]);
    pthread_cond_destroy(&pump->has_room);
    pthread_mutex_destroy(&pump->lock);
    free(pump);
}
