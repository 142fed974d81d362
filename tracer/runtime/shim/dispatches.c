/* Times each kernel with a signal of ours, which raises no interrupt and is looked at later.
 *
 * If the job gave the kernel a signal, a barrier packet that follows the kernel carries it. Having a
 * host thread pass it on would delay it, and could let a later packet's signal overtake it. */
#include "shim.h"

#include <stdlib.h>
#include <string.h>

#define MAX_OVERLAPPING 256 /* how many unfinished kernels of a queue we look past */
#define PER_LOCK 32

struct dispatch {
    struct dispatch *next;
    struct dispatch *after; /* whose signal a packet of ours waits for */
    struct queue *queue;    /* NULL once it has finished */
    uint32_t users, slot;
    handle timer, stopped, jobs_signal;
    struct reading *reading;
    uint64_t position;
    bool waits;
    struct entry record;
};

static uint64_t last_dispatch_id;

static handle last_signal(const struct dispatch *d) { return d->reading ? d->stopped : d->timer; }

/* With only a GPU as its consumer, a signal uses up none of the driver's 4096 events. */
static bool arm(struct gpu *gpu, handle *signal) {
    if (!*signal && hsa.signal_create(1, 1, &gpu->agent, signal)) return false;
    signal_at(*signal)->ticks[0] = signal_at(*signal)->ticks[1] = 0;
    STORE(&signal_at(*signal)->value, 1);
    return true;
}

static void let_go(struct gpu *gpu, struct dispatch *d) {
    if (!d || --d->users) return;
    d->next = gpu->spare;
    gpu->spare = d;
}

static struct dispatch *take_spare(struct gpu *gpu) {
    struct dispatch *d = gpu->spare ? gpu->spare : calloc(1, sizeof *d);
    if (!d) return NULL;
    gpu->spare = d->next;
    d->users = 1;
    d->next = d->after = NULL;
    d->reading = NULL;
    if (arm(gpu, &d->timer)) return d;
    let_go(gpu, d);
    return NULL;
}

static void finish(struct queue *queue, struct dispatch **link, int outcome) {
    struct gpu *gpu = queue->gpu;
    struct dispatch *d = *link;
    struct entry *record = &d->record;
    uint64_t times[2], *ticks = signal_at(d->timer)->ticks;
    bool ran = outcome == OUTCOME_COMPLETE;
    record->outcome = outcome;
    if (ran) record->complete_ns = now_ns();
    if (ran && ticks[0] && ticks[1] && !hsa.dispatch_time(gpu->agent, d->timer, times)) {
        record->time_ns = system_ns(times[0]);
        record->duration_ns = system_ns(times[1]) - record->time_ns;
        if (d->jobs_signal) signal_timed(d->jobs_signal, record->dispatch_id, ticks);
    }
    if (d->slot != NO_SLOT) {
        ring.entries[d->slot] = *record;
        ring_finish(&ring, d->slot);
    }
    if (d->reading) counters_end(gpu, d->reading, ran ? record : NULL);
    if (link == &queue->running) STORE(&queue->consumed, d->position);
    if (!(*link = d->next)) queue->running_end = link;
    queue->stuck = false;
    d->queue = NULL;
    STORE(&gpu->running, gpu->running - 1);
    let_go(gpu, d->after);
    let_go(gpu, d);
}

/* Gives whether it stopped early, so that a thread that launches can have the lock. */
static bool collect_queue(struct queue *queue) {
    unsigned finished = 0, unfinished = 0;
    for (struct dispatch **link = &queue->running, *d; (d = *link);) {
        if (unfinished && (d->waits || unfinished == MAX_OVERLAPPING)) break;
        if (LOAD(&signal_at(last_signal(d))->value) > 0) {
            unfinished++;
            link = &d->next;
        } else {
            finish(queue, link, OUTCOME_COMPLETE);
            if (++finished == PER_LOCK) return true;
        }
    }
    return false;
}

