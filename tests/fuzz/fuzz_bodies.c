/* Any bytes through the joiner and the flattener of packed bodies. They are split where a frame's
 * magic number is. */
#include <assert.h>

#include "../../tracer/recording/c/body.c"
#include "../../tracer/recording/c/counts.c"
#include "../../tracer/recording/c/join.c"

static const char MAGIC[] = "\x94\xa6tracer\xce";
enum { MAGIC_BYTES = sizeof MAGIC - 1, SIZES_BYTES = 9, MAX_BODIES = 64 };

/* What the joiner writes must be a body that it would take, with as many records as it was given. */
static void check_and_clear(struct joiner *joiner)
{
    static struct body again;
    struct buffer output = {0};
    if (!joiner->body_count)
        return;
    joiner_write(joiner, &output);
    assert(parse_body((struct slice){output.data, output.data + output.size}, &again));
    assert(size_of(again.order) == joiner->order.size);
    free(output.data);
    joiner_clear(joiner);
}

static void flatten_every_column(struct slice packed)
{
    static struct body body;
    if (!parse_body(packed, &body))
        return;
    for (const struct table *table = body.tables; table < body.tables + body.table_count; table++) {
        for (size_t i = 0; i < table->column_count; i++) {
            if (table->columns[i].type != ARRAY)
                continue;
            struct counts counts = {0};
            if (counts_add(&counts, &table->columns[i], table->records))
                assert(counts.lengths.size == table->records * sizeof(int));
            counts_free(&counts);
        }
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static struct joiner joiner;
    uint8_t *copies[MAX_BODIES]; /* each of its exact size, so that a read past its end is caught */
    size_t count = 0;
    const uint8_t *end = data + size;
    while (count < MAX_BODIES && end - data > MAGIC_BYTES + SIZES_BYTES) {
        const uint8_t *start = data + MAGIC_BYTES + SIZES_BYTES;
        const uint8_t *next = memmem(start, (size_t)(end - start), MAGIC, MAGIC_BYTES);
        data = next ? next : end;
        size_t body_bytes = (size_t)(data - start);
        if (!body_bytes)
            continue;
        uint8_t *copy = copies[count++] = memcpy(malloc(body_bytes), start, body_bytes);
        struct slice body = {copy, copy + body_bytes};
        flatten_every_column(body);
        if (!joiner_add(&joiner, body)) {
            check_and_clear(&joiner);
            joiner_add(&joiner, body);
        }
    }
    check_and_clear(&joiner);
    while (count)
        free(copies[--count]);
    return 0;
}
