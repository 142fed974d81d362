/* What the parts of tracer.kfd._native share. Only module.c knows about Python. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* The kinds and their columns are in the order of TIMED_COLUMNS in lines.py. */
enum { MIGRATE_START, MIGRATE_END, FAULT_START, FAULT_END, EVICT, RESTORE, UNMAP, TIMED_KINDS };
enum { FAULTS, MIGRATIONS, STALLS, SPAN_KINDS };
enum { PAIRED_KINDS = UNMAP, MAX_COLUMNS = 12, MAX_TRIGGERS = 8 };

/* Rows of one kind, as packed columns. `widths` ends with a zero. */
struct table {
    const uint8_t *widths;
    size_t length, room;
    char *columns[MAX_COLUMNS];
};

static inline bool table_make_room(struct table *table)
{
    if (table->length < table->room)
        return true;
    size_t room = table->room ? 2 * table->room : 256;
    for (int i = 0; table->widths[i]; i++) {
        char *grown = realloc(table->columns[i], room * table->widths[i]);
        if (!grown)
            return false;
        table->columns[i] = grown;
    }
    table->room = room;
    return true;
}

static inline void table_free(struct table *table)
{
    for (int i = 0; i < MAX_COLUMNS; i++)
        free(table->columns[i]);
    *table = (struct table){.widths = table->widths};
}

/* Set a column of the row after the last. */
#define PUT(table, column, type, value) (((type *)(table)->columns[column])[(table)->length] = (value))

extern const uint8_t ORDER_WIDTHS[], EVENT_WIDTHS[TIMED_KINDS][MAX_COLUMNS];

static inline bool order_add(struct table *order, uint8_t code)
{
    if (!table_make_room(order))
        return false;
    PUT(order, 0, uint8_t, code);
    order->length++;
    return true;
}

/* decode.c */

struct decoder {
    uint64_t page_size;
    bool prefixed, out_of_memory;
    uint8_t codes[TIMED_KINDS];
    int64_t latest_ns;
    struct table order, tables[TIMED_KINDS];
};

void decoder_init(struct decoder *, uint64_t page_size, bool prefixed, const uint8_t *codes);
/* Takes whole timed lines. Returns how many bytes they were. */
size_t decoder_feed(struct decoder *, const char *data, size_t size);
void decoder_free(struct decoder *);

/* pair.c */

struct events {
    size_t length;
    const char *columns[MAX_COLUMNS];
};

struct cut { /* as _CUT in pairing.py */
    int64_t gpu_id, pid, time_ns;
    int16_t tables, outcome;
    uint8_t has_gpu_id, has_pid, has_time;
};

struct pairer;
struct pairer *pairer_new(const uint8_t *events, const uint8_t *spans, const uint8_t *cutters,
                          size_t cutter_count, uint64_t seed);
enum paired { PAIRED, PAIR_OUT_OF_MEMORY, PAIR_MISMATCH };
/* Each cutter in `order` takes the next cut, and those left over come last. The results are added
 * to `new_order` and `spans`, which start from `pairer_results` and are the caller's to free. */
enum paired pairer_feed(struct pairer *, const uint8_t *order, size_t length,
                        const struct events *events, const char *cuts, size_t cut_count,
                        struct table *new_order, struct table *spans);
void pairer_results(struct table *new_order, struct table *spans);
void pairer_free(struct pairer *);

/* pump.c */

struct piece { /* as Piece in pump.py */
    struct piece *next;
    uint32_t source, size, room;
    uint64_t dropped;
    bool is_one_read, dropped_long_read;
    int error;
    char data[];
};

struct pump;
/* NULL with errno on failure. A `queue_bytes` of 0 means pipes. */
struct pump *pump_start(const int *fds, size_t count, size_t queue_bytes, size_t buffer_bytes);
enum { PUMP_FDS = 3 };
void pump_fds(const struct pump *, int fds[PUMP_FDS]); /* all that it opened */
int pump_fileno(const struct pump *);
bool pump_is_realtime(const struct pump *);
/* A list of about `most` bytes, each piece of which the caller frees. */
struct piece *pump_take(struct pump *, size_t most);
void pump_stop(struct pump *);
void pump_free(struct pump *);