static void collect_gpu(struct gpu *gpu) {
    for (bool more = LOAD(&gpu->running); more;) {
        more = false;
        pthread_mutex_lock(&gpu->lock);
        for (struct queue *queue = gpu->queues; queue; queue = queue->next)
            more |= collect_queue(queue);
        pthread_mutex_unlock(&gpu->lock);
    }
}

bool dispatches_collect(void) {
    bool busy = false;
    for (unsigned i = 0; i < gpu_count; i++) {
        busy |= LOAD(&gpus[i].running) != 0;
        collect_gpu(&gpus[i]);
    }
    return busy;
}

bool dispatches_have_room(struct queue *queue) {
    /* The runtime may add a barrier packet of its own, and keeps a place free for another. */
    return queue->written - LOAD(&queue->consumed) + MAX_PACKETS + 2 <= queue->public->size;
}

/* An untraced job waits when the hardware's ring is full. An intercepted queue instead sets packets
 * aside. Before ROCm 6 that can reorder them or hang, and with counters it could put a kernel in line
 * behind one that needs it. So there we keep the job's wait, for as long as the GPU gets on. */
void dispatches_wait_for_room(struct queue *queue) {
    for (int64_t since = 0;;) {
        pthread_mutex_lock(&queue->gpu->lock);
        bool full = queue->running && !queue->stuck && !dispatches_have_room(queue);
        if (full && !since) since = now_ns();
        if (full && now_ns() - since > PATIENCE_NS) queue->stuck = true;
        pthread_mutex_unlock(&queue->gpu->lock);
        if (!full) return;
        nanosleep(&(struct timespec){0, 20000}, NULL);
        collect_gpu(queue->gpu);
    }
}

static struct packet barrier(handle dependency, handle completion, uint16_t fences) {
    struct packet packet = {.header = PACKET_BARRIER_AND | PACKET_WAITS | fences,
                            .completion = completion};
    memcpy((char *)&packet + BARRIER_DEPENDENCY_AT, &dependency, sizeof dependency);
    return packet;
}

/* A GPU has one set of counters, so while any are to be read its kernels run one at a time. */
static unsigned line_up(struct dispatch *d, bool matches, struct packet *out) {
    struct gpu *gpu = d->queue->gpu;
    struct dispatch *latest = gpu->latest;
    unsigned count = 0;
    if (latest && latest->queue) {
        d->waits = true;
        if (latest->queue != d->queue) {
            (d->after = latest)->users++;
            out[count++] = barrier(last_signal(latest), 0, 0);
        }
    }
    if (counters_are_over()) return count;
    let_go(gpu, latest);
    (gpu->latest = d)->users++;
    if (arm(gpu, &d->stopped) && (d->reading = counters_begin(gpu, matches))) {
        d->waits = true;
        count += counters_before(d->reading, d->queue, out + count);
    }
    return count;
}

/* With the GPU's lock. Gives how many packets replace the kernel's. */
static unsigned rewrite(struct dispatch *d, const struct packet *packet, bool matches,
                        struct packet *out) {
    struct queue *queue = d->queue;
    d->waits = packet->header & PACKET_WAITS;
    unsigned count = queue->gpu->profile ? line_up(d, matches, out) : 0;
    d->position = queue->written + count;
    out[count] = *packet;
    if (d->waits) out[count].header |= PACKET_WAITS;
    out[count++].completion = d->timer;
    if (d->reading) {
        count += counters_after(d->reading, out + count);
        out[count - 1].completion = d->stopped;
    }
    if ((d->jobs_signal = packet->completion))
        out[count++] = barrier(0, d->jobs_signal, packet->header & PACKET_RELEASE);
    *queue->running_end = d;
    queue->running_end = &d->next;
    STORE(&queue->gpu->running, queue->gpu->running + 1);
    return count;
}

bool is_kernel(const struct packet *packet) {
    int type = packet->header & PACKET_TYPE, format = packet->vendor_format;
    if (type != PACKET_VENDOR) return type == PACKET_DISPATCH;
    return format == FORMAT_EXTENDED_DISPATCH || format == FORMAT_EXTENDED_DISPATCH_WITH_DESCRIPTOR;
}

