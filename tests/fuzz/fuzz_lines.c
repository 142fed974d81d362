/* Any bytes through the C decoder, and what it makes of them through the C pairer. */
#include <assert.h>

#include "../../tracer/kfd/c/decode.c"
#include "../../tracer/kfd/c/pair.c"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const uint8_t codes[] = {0, 1, 2, 3, 4, 5, 6}, span_codes[] = {7, 8, 9}, cutter = 10;
    struct decoder decoder;
    struct cut *cuts = calloc(size + 1, sizeof *cuts);
    size_t cut_count = 0;
    decoder_init(&decoder, 4096, size & 1, codes);
    for (size_t at = 0; at < size;) {
        at += decoder_feed(&decoder, (const char *)data + at, size - at);
        const uint8_t *end = at < size ? memchr(data + at, '\n', size - at) : NULL;
        if (!end)
            break;
        /* A line that it refuses becomes a loss or an exit. */
        cuts[cut_count++] = (struct cut){10, 7, data[at], data[at] & 7, ORPHANED, data[at] & 8,
                                         data[at] & 16, data[at] & 32};
        order_add(&decoder.order, cutter);
        at = (size_t)(end - data) + 1;
    }
    cuts[cut_count++] = (struct cut){.tables = 7, .outcome = OPEN};

    struct events events[PAIRED_KINDS] = {0};
    for (int kind = 0; kind < PAIRED_KINDS; kind++) {
        events[kind].length = decoder.tables[kind].length;
        memcpy(events[kind].columns, decoder.tables[kind].columns, sizeof events[kind].columns);
    }
    struct table order, spans[SPAN_KINDS];
    struct pairer *pairer = pairer_new(codes, span_codes, &cutter, 1, size);
    pairer_results(&order, spans);
    enum paired paired = pairer_feed(pairer, (uint8_t *)decoder.order.columns[0], decoder.order.length,
                                     events, (const char *)cuts, cut_count, &order, spans);
    assert(paired == PAIRED);
    /* Every start becomes exactly one span. */
    assert(spans[FAULTS].length == events[FAULT_START].length);
    assert(spans[MIGRATIONS].length == events[MIGRATE_START].length);
    assert(spans[STALLS].length <= events[EVICT].length);

    table_free(&order);
    for (int kind = 0; kind < SPAN_KINDS; kind++)
        table_free(&spans[kind]);
    pairer_free(pairer);
    decoder_free(&decoder);
    free(cuts);
    return 0;
}
