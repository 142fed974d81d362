/* Events to spans, column to column. spans.py is the reference, and gives the reasons. */
#include "open_spans.h"

#define MAX_OPEN 65536
#define MAX_AGE_NS 600000000000u

enum { COMPLETE, OPEN, EXITED, ORPHANED };
enum { IGNORED = PAIRED_KINDS, CUTTER };

/* As _SPAN_COLUMNS in pairing.py. */
static const uint8_t SPAN_WIDTHS[SPAN_KINDS][MAX_COLUMNS + 1] = {
    [FAULTS] = {8, 4, 8, 4, 2, 2, 8, 2},
    [MIGRATIONS] = {8, 4, 8, 8, 4, 4, 4, 4, 2, 4, 8, 2},
    [STALLS] = {8, 4, 4, sizeof(struct triggers), 4, 8, 2},
};

struct pairer {
    uint8_t roles[256], span_codes[SPAN_KINDS];
    uint64_t seed;
    struct open_spans open[SPAN_KINDS];
    /* During a feed: */
    struct table *order, *spans;
    bool out_of_memory;
};

struct row {
    const struct events *events;
    size_t index;
};

/* A column's bytes need not be aligned. */
#define GET(row, column, type)                                                                     \
    ({                                                                                             \
        type value_;                                                                               \
        memcpy(&value_, (row).events->columns[column] + (row).index * sizeof(type), sizeof(type)); \
        value_;                                                                                    \
    })

static inline int64_t elapsed(int64_t start_ns, int64_t end_ns)
{
    uint64_t ns = end_ns > start_ns ? (uint64_t)end_ns - (uint64_t)start_ns : 0;
    return ns > INT64_MAX ? INT64_MAX : (int64_t)ns;
}

/* Make the entry a span. `end` is the event that completes it, and `end_ns` may be NULL. */
static void finish(struct pairer *pairer, int kind, struct entry *entry, int outcome,
                   const int64_t *end_ns, const struct row *end)
{
    struct table *table = &pairer->spans[kind];
    if (!table_make_room(table) || !order_add(pairer->order, pairer->span_codes[kind])) {
        pairer->out_of_memory = true;
        open_remove(&pairer->open[kind], entry);
        return;
    }
    const struct key *key = &entry->key;
    int column;
    PUT(table, 0, int64_t, entry->time_ns);
    PUT(table, 1, int32_t, key->pid);
    if (kind == FAULTS) {
        PUT(table, 2, uint64_t, key->address);
        PUT(table, 3, uint32_t, key->gpu_id);
        PUT(table, 4, int16_t, entry->access);
        PUT(table, 5, int16_t, end ? GET(*end, 4, int16_t) : INT16_MIN);
        column = 6;
    } else if (kind == MIGRATIONS) {
        PUT(table, 2, uint64_t, key->address);
        PUT(table, 3, uint64_t, key->size_bytes);
        PUT(table, 4, uint32_t, key->gpu_id);
        PUT(table, 5, uint32_t, key->dst_gpu_id);
        PUT(table, 6, uint32_t, entry->prefetch_gpu_id);
        PUT(table, 7, uint32_t, entry->preferred_gpu_id);
        PUT(table, 8, int16_t, (int16_t)key->trigger);
        PUT(table, 9, int32_t, end ? GET(*end, 7, int32_t) : INT32_MIN);
        column = 10;
    } else {
        PUT(table, 2, uint32_t, key->gpu_id);
        PUT(table, 3, struct triggers, entry->triggers);
        PUT(table, 4, uint32_t, entry->retries);
        column = 5;
    }
    PUT(table, column, int64_t, end_ns ? elapsed(entry->time_ns, *end_ns) : INT64_MIN);
    PUT(table, column + 1, int16_t, (int16_t)outcome);
    table->length++;
    open_remove(&pairer->open[kind], entry);
}

static void orphan(struct pairer *pairer, int kind, struct entry *entry)
{
    finish(pairer, kind, entry, ORPHANED, NULL, NULL);
}

static struct entry *begin(struct pairer *pairer, int kind, const struct key *key, uint32_t hash,
                           int64_t time_ns)
{
    struct open_spans *open = &pairer->open[kind];
    if (open->count >= MAX_OPEN)
        orphan(pairer, kind, open_oldest(open));
    struct entry *entry = open_add(open, key, hash, time_ns);
    pairer->out_of_memory |= !entry;
    return entry;
}

static inline void pair(struct pairer *pairer, int event, struct row row)
{
    int kind = event == FAULT_START || event == FAULT_END ? FAULTS : MIGRATIONS;
    struct key key = {.pid = GET(row, 1, int32_t), .address = GET(row, 2, uint64_t)};
    if (kind == FAULTS) {
        key.gpu_id = GET(row, 3, uint32_t);
    } else {
        key.size_bytes = GET(row, 3, uint64_t);
        key.gpu_id = GET(row, 4, uint32_t);
        key.dst_gpu_id = GET(row, 5, uint32_t);
        key.trigger = GET(row, event == MIGRATE_START ? 8 : 6, int16_t);
    }
    struct open_spans *open = &pairer->open[kind];
    int64_t time_ns = GET(row, 0, int64_t);
    struct entry *entry;
    while ((entry = open_oldest(open)) && (uint64_t)elapsed(entry->time_ns, time_ns) > MAX_AGE_NS)
        orphan(pairer, kind, entry);
    uint32_t hash = key_hash(&key, pairer->seed);
    bool is_end = event == FAULT_END || event == MIGRATE_END;
    if ((entry = open_find(open, &key, hash))) {
        if (is_end && time_ns >= entry->time_ns)
            finish(pairer, kind, entry, COMPLETE, &time_ns, &row);
        else
            orphan(pairer, kind, entry);
    }
    if (is_end || !(entry = begin(pairer, kind, &key, hash, time_ns)))
        return;
    if (kind == FAULTS) {
        entry->access = GET(row, 4, int16_t);
    } else {
        entry->prefetch_gpu_id = GET(row, 6, uint32_t);
        entry->preferred_gpu_id = GET(row, 7, uint32_t);
    }
}

