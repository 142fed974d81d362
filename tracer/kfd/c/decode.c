/* The driver's timed lines, to columns. TimedLines in lines.py is the reference. */
#include "native.h"

enum { MAX_NAME = 15 };

const uint8_t ORDER_WIDTHS[] = {1, 0};
const uint8_t EVENT_WIDTHS[TIMED_KINDS][MAX_COLUMNS] = {
    [MIGRATE_START] = {8, 4, 8, 8, 4, 4, 4, 4, 2},
    [MIGRATE_END] = {8, 4, 8, 8, 4, 4, 2, 4},
    [FAULT_START] = {8, 4, 8, 4, 2},
    [FAULT_END] = {8, 4, 8, 4, 2},
    [EVICT] = {8, 4, 4, 2},
    [RESTORE] = {8, 4, 4, 1},
    [UNMAP] = {8, 4, 8, 8, 4, 2},
};

/* Each digit's value plus one. */
static const uint8_t DIGITS[256] = {
    ['0'] = 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, ['a'] = 11, 12, 13, 14, 15, 16,
};

/* Nothing below matches a newline, and one always follows, so nothing needs a length. */
typedef const unsigned char *cursor;

static inline bool literal(cursor *at, char wanted)
{
    if (**at != (unsigned char)wanted)
        return false;
    ++*at;
    return true;
}

static inline bool decimal(cursor *at, uint64_t most, uint64_t *value)
{
    cursor start = *at, end = start;
    uint64_t sum = 0;
    for (unsigned digit; (digit = *end - (unsigned)'0') < 10; end++)
        sum = sum * 10 + digit;
    *at = end;
    *value = sum;
    return end > start && end - start <= 19 && sum <= most;
}

static inline bool hex(cursor *at, uint64_t *value)
{
    cursor start = *at, end = start;
    uint64_t sum = 0;
    for (unsigned digit; (digit = DIGITS[*end]); end++)
        sum = sum << 4 | (digit - 1);
    *at = end;
    *value = sum;
    return end > start && end - start <= 16;
}

static inline bool gpu(cursor *at, struct table *table, int column)
{
    uint64_t value;
    if (!hex(at, &value) || value > UINT32_MAX)
        return false;
    PUT(table, column, uint32_t, (uint32_t)value);
    return true;
}

static inline bool pages(cursor *at, struct table *table, int column, uint64_t page_size)
{
    uint64_t value;
    if (!hex(at, &value) || __builtin_mul_overflow(value, page_size, &value))
        return false;
    PUT(table, column, uint64_t, value);
    return true;
}

static inline bool trigger(cursor *at, struct table *table, int column)
{
    uint64_t value;
    if (!literal(at, ' ') || !decimal(at, INT16_MAX, &value))
        return false;
    PUT(table, column, int16_t, (int16_t)value);
    return true;
}

/* "@page(pages) " */
static inline bool range(cursor *at, struct table *table, uint64_t page_size)
{
    return literal(at, '@') && pages(at, table, 2, page_size) && literal(at, '(') &&
           pages(at, table, 3, page_size) && literal(at, ')') && literal(at, ' ');
}

/* "from->to" */
static inline bool route(cursor *at, struct table *table)
{
    return gpu(at, table, 4) && literal(at, '-') && literal(at, '>') && gpu(at, table, 5);
}

static inline bool error(cursor *at, struct table *table)
{
    PUT(table, 7, int32_t, INT32_MIN);
    if (!literal(at, ' '))
        return true;
    uint64_t value;
    bool negative = literal(at, '-');
    if (!decimal(at, INT32_MAX, &value))
        return false;
    PUT(table, 7, int32_t, negative ? -(int32_t)value : (int32_t)value);
    return true;
}

/* "@page(gpu) " and one of two letters */
static inline bool fault(cursor *at, struct table *table, uint64_t page_size, const char *letters)
{
    if (!(literal(at, '@') && pages(at, table, 2, page_size) && literal(at, '(') &&
          gpu(at, table, 3) && literal(at, ')') && literal(at, ' ')))
        return false;
    PUT(table, 4, int16_t, **at == letters[1]);
    return literal(at, letters[0]) || literal(at, letters[1]);
}

