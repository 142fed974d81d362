#include "counts.h"

/* Returns a name's code, or MAX_NAMES if there is no room for it. Names mostly come in the same
 * order, so the search begins at a `guess`. */
static size_t code_of(struct counts *counts, struct slice name, size_t guess)
{
    for (size_t tries = 0, code = guess; tries < counts->name_count; tries++, code++) {
        if (code >= counts->name_count)
            code = 0;
        if (are_equal(counts->names[code], name))
            return code;
    }
    if (counts->name_count == MAX_NAMES)
        return MAX_NAMES;
    counts->names[counts->name_count] = name;
    return counts->name_count++;
}

bool counts_add(struct counts *counts, const struct column *column, size_t records)
{
    size_t last_row[MAX_NAMES] = {0}; /* in which each name was seen, counting from 1 */
    struct slice input = column->content;
    for (size_t row = 1; row <= records; row++) {
        struct item map, name, value;
        if (column->type != ARRAY || !expect(&input, MAP, &map) || map.number > MAX_NAMES)
            return false;
        write_bytes(&counts->lengths, &(int){(int)map.number}, sizeof(int));
        for (size_t i = 0, guess = 0; i < map.number; i++) {
            if (!expect(&input, STR, &name) || !expect(&input, UINT, &value) ||
                value.number > INT64_MAX)
                return false;
            size_t code = code_of(counts, name.payload, guess);
            if (code == MAX_NAMES || last_row[code] == row)
                return false;
            last_row[code] = row;
            guess = code + 1;
            write_bytes(&counts->codes, &(int){(int)code}, sizeof(int));
            write_bytes(&counts->values, &value.number, sizeof value.number);
        }
    }
    return !counts->lengths.has_failed && !counts->codes.has_failed && !counts->values.has_failed;
}

void counts_free(struct counts *counts)
{
    free(counts->lengths.data);
    free(counts->codes.data);
    free(counts->values.data);
}
