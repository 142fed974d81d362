/* The way of a packet through an intercepted queue.
 *
 * The job writes to a ring in ordinary memory and rings a doorbell. The runtime then shows us the
 * waiting packets, and copies what we write to the hardware's ring. What does not fit there, it sets
 * aside, and it shows us no more until that has gone in.
 *
 * So we may be shown a packet late, and in any thread. Its thread, call and time are therefore
 * noted earlier, where the job reserves its place.
 *
 * From ROCm 7.2 the waiting packets come as one batch, which brings three rules:
 *  - The runtime can set aside only one write of a call. A second one fails an assertion, or
 *    overtakes the first. So what replaces a batch is gathered into one write.
 *  - A write as long as the hardware's ring can crash it. So the job waits while half a ring of
 *    packets is waiting, and what is still too long goes in pieces as room comes free.
 *  - It copies a batch that wraps round the ring's end to a buffer of 256 packets, whatever its
 *    length. So there the job waits for the earlier packets to be taken. If it reserves more than
 *    that at once, we first fill the ring's end with empty packets, as another producer might. */
#include "shim.h"

#include <stdlib.h>
#include <string.h>

#define WRAP_BUFFER_PACKETS 256
#define SPARE_PLACES 2 /* the runtime may add a barrier packet, and keeps a place for another */
#define PAUSE_NS 50000

static void pause_briefly(void) { nanosleep(&(struct timespec){0, PAUSE_NS}, NULL); }

static struct origin *origin_of(struct queue *queue, uint64_t index) {
    return &queue->origins[index & (2 * queue->public->size - 1)];
}

/* ---- keeping batches short ---- */

static struct packet *packet_at(const struct hsa_queue *public, uint64_t index) {
    return &((struct packet *)public->packets)[index & (public->size - 1)];
}

static bool is_written(const struct hsa_queue *public, uint64_t index) {
    return (LOAD(&packet_at(public, index)->header) & PACKET_TYPE) != PACKET_INVALID;
}

static bool is_ours_to_write(struct queue *queue, uint64_t index) {
    const struct origin *origin = origin_of(queue, index);
    return LOAD(&origin->index) == index + 1 && LOAD(&origin->tid) == this_thread()->tid;
}

/* Has the runtime take the packets before `index`. While they are written and it does not, the
 * hardware's ring is full, and an untraced job would be waiting too. For one that another thread
 * has yet to write we wait only so long, and for one of this thread's not at all. */
static bool flush_until(struct queue *queue, uint64_t index) {
    struct hsa_queue *public = queue->public;
    int64_t written_at = now_ns();
    while (hsa.read_index(public) < index) {
        hsa.signal_store(public->doorbell, index - 1);
        uint64_t next = hsa.read_index(public);
        if (next >= index) break;
        if (is_written(public, next))
            written_at = now_ns();
        else if (next == hsa.read_index(public) &&
                 (is_ours_to_write(queue, next) || now_ns() - written_at > PATIENCE_NS))
            return false;
        pause_briefly();
    }
    return true;
}

static uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* Returns once the places from `index` to `end` can be written without making too long a batch. */
static void keep_batch_short(struct queue *queue, uint64_t index, uint64_t end) {
    uint32_t size = queue->public->size;
    uint64_t next = hsa.read_index(queue->public);
    /* With counters a kernel takes more than two places, so the job's half could be all it has. */
    if (end - next >= size / 2 && !queue->gpu->profile)
        flush_until(queue, least(end - size / 2 + 1, index));
    if (!quirks.small_wrap_buffer || size <= WRAP_BUFFER_PACKETS) return;
    uint64_t wrap = (end - 1) & ~(uint64_t)(size - 1);
    if (next >= wrap || end - next <= WRAP_BUFFER_PACKETS) return;
    flush_until(queue, least(least(end - WRAP_BUFFER_PACKETS, wrap), index));
}

/* If these places would by themselves be too long a batch round the ring's end, gives that end. */
static uint64_t harmful_wrap(struct hsa_queue *public, uint64_t index, uint64_t count) {
    if (count <= WRAP_BUFFER_PACKETS || !quirks.small_wrap_buffer) return 0;
    struct queue *queue = queue_of(public);
    if (!queue || !queue->joined || count > public->size) return 0;
    uint64_t wrap = (index | (public->size - 1)) + 1;
    return index + count > wrap ? wrap : 0;
}

/* Gives whether the write index has moved on from `index`, by our doing or another thread's. */
static bool skip_to_wrap(struct hsa_queue *public, uint64_t index, uint64_t count) {
    uint64_t wrap = harmful_wrap(public, index, count);
    if (!wrap || index > hsa.write_index(public) || !flush_until(queue_of(public), index)) return false;
    if (hsa.swap_write_index[0](public, index, wrap) != index) return true;
    for (; index < wrap; index++) {
        struct packet *packet = packet_at(public, index);
        memset((char *)packet + sizeof packet->header, 0, sizeof *packet - sizeof packet->header);
        STORE(&packet->header, PACKET_BARRIER_AND);
    }
    hsa.signal_store(public->doorbell, wrap - 1);
    return true;
}

static uint64_t add_many(struct hsa_queue *public, uint64_t count) {
    for (;;) {
        uint64_t index = hsa.write_index(public);
        if (skip_to_wrap(public, index, count)) continue;
        if (hsa.swap_write_index[0](public, index, index + count) == index) return index;
    }
}

/* ---- where the job reserves places ---- */

static struct origin here_and_now(uint64_t index) {
    struct thread *thread = this_thread();
    return (struct origin){index + 1, thread->call, now_ns(), thread->tid};
}

