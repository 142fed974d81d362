#include "join.h"

static bool parse_column(struct slice *input, size_t records, struct column *column)
{
    struct item map, item;
    column->head.at = input->at;
    if (!expect(input, STR, &item) || !expect(input, MAP, &map) || map.number < 2 ||
        !accept_text(input, "type") || !expect(input, STR, &item))
        return false;
    if (accept_text(input, "data"))
        column->type = BIN;
    else if (accept_text(input, "values"))
        column->type = ARRAY;
    else
        return false;
    column->head.end = input->at;

    if (!expect(input, column->type, &item))
        return false;
    if (column->type == BIN) {
        if (item.number % records)
            return false;
        column->content = item.payload;
        column->width = item.number / records;
    } else {
        column->content.at = input->at;
        if (item.number != records || !skip(input, records))
            return false;
        column->content.end = input->at;
        column->width = 0;
    }

    column->tail.at = input->at;
    for (uint64_t key = 2; key < map.number; key++)
        if (!(accept_text(input, "null") || accept_text(input, "names")) || !skip(input, 1))
            return false;
    column->tail.end = input->at;
    return true;
}

static bool parse_table(struct slice *input, struct table *table)
{
    struct item item;
    table->head.at = input->at;
    if (!expect(input, MAP, &item) || item.number != 3 || !accept_text(input, "kind") ||
        !expect(input, STR, &item) || !accept_text(input, "count"))
        return false;
    table->head.end = input->at;
    if (!expect(input, UINT, &item) || !item.number || item.number > MAX_INPUT_BYTES)
        return false;
    table->records = item.number;
    if (!accept_text(input, "columns") || !expect(input, MAP, &item) || item.number > MAX_COLUMNS)
        return false;
    table->column_count = item.number;
    for (size_t i = 0; i < table->column_count; i++)
        if (!parse_column(input, table->records, &table->columns[i]))
            return false;
    return true;
}

static bool order_fits_tables(const struct body *body)
{
    size_t records[MAX_TABLES] = {0};
    for (const uint8_t *index = body->order.at; index < body->order.end; index++) {
        if (*index >= body->table_count)
            return false;
        records[*index]++;
    }
    for (size_t i = 0; i < body->table_count; i++)
        if (records[i] != body->tables[i].records)
            return false;
    return true;
}

static bool parse_body(struct slice input, struct body *body)
{
    struct item item, trace, position, order;
    body->head.at = input.at;
    if (!expect(&input, MAP, &item) || item.number != 5 ||
        !accept_text(&input, "type") || !accept_text(&input, "records") ||
        !accept_text(&input, "trace") || !expect(&input, STR, &trace) ||
        !accept_text(&input, "position") || !expect(&input, UINT, &position) ||
        !accept_text(&input, "order"))
        return false;
    body->head.end = input.at;
    if (!expect(&input, BIN, &order) || !accept_text(&input, "tables") ||
        !expect(&input, ARRAY, &item) || item.number > MAX_TABLES || position.number > INT64_MAX)
        return false;
    body->trace = trace.payload;
    body->position = position.number;
    body->order = order.payload;
    body->table_count = item.number;
    for (size_t i = 0; i < body->table_count; i++)
        if (!parse_table(&input, &body->tables[i]))
            return false;
    return !size_of(input) && order_fits_tables(body);
}

static bool have_same_columns(const struct table *first, const struct table *second)
{
    if (first->column_count != second->column_count)
        return false;
    for (size_t i = 0; i < first->column_count; i++) {
        const struct column *a = &first->columns[i], *b = &second->columns[i];
        if (a->width != b->width || !are_equal(a->head, b->head) || !are_equal(a->tail, b->tail))
            return false;
    }
    return true;
}

/* Returns the index of the body's first table of the same kind, or else its `table_count`. */
static size_t find_kind(const struct body *body, const struct table *table)
{
    size_t index = 0;
    while (index < body->table_count && !are_equal(body->tables[index].head, table->head))
        index++;
    return index;
}

/* Finds the index in `joined` for each table of `next`. Returns false if one does not fit. */
static bool find_places(const struct body *joined, const struct body *next, uint8_t *places)
{
    size_t table_count = joined->table_count;
    for (size_t i = 0; i < next->table_count; i++) {
        const struct table *table = &next->tables[i];
        if (find_kind(next, table) != i)
            return false;
        size_t place = find_kind(joined, table);
        if (place == joined->table_count)
            place = table_count++;
        else if (!have_same_columns(&joined->tables[place], table))
            return false;
        places[i] = (uint8_t)place;
    }
    return table_count <= MAX_TABLES;
}

bool joiner_add(struct joiner *joiner, struct slice packed)
{
    struct body *joined = &joiner->joined, *next = &joiner->next;
    uint8_t places[MAX_TABLES];
    if (size_of(packed) > MAX_INPUT_BYTES - joiner->input_bytes || !parse_body(packed, next) ||
        !find_places(joined, next, places))
        return false;
    if (!joiner->body_count) {
        joined->head = next->head;
        joined->trace = next->trace;
        joined->position = next->position;
    } else if (!are_equal(joined->trace, next->trace) ||
               next->position != joined->position + joiner->order.size) {
        return false;
    }

    joiner->body_count++;
    joiner->input_bytes += size_of(packed);
    for (const uint8_t *index = next->order.at; index < next->order.end; index++)
        write_bytes(&joiner->order, &places[*index], 1);
    for (size_t i = 0; i < next->table_count; i++) {
        const struct table *table = &next->tables[i];
        if (places[i] == joined->table_count)
            joined->tables[joined->table_count++] = *table;
        else
            joined->tables[places[i]].records += table->records;
        for (size_t j = 0; j < table->column_count; j++)
            write_slice(&joiner->contents[places[i]][j], table->columns[j].content);
    }
    return true;
}

static void write_table(const struct table *table, const struct buffer *contents,
                        struct buffer *output)
{
    write_slice(output, table->head);
    write_item(output, UINT, (uint32_t)table->records);
    write_text(output, "columns");
    write_item(output, MAP, (uint32_t)table->column_count);
    for (size_t i = 0; i < table->column_count; i++) {
        const struct column *column = &table->columns[i];
        size_t length = column->type == BIN ? contents[i].size : table->records;
        write_slice(output, column->head);
        write_item(output, column->type, (uint32_t)length);
        write_buffer(output, &contents[i]);
        write_slice(output, column->tail);
    }
}

void joiner_write(const struct joiner *joiner, struct buffer *output)
{
    const struct body *joined = &joiner->joined;
    write_slice(output, joined->head);
    write_item(output, BIN, (uint32_t)joiner->order.size);
    write_buffer(output, &joiner->order);
    write_text(output, "tables");
    write_item(output, ARRAY, (uint32_t)joined->table_count);
    for (size_t i = 0; i < joined->table_count; i++)
        write_table(&joined->tables[i], joiner->contents[i], output);
}

static void clear(struct buffer *buffer)
{
    free(buffer->data);
    *buffer = (struct buffer){0};
}

void joiner_clear(struct joiner *joiner)
{
    clear(&joiner->order);
    for (size_t i = 0; i < joiner->joined.table_count; i++)
        for (size_t j = 0; j < joiner->joined.tables[i].column_count; j++)
            clear(&joiner->contents[i][j]);
    joiner->body_count = joiner->input_bytes = joiner->joined.table_count = 0;
}
