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
 *    length. So we never let a longer one form there. */
#include "shim.h"

#include <stdlib.h>

#define WRAP_BUFFER_PACKETS 256
#define SPARE_PLACES 2 /* the runtime may add a barrier packet, and keeps a place for another */
#define PAUSE_NS 50000

static unsigned splits_wanted; /* how many queues have a `split_at` */

static void pause_briefly(void) { nanosleep(&(struct timespec){0, PAUSE_NS}, NULL); }

static struct origin *origin_of(struct queue *queue, uint64_t index) {
    return &queue->origins[index & (2 * queue->public->size - 1)];
}

/* ---- keeping batches short ---- */

static uint16_t *header_at(const struct hsa_queue *public, uint64_t index) {
    return &((struct packet *)public->packets)[index & (public->size - 1)].header;
}

static bool is_written(const struct hsa_queue *public, uint64_t index) {
    return (LOAD(header_at(public, index)) & PACKET_TYPE) != PACKET_INVALID;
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
        hsa.signal_store[1](public->doorbell, index - 1);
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

static void want_split(struct queue *queue, uint64_t index) {
    if (!__atomic_exchange_n(&queue->split_at, index, __ATOMIC_ACQ_REL)) ADD(&splits_wanted, 1);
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
    uint64_t safe = least(end - WRAP_BUFFER_PACKETS, wrap);
    flush_until(queue, least(safe, index));
    if (safe > index) want_split(queue, wrap); /* they are such a batch by themselves */
}

/* Hides the ring's first packet until the runtime has taken those at the ring's end. */
static void split(handle doorbell) {
    struct queue *queue = LOAD(&state.hooked) ? queue_with_doorbell(doorbell) : NULL;
    uint64_t wrap = queue ? __atomic_exchange_n(&queue->split_at, 0, __ATOMIC_ACQ_REL) : 0;
    if (!wrap) return;
    ADD(&splits_wanted, -1);
    struct hsa_queue *public = queue->public;
    if (hsa.read_index(public) >= wrap) return;
    bool flushed = false;
    if (is_written(public, wrap)) {
        uint16_t header = __atomic_exchange_n(header_at(public, wrap), PACKET_INVALID, __ATOMIC_ACQ_REL);
        flushed = flush_until(queue, wrap);
        STORE(header_at(public, wrap), header);
    }
    if (!flushed) want_split(queue, wrap); /* the job has more to write, and will ring again */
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

/* Each function comes in several memory orders. */
#define RESERVERS(n)                                                                        \
    static uint64_t add_##n(struct hsa_queue *queue, uint64_t count) {                      \
        uint64_t index = hsa.add_write_index[n](queue, count);                              \
        reserved(queue, index, count);                                                      \
        return index;                                                                       \
    }                                                                                       \
    static uint64_t swap_##n(struct hsa_queue *queue, uint64_t expected, uint64_t next) {   \
        uint64_t index = hsa.swap_write_index[n](queue, expected, next);                    \
        if (index == expected) reserved(queue, index, next - index);                        \
        return index;                                                                       \
    }
#define STORERS(n)                                                                          \
    static void store_index_##n(struct hsa_queue *queue, uint64_t next) {                   \
        uint64_t index = hsa.write_index(queue);                                            \
        reserved(queue, index, next - index);                                               \
        hsa.store_write_index[n](queue, next);                                              \
    }                                                                                       \
    static void store_signal_##n(handle signal, int64_t value) {                            \
        if (LOAD(&splits_wanted)) split(signal);                                            \
        hsa.signal_store[n](signal, value);                                                 \
    }
RESERVERS(0)
RESERVERS(1)
RESERVERS(2)
RESERVERS(3)
STORERS(0)
STORERS(1)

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
    splits_wanted = 0;
#define HOOK_RESERVERS(n) HOOK(add_write_index[n], add_##n); HOOK(swap_write_index[n], swap_##n)
    HOOK_RESERVERS(0);
    HOOK_RESERVERS(1);
    HOOK_RESERVERS(2);
    HOOK_RESERVERS(3);
    HOOK(store_write_index[0], store_index_0);
    HOOK(store_write_index[1], store_index_1);
    if (!quirks.small_wrap_buffer) return;
    HOOK(signal_store[0], store_signal_0);
    HOOK(signal_store[1], store_signal_1);
}
