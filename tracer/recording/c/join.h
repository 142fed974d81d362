/* Joining neighbouring `records` bodies while they are still packed. docs/format.md has the keys.
 *
 * It takes only what our own encoder writes for a few records: the usual keys in the usual order,
 * and columns that are not shuffled. Whatever it refuses is left to bodies.py.
 */
#pragma once

#include "msgpack.h"

enum { MAX_TABLES = 16, MAX_COLUMNS = 24 };
enum { MAX_INPUT_BYTES = 1 << 20 }; /* of one join, so that every length fits 32 bits */

/* Two columns can be joined if they differ only in their `content`. */
struct column {
    struct slice head;    /* its name and its type, up to the key "data" or "values" */
    struct slice content; /* the bytes of `data`, or the items of `values` */
    struct slice tail;    /* `null` and `names` */
    enum type type;       /* BIN or ARRAY */
    size_t width;         /* of a record in `data` */
};

struct table {
    struct slice head; /* up to the key "count", and so with its kind */
    size_t records, column_count;
    struct column columns[MAX_COLUMNS];
};

struct body {
    struct slice head; /* up to the key "order" */
    struct slice trace, order;
    uint64_t position;
    size_t table_count;
    struct table tables[MAX_TABLES];
};

/* It starts as zeros. It points into the bodies that it takes, until `joiner_clear`. */
struct joiner {
    size_t body_count, input_bytes;
    struct body joined; /* with each kind's first table, in which `records` is the total */
    struct body next;
    struct buffer order, contents[MAX_TABLES][MAX_COLUMNS];
};

/* Takes a body if it carries on from those so far. Otherwise it changes nothing. */
bool joiner_add(struct joiner *, struct slice packed);
/* Writes one body with the records of all that were taken, of which there must be one. */
void joiner_write(const struct joiner *, struct buffer *output);
/* Frees what it holds, and starts afresh. */
void joiner_clear(struct joiner *);
