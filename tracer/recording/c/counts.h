/* Flattening a packed column of maps from text to integer, as `Counts` in records/counts.py. */
#pragma once

#include "body.h"

enum { MAX_NAMES = 256 };

/* It starts as zeros, but for any `names` that are to keep their codes. */
struct counts {
    size_t name_count;
    struct slice names[MAX_NAMES];
    struct buffer lengths, codes, values; /* of int, int and int64_t */
};

/* Returns false if there is a value that is no such map, a key twice in one, or too many names. */
bool counts_add(struct counts *, const struct column *, size_t records);
void counts_free(struct counts *);
