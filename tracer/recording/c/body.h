/* Finding the parts of a packed `records` body, whose keys are in docs/format.md.
 *
 * It takes only what our own writers make: the usual keys in the usual order. Whatever it refuses is
 * left to bodies.py.
 */
#pragma once

#include "msgpack.h"

enum { MAX_TABLES = 16, MAX_COLUMNS = 24 };
enum { MAX_RECORDS = 1 << 17 }; /* as in tables.py */

struct column {
    struct slice name;
    struct slice head;    /* its name and its type, up to the key "data" or "values" */
    struct slice content; /* the bytes of `data`, or the items of `values` */
    struct slice tail;    /* `null`, `names` and `shuffled` */
    enum type type;       /* BIN or ARRAY */
    size_t width;         /* of a record in `data` */
    bool may_be_shuffled;
};

struct table {
    struct slice kind;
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

/* The result points into the input. */
bool parse_body(struct slice input, struct body *);
/* These return NULL if there is none. Of two with one name they find the last, as a dict would. */
const struct table *find_table(const struct body *, struct slice kind);
const struct column *find_column(const struct table *, struct slice name);