static inline bool restore(cursor *at, struct table *table)
{
    if (!gpu(at, table, 2))
        return false;
    bool rescheduled = false;
    if (literal(at, ' ') && !literal(at, '0') && !literal(at, '\0'))
        rescheduled = literal(at, 'R');
    PUT(table, 3, uint8_t, rescheduled);
    return true;
}

static inline bool details(cursor *at, int kind, struct table *table, uint64_t page_size)
{
    switch (kind) {
    case MIGRATE_START:
        return range(at, table, page_size) && route(at, table) && literal(at, ' ') &&
               gpu(at, table, 6) && literal(at, ':') && gpu(at, table, 7) && trigger(at, table, 8);
    case MIGRATE_END:
        return range(at, table, page_size) && route(at, table) && trigger(at, table, 6) &&
               error(at, table);
    case FAULT_START:
        return fault(at, table, page_size, "RW");
    case FAULT_END:
        return fault(at, table, page_size, "MU");
    case EVICT:
        return gpu(at, table, 2) && trigger(at, table, 3);
    case RESTORE:
        return restore(at, table);
    default:
        return range(at, table, page_size) && gpu(at, table, 4) && trigger(at, table, 5);
    }
}

/* Returns the start of the next line, or NULL with nothing added. */
static cursor take_line(struct decoder *decoder, cursor at)
{
    int kind = DIGITS[*at++] - 6; /* ids 5 to b */
    uint64_t time_ns, pid;
    if (kind < 0 || kind >= TIMED_KINDS || !literal(&at, ' ') ||
        !decimal(&at, INT64_MAX, &time_ns) || !literal(&at, ' ') || !literal(&at, '-') ||
        !decimal(&at, INT32_MAX, &pid) || !literal(&at, ' '))
        return NULL;
    struct table *table = &decoder->tables[kind];
    if (!table_make_room(table) || !table_make_room(&decoder->order)) {
        decoder->out_of_memory = true;
        return NULL;
    }
    if (!details(&at, kind, table, decoder->page_size) || *at != '\n')
        return NULL;
    PUT(table, 0, int64_t, (int64_t)time_ns);
    PUT(table, 1, int32_t, (int32_t)pid);
    table->length++;
    order_add(&decoder->order, decoder->codes[kind]);
    if ((int64_t)time_ns > decoder->latest_ns)
        decoder->latest_ns = (int64_t)time_ns;
    return at + 1;
}

static bool is_alphanumeric(unsigned c)
{
    return c - '0' < 10 || (c | 32) - 'a' < 26;
}

static cursor take_prefixed_line(struct decoder *decoder, cursor start, cursor last)
{
    cursor at = start, next, end = memchr(start, '\n', (size_t)(last + 1 - start));
    while (*at == ' ' || *at == '\t')
        at++;
    if (*at == '#' || *at < '!' || *at > '~' || (at[0] == '/' && at[1] == '/'))
        return NULL;
    for (; end - at > MAX_NAME; at++)
        if (at[1] == ' ' && at > start && !is_alphanumeric(at[-1]) &&
            (next = take_line(decoder, at)))
            return next;
    return NULL;
}

size_t decoder_feed(struct decoder *decoder, const char *data, size_t size)
{
    cursor start = (cursor)data, last = size ? memrchr(data, '\n', size) : NULL, at = start, next;
    while (last && at <= last &&
           ((next = take_line(decoder, at)) ||
            (decoder->prefixed && (next = take_prefixed_line(decoder, at, last)))))
        at = next;
    return (size_t)(at - start);
}

void decoder_init(struct decoder *decoder, uint64_t page_size, bool prefixed, const uint8_t *codes)
{
    *decoder = (struct decoder){.page_size = page_size, .prefixed = prefixed, .latest_ns = -1};
    memcpy(decoder->codes, codes, TIMED_KINDS);
    decoder->order.widths = ORDER_WIDTHS;
    for (int kind = 0; kind < TIMED_KINDS; kind++)
        decoder->tables[kind].widths = EVENT_WIDTHS[kind];
}

void decoder_free(struct decoder *decoder)
{
    table_free(&decoder->order);
    for (int kind = 0; kind < TIMED_KINDS; kind++)
        table_free(&decoder->tables[kind]);
}
