/* As much of the HSA runtime's binary interface as the shim uses, so that it builds without ROCm.
 * Agents, signals, pools, executables and symbols are all 64-bit handles. A status of 0 is success. */
#ifndef HSA_H
#define HSA_H
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef uint64_t handle;
typedef int (*visitor)(handle item, void *data);
typedef int (*member_visitor)(handle executable, handle item, void *data);

struct table {
    uint32_t major, size, step, unused;
    void *slots[];
};

/* What a signal's handle points at. */
struct signal {
    int64_t kind, value;
    uint64_t mailbox, event;
    uint64_t ticks[2]; /* a kernel's start and end */
    uint64_t unused[2];
    uint64_t engine_start, private[3], engine_end; /* the same for a copy engine */
};

static inline struct signal *signal_at(handle signal) { return (struct signal *)(uintptr_t)signal; }

struct hsa_queue {
    uint32_t type, features;
    void *packets;
    handle doorbell;
    uint32_t size, unused;
    uint64_t id;
};

enum {
    PACKET_VENDOR = 0,
    PACKET_INVALID = 1,
    PACKET_DISPATCH = 2,
    PACKET_BARRIER_AND = 3,
    PACKET_TYPE = 0xff,
    PACKET_WAITS = 1 << 8, /* it starts only when all before it in the queue have finished */
    PACKET_RELEASE = 3 << 11,
    PACKET_SYSTEM_FENCES = 2 << 9 | 2 << 11,
};

struct packet {
    uint16_t header;
    uint8_t vendor_format, setup;
    uint16_t workgroup[3], unused;
    union {
        uint32_t grid[3];
        struct { /* an extended dispatch counts clusters of workgroups instead */
            uint32_t x;
            uint16_t y, z;
            uint8_t workgroups[3];
        } clusters;
    };
    uint32_t segment_sizes[2];
    uint64_t kernel_object, arguments, reserved;
    handle completion;
};
_Static_assert(sizeof(struct packet) == 64, "AQL packets are 64 bytes");
#define BARRIER_DEPENDENCY_AT 8
enum { FORMAT_EXTENDED_DISPATCH = 3, FORMAT_EXTENDED_DISPATCH_WITH_DESCRIPTOR = 4 };

/* From ROCm 7 an interceptor can write this. It never reaches the GPU: the runtime calls back. */
#define FORMAT_MARKER 0xfe
struct marker {
    uint16_t header;
    uint8_t vendor_format, unused[5];
    void (*callback)(const struct marker *marker, struct hsa_queue *hardware, uint64_t index);
    struct hsa_queue **out;
    uint64_t spare[5];
};

typedef bool (*signal_handler)(int64_t value, void *argument);
typedef void (*packet_writer)(const struct packet *packets, uint64_t count);
typedef void (*packet_handler)(const struct packet *packets, uint64_t count, uint64_t index,
                               void *data, packet_writer write);
typedef void (*queue_error_handler)(int status, struct hsa_queue *queue, void *data);
typedef int (*queue_creator)(handle agent, uint32_t size, uint32_t type, queue_error_handler on_error,
                             void *data, uint32_t private_bytes, uint32_t group_bytes,
                             struct hsa_queue **out);

/* What ROCm 10's hsa_amd_queue_create takes, in its version 1. */
struct queue_request {
    uint16_t version, flags;
    uint8_t engine, other[3];
    uint32_t size_bytes, priority;
    queue_error_handler on_error;
    void *error_data;
    struct hsa_queue *queue; /* out */
    const uint32_t *cu_mask;
    uint32_t type, private_bytes, cu_mask_bits;
    uint32_t reserved[9];
};
_Static_assert(sizeof(struct queue_request) == 96, "the job passes an array of them");

/* One operation of hsa_amd_memory_async_batch_copy. With `entries`, the unions hold lists. */
struct copy_request {
    uint16_t version, type, entries, traffic_class;
    handle done;
    const void *from;
    handle from_agent;
    union {
        handle to_agent;
        const handle *to_agents;
    };
    void *to;
    union {
        size_t size;
        const size_t *sizes;
    };
    size_t size_back; /* of a swap */
    uint64_t unused[8];
};
_Static_assert(sizeof(struct copy_request) == 128, "the job passes an array of them");

enum { POINTER_UNKNOWN, POINTER_ALLOCATED, POINTER_PINNED };
struct pointer_info {
    uint32_t size, type;
    uint64_t addresses[2], bytes, user_data;
    handle owner;
};

/* The runtime's functions as they were before the shim hooked any. Each array is a function's
 * variants for the memory orders. One that this runtime lacks is NULL. */