static void reserved(struct hsa_queue *public, uint64_t index, uint64_t count) {
    struct queue *queue = queue_of(public);
    if (!queue || !queue->joined || !count || count > public->size) return;
    if (quirks.batches) keep_batch_short(queue, index, index + count);
    for (struct origin origin = here_and_now(index); count--; origin.index++)
        *origin_of(queue, index++) = origin;
}

/* A lone producer sets the index itself, and so cannot be given other places. But the runtime looks
 * no further than the index, so we raise it in two steps. */
static void store_index(struct hsa_queue *public, uint64_t next, void (*store)(struct hsa_queue *, uint64_t)) {
    uint64_t index = hsa.write_index(public), wrap = harmful_wrap(public, index, next - index);
    reserved(public, index, next - index);
    if (wrap) {
        store(public, wrap);
        flush_until(queue_of(public), wrap);
    }
    store(public, next);
}

/* Each function comes in several memory orders. */
#define RESERVERS(n)                                                                        \
    static uint64_t add_##n(struct hsa_queue *queue, uint64_t count) {                      \
        bool is_many = count > WRAP_BUFFER_PACKETS && quirks.small_wrap_buffer;             \
        uint64_t index = is_many ? add_many(queue, count) : hsa.add_write_index[n](queue, count); \
        reserved(queue, index, count);                                                      \
        return index;                                                                       \
    }                                                                                       \
    static uint64_t swap_##n(struct hsa_queue *queue, uint64_t expected, uint64_t next) {   \
        if (skip_to_wrap(queue, expected, next - expected)) return hsa.write_index(queue);  \
        uint64_t index = hsa.swap_write_index[n](queue, expected, next);                    \
        if (index == expected) reserved(queue, index, next - index);                        \
        return index;                                                                       \
    }
RESERVERS(0)
RESERVERS(1)
RESERVERS(2)
RESERVERS(3)

static void store_0(struct hsa_queue *queue, uint64_t next) { store_index(queue, next, hsa.store_write_index[0]); }
static void store_1(struct hsa_queue *queue, uint64_t next) { store_index(queue, next, hsa.store_write_index[1]); }

/* ---- where the runtime shows us packets. It holds the queue's lock. ---- */

static bool make_room_to_gather(struct queue *queue, uint64_t count) {
    if (count <= queue->gathered_room) return true;
    struct packet *grown = realloc(queue->gathered, count * sizeof *grown);
    if (!grown) return false;
    queue->gathered = grown;
    queue->gathered_room = count;
    return true;
}

static void note_hardware_queue(const struct marker *marker, struct hsa_queue *hardware, uint64_t index) {
    (void)index;
    *marker->out = hardware;
}

static void write_batch(struct queue *queue, const struct packet *packets, uint64_t count,
                        packet_writer write) {
    uint32_t size = queue->public->size;
    if (quirks.batches && count >= size && !queue->hardware) {
        struct marker marker = {PACKET_VENDOR, FORMAT_MARKER, {0}, note_hardware_queue, &queue->hardware, {0}};
        write((const struct packet *)&marker, 1);
    }
    while (queue->hardware && count >= size) {
        uint64_t used = hsa.write_index(queue->hardware) - hsa.read_index(queue->hardware);
        if (used + SPARE_PLACES >= size) {
            pause_briefly();
            continue;
        }
        uint64_t piece = least(size - SPARE_PLACES - used, count - (size - 1));
        write(packets, piece);
        packets += piece;
        count -= piece;
    }
    if (count) write(packets, count);
}

static void pass_unchanged(struct queue *queue, const struct packet *packets, uint64_t count,
                           packet_writer write) {
    for (uint64_t i = 0; i < count; i++)
        if (is_kernel(&packets[i])) ring_lose(&ring, KERNEL);
    queue->written += count;
    write_batch(queue, packets, count, write);
}

void batches_rewrite(const struct packet *packets, uint64_t count, uint64_t index, void *data,
                     packet_writer write) {
    struct queue *queue = data;
    if (!LOAD(&state.hooked)) {
        write(packets, count);
        return;
    }
    if (!make_room_to_gather(queue, count * MAX_PACKETS)) {
        pass_unchanged(queue, packets, count, write);
        return;
    }
    bool waits = quirks.overflow_is_unsafe || (queue->gpu->profile && is_recording());
    size_t gathered = 0;
    for (uint64_t i = 0; i < count; i++) {
        if (waits && !dispatches_have_room(queue)) {
            /* All that is gathered is known to fit, so this write cannot be set aside. */
            if (gathered) write(queue->gathered, gathered);
            gathered = 0;
            dispatches_wait_for_room(queue);
            waits = dispatches_have_room(queue);
        }
        struct origin origin = *origin_of(queue, index);
        if (origin.index != index + 1) origin = here_and_now(index);
        gathered += dispatches_rewrite(queue, &packets[i], &origin, queue->gathered + gathered);
        /* Before ROCm 7, several packets are what another tool made of the one at `index`. */
        if (quirks.batches) index++;
    }
    write_batch(queue, queue->gathered, gathered, write);
    if (LOAD(&queue->gpu->running)) collect_soon();
}

void batches_start(void) {
#define HOOK_RESERVERS(n) HOOK(add_write_index[n], add_##n); HOOK(swap_write_index[n], swap_##n)
    HOOK_RESERVERS(0);
    HOOK_RESERVERS(1);
    HOOK_RESERVERS(2);
    HOOK_RESERVERS(3);
    HOOK(store_write_index[0], store_0);
    HOOK(store_write_index[1], store_1);
}