static uint32_t work_items(const struct packet *packet, int axis) {
    if ((packet->header & PACKET_TYPE) == PACKET_DISPATCH) return packet->grid[axis];
    uint64_t clusters[] = {packet->clusters.x, packet->clusters.y, packet->clusters.z};
    uint64_t items = clusters[axis] * packet->clusters.workgroups[axis] * packet->workgroup[axis];
    return items < UINT32_MAX ? items : UINT32_MAX;
}

static unsigned trace(struct queue *queue, const struct packet *packet, const struct origin *origin,
                      struct packet *out) {
    struct gpu *gpu = queue->gpu;
    struct kernel_name name = code_name(packet->kernel_object);
    struct entry record = {
        .type = KERNEL, .name = name.id, .tid = origin->tid, .gpu_id = gpu->id,
        .correlation_id = origin->call ? origin->call : NO_U64,
        .time_ns = origin->time_ns, .duration_ns = NO_TIME,
        .dispatch_ns = origin->time_ns, .complete_ns = NO_TIME,
        .queue_id = queue->public->id, .dispatch_id = ADD(&last_dispatch_id, 1) + 1};
    for (int i = 0; i < 3; i++) {
        record.grid[i] = work_items(packet, i);
        record.workgroup[i] = packet->workgroup[i];
    }
    STORE(&ring.header->launches, 0);
    if (packet->completion) signal_used_by(packet->completion, record.dispatch_id);

    unsigned count = 0;
    pthread_mutex_lock(&gpu->lock);
    struct dispatch *d = take_spare(gpu);
    if (d) {
        d->queue = queue;
        d->record = record;
        if ((d->slot = ring_reserve(&ring, &this_thread()->run, KERNEL)) != NO_SLOT) {
            ring.entries[d->slot] = record;
            ring_begin(&ring, d->slot);
        }
        count = rewrite(d, packet, name.matches, out);
    } else {
        ring_lose(&ring, KERNEL);
    }
    pthread_mutex_unlock(&gpu->lock);
    return count;
}

/* The runtime holds the queue's lock, so `written` is ours. */
unsigned dispatches_rewrite(struct queue *queue, const struct packet *packet,
                            const struct origin *origin, struct packet out[MAX_PACKETS]) {
    unsigned count = 0;
    /* On an old runtime the signals are also how we know that there is room. */
    if (is_kernel(packet) && (is_recording() || quirks.overflow_is_unsafe))
        count = trace(queue, packet, origin, out);
    else if (packet->completion)
        signal_used_by(packet->completion, 0);
    if (!count) out[count++] = *packet;
    queue->written += count;
    return count;
}

void dispatches_abandon(struct queue *queue, bool destroyed) {
    struct gpu *gpu = queue->gpu;
    pthread_mutex_lock(&gpu->lock);
    for (struct dispatch *d; (d = queue->running);) {
        if (destroyed) {
            STORE(&signal_at(last_signal(d))->value, 0); /* another queue may be waiting for it */
        } else { /* the GPU may yet write to its signals and buffers, so they are never reused */
            d->users++;
            d->reading = NULL;
        }
        finish(queue, &queue->running, OUTCOME_ORPHANED);
    }
    struct queue **link = &gpu->queues;
    while (*link && *link != queue) link = &(*link)->next;
    if (*link) *link = queue->next;
    pthread_mutex_unlock(&gpu->lock);
}

void dispatches_free_spares(void) {
    for (struct gpu *gpu = gpus; gpu < gpus + gpu_count; gpu++) {
        pthread_mutex_lock(&gpu->lock);
        struct dispatch *spares = gpu->spare;
        gpu->spare = NULL;
        pthread_mutex_unlock(&gpu->lock);
        for (struct dispatch *d; (d = spares); free(d)) {
            spares = d->next;
            if (d->timer) hsa.signal_destroy(d->timer);
            if (d->stopped) hsa.signal_destroy(d->stopped);
        }
    }
}

void dispatches_stop(void) {
    for (struct gpu *gpu = gpus; gpu < gpus + gpu_count; gpu++) let_go(gpu, gpu->latest);
    dispatches_free_spares();
}