static void add_trigger(struct triggers *triggers, int16_t number)
{
    for (int i = 0; i < triggers->count; i++)
        if (triggers->numbers[i] == number)
            return;
    if (triggers->count < MAX_TRIGGERS)
        triggers->numbers[triggers->count++] = number;
}

static void stall(struct pairer *pairer, int event, struct row row)
{
    struct key key = {.pid = GET(row, 1, int32_t), .gpu_id = GET(row, 2, uint32_t)};
    uint32_t hash = key_hash(&key, pairer->seed);
    int64_t time_ns = GET(row, 0, int64_t);
    struct entry *entry = open_find(&pairer->open[STALLS], &key, hash);
    if (event == EVICT) {
        if (!entry) {
            if (!(entry = begin(pairer, STALLS, &key, hash, time_ns)))
                return;
            entry->depth = entry->retries = 0;
            entry->triggers = (struct triggers){0};
        }
        entry->depth++;
        add_trigger(&entry->triggers, GET(row, 3, int16_t));
    } else if (entry && GET(row, 3, uint8_t)) {
        entry->retries++;
    } else if (entry && !--entry->depth) {
        finish(pairer, STALLS, entry, COMPLETE, &time_ns, NULL);
    }
}

static void apply_cut(struct pairer *pairer, const char *packed)
{
    struct cut cut;
    memcpy(&cut, packed, sizeof cut);
    for (int kind = 0; kind < SPAN_KINDS; kind++) {
        struct open_spans *open = &pairer->open[kind];
        uint32_t number = open->count && cut.tables >> kind & 1 ? open->entries[0].newer : 0;
        while (number) {
            struct entry *entry = &open->entries[number];
            uint32_t gpu_id = entry->key.gpu_id ? entry->key.gpu_id : entry->key.dst_gpu_id;
            number = entry->newer;
            if ((!cut.has_gpu_id || cut.gpu_id == gpu_id) &&
                (!cut.has_pid || cut.pid == entry->key.pid) &&
                (!cut.has_time || entry->time_ns <= cut.time_ns))
                finish(pairer, kind, entry, cut.outcome, cut.has_time ? &cut.time_ns : NULL, NULL);
        }
    }
}

enum paired pairer_feed(struct pairer *pairer, const uint8_t *order, size_t length,
                        const struct events *events, const char *cuts, size_t cut_count,
                        struct table *new_order, struct table *spans)
{
    size_t taken[PAIRED_KINDS] = {0}, cut = 0;
    pairer->order = new_order;
    pairer->spans = spans;
    pairer->out_of_memory = false;
    for (size_t i = 0; i < length; i++) {
        int role = pairer->roles[order[i]];
        if (!order_add(new_order, order[i]))
            return PAIR_OUT_OF_MEMORY;
        if (role == CUTTER) {
            if (cut == cut_count)
                return PAIR_MISMATCH;
            apply_cut(pairer, cuts + cut++ * sizeof(struct cut));
        } else if (role != IGNORED) {
            if (taken[role] == events[role].length)
                return PAIR_MISMATCH;
            struct row row = {&events[role], taken[role]++};
            if (role == EVICT || role == RESTORE)
                stall(pairer, role, row);
            else
                pair(pairer, role, row);
        }
    }
    while (cut < cut_count)
        apply_cut(pairer, cuts + cut++ * sizeof(struct cut));
    return pairer->out_of_memory ? PAIR_OUT_OF_MEMORY : PAIRED;
}

void pairer_results(struct table *new_order, struct table *spans)
{
    *new_order = (struct table){.widths = ORDER_WIDTHS};
    for (int kind = 0; kind < SPAN_KINDS; kind++)
        spans[kind] = (struct table){.widths = SPAN_WIDTHS[kind]};
}

struct pairer *pairer_new(const uint8_t *events, const uint8_t *spans, const uint8_t *cutters,
                          size_t cutter_count, uint64_t seed)
{
    struct pairer *pairer = calloc(1, sizeof *pairer);
    if (!pairer)
        return NULL;
    memset(pairer->roles, IGNORED, sizeof pairer->roles);
    for (uint8_t kind = 0; kind < PAIRED_KINDS; kind++)
        pairer->roles[events[kind]] = kind;
    for (size_t i = 0; i < cutter_count; i++)
        pairer->roles[cutters[i]] = CUTTER;
    memcpy(pairer->span_codes, spans, SPAN_KINDS);
    pairer->seed = seed;
    return pairer;
}

void pairer_free(struct pairer *pairer)
{
    for (int kind = 0; pairer && kind < SPAN_KINDS; kind++) {
        free(pairer->open[kind].entries);
        free(pairer->open[kind].buckets);
    }
    free(pairer);
}
