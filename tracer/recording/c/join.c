#include "join.h"

static bool have_same_columns(const struct table *first, const struct table *second)
{
    if (first->column_count != second->column_count)
        return false;
    for (size_t i = 0; i < first->column_count; i++) {
        const struct column *a = &first->columns[i], *b = &second->columns[i];
        if (a->may_be_shuffled || a->width != b->width ||
            !are_equal(a->head, b->head) || !are_equal(a->tail, b->tail))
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
        size_of(next->order) > MAX_RECORDS - joiner->order.size ||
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
