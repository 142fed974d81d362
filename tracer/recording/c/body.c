#include "body.h"

static bool parse_column(struct slice *input, size_t records, struct column *column)
{
    struct item name, map, item;
    column->head.at = input->at;
    if (!expect(input, STR, &name) || !expect(input, MAP, &map) || map.number < 2 ||
        !accept_text(input, "type") || !expect(input, STR, &item))
        return false;
    if (accept_text(input, "data"))
        column->type = BIN;
    else if (accept_text(input, "values"))
        column->type = ARRAY;
    else
        return false;
    column->head.end = input->at;
    column->name = name.payload;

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
    column->may_be_shuffled = false;
    for (uint64_t key = 2; key < map.number; key++) {
        if (accept_text(input, "shuffled"))
            column->may_be_shuffled = true;
        else if (!accept_text(input, "null") && !accept_text(input, "names"))
            return false;
        if (!skip(input, 1))
            return false;
    }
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
    table->kind = item.payload;
    if (!expect(input, UINT, &item) || !item.number || item.number > MAX_RECORDS)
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

bool parse_body(struct slice input, struct body *body)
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

const struct table *find_table(const struct body *body, struct slice kind)
{
    for (size_t i = body->table_count; i--;)
        if (are_equal(body->tables[i].kind, kind))
            return &body->tables[i];
    return NULL;
}

const struct column *find_column(const struct table *table, struct slice name)
{
    for (size_t i = table->column_count; i--;)
        if (are_equal(table->columns[i].name, name))
            return &table->columns[i];
    return NULL;
}