struct hsa {
    int (*init)(void);
    int (*shut_down)(void);
    int (*system_info)(int attribute, void *out);
    int (*iterate_agents)(visitor visit, void *data);
    int (*agent_info)(handle agent, int attribute, void *out);
    int (*extension_table)(uint16_t extension, uint16_t major, size_t size, void *out);

    queue_creator queue_create, intercept_create;
    int (*create_queues)(handle agent, struct queue_request *requests, uint32_t count);
    int (*set_priority)(struct hsa_queue *queue, int priority);
    int (*set_cu_mask)(const struct hsa_queue *queue, uint32_t bits, const uint32_t *mask);
    int (*queue_destroy)(struct hsa_queue *queue);
    int (*intercept_register)(struct hsa_queue *queue, packet_handler handler, void *data);
    uint64_t (*read_index)(const struct hsa_queue *queue);
    uint64_t (*write_index)(const struct hsa_queue *queue);
    void (*store_write_index[2])(struct hsa_queue *queue, uint64_t index);
    uint64_t (*add_write_index[4])(struct hsa_queue *queue, uint64_t count);
    uint64_t (*swap_write_index[4])(struct hsa_queue *queue, uint64_t expected, uint64_t index);
    int (*time_queue)(struct hsa_queue *queue, int on);
    int (*dispatch_time)(handle agent, handle signal, uint64_t out[2]);

    int (*signal_create)(int64_t value, uint32_t count, const handle *consumers, handle *out);
    int (*signal_destroy)(handle signal);
    void (*signal_store)(handle signal, int64_t value);
    int64_t (*signal_wait[2])(handle signal, int test, int64_t value, uint64_t timeout, int hint);
    int (*add_handler)(handle signal, int test, int64_t value, signal_handler function, void *argument);

    int (*time_copies)(bool on);
    int (*copy_time)(handle signal, uint64_t out[2]);
    int (*copy_now)(void *to, const void *from, size_t size);
    int (*copy)(void *to, handle to_agent, const void *from, handle from_agent, size_t size,
                uint32_t count, const handle *after, handle done);
    int (*copy_on_engine)(void *to, handle to_agent, const void *from, handle from_agent,
                          size_t size, uint32_t count, const handle *after, handle done, int engine,
                          bool force);
    int (*copy_box)(void *const *to, const void *to_offset, void *const *from,
                    const void *from_offset, const uint32_t *range, handle agent, int direction,
                    uint32_t count, const handle *after, handle done);
    int (*copy_batch)(const struct copy_request *requests, uint32_t count, uint32_t after_count,
                      const handle *after);
    int (*pointer_info)(const void *pointer, struct pointer_info *out, void *allocator, void *count,
                        void *agents);

    int (*freeze)(handle executable, const char *options);
    int (*executable_destroy)(handle executable);
    int (*iterate_symbols)(handle executable, member_visitor visit, void *data);
    int (*symbol_info)(handle symbol, int attribute, void *out);

    int (*iterate_pools)(handle agent, visitor visit, void *data);
    int (*pool_info)(handle pool, int attribute, void *out);
    int (*allocate)(handle pool, size_t size, uint32_t flags, void **out);
    int (*release)(void *memory);
    int (*pin)(void *memory, size_t size, handle *agents, int count, void **out);
    int (*pin_to_pool)(void *memory, size_t size, handle *agents, int count, handle pool,
                       uint32_t flags, void **out);
    int (*unpin)(void *memory);
    int (*allow_access)(uint32_t count, const handle *agents, const void *flags, const void *memory);
};
extern struct hsa hsa;

/* Puts `function` in the table slot that the member `original` of `hsa` was read from. */
#define HOOK(original, function)                                                       \
    do {                                                                               \
        __typeof__(hsa.original) checked = function;                                   \
        tables_hook((char *)&hsa.original - (char *)&hsa, (void *)checked);            \
    } while (0)

/* tables.c: what the tables' versions and sizes say about this runtime. */
extern struct quirks {
    bool overflow_is_unsafe; /* before ROCm 6: packets that it sets aside can change order or hang */
    bool batches;            /* ROCm 7 on: an interceptor may get many packets in one call */
    bool small_wrap_buffer;  /* ROCm 7: see batches.c */
    bool late_graph_names;   /* ROCm 7 on: see handlers.c */
    bool untested;           /* newer than any that the tests have run on */
} quirks;

bool tables_read(struct table *root); /* false, with a notice, if their version is unknown */
void tables_hook(size_t member, void *function);
#endif
