/* Joining neighbouring `records` bodies while they are still packed. Two columns can be joined if
 * they differ only in their content, and are not shuffled. */
#pragma once

#include "body.h"

enum { MAX_INPUT_BYTES = 1 << 20 }; /* of one join, so that every length fits 32 bits */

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
