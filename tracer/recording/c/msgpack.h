/* Just enough msgpack to find the parts of a body, and to write one. Nothing read is trusted. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* Some bytes of the input. Reading takes them from the front. */
struct slice {
    const uint8_t *at, *end;
};

enum type { OTHER, UINT, STR, BIN, ARRAY, MAP };

/* `number` is a UINT's value, an ARRAY's or a MAP's length, or else the size of `payload`. */
struct item {
    enum type type;
    uint64_t number;
    struct slice payload;
};

static inline size_t size_of(struct slice slice)
{
    return (size_t)(slice.end - slice.at);
}

static inline bool are_equal(struct slice a, struct slice b)
{
    return size_of(a) == size_of(b) && memcmp(a.at, b.at, size_of(a)) == 0;
}

/* Reads a value, or only the start of an array or a map. It refuses extension types. */
static inline bool read_item(struct slice *input, struct item *item)
{
    if (!size_of(*input))
        return false;
    uint8_t tag = *input->at++;
    size_t width = 0; /* of the big-endian number that follows the tag */
    if (tag <= 0x7f)
        *item = (struct item){.type = UINT, .number = tag};
    else if (tag <= 0x8f)
        *item = (struct item){.type = MAP, .number = tag - 0x80u};
    else if (tag <= 0x9f)
        *item = (struct item){.type = ARRAY, .number = tag - 0x90u};
    else if (tag <= 0xbf)
        *item = (struct item){.type = STR, .number = tag - 0xa0u};
    else if (tag == 0xc0 || tag == 0xc2 || tag == 0xc3 || tag >= 0xe0) /* nil, flags, -32 to -1 */
        *item = (struct item){.type = OTHER};
    else if (tag == 0xca || tag == 0xcb) /* floats */
        *item = (struct item){.type = OTHER, .number = 4u << (tag - 0xca)};
    else if (tag >= 0xd0 && tag <= 0xd3) /* signed integers */
        *item = (struct item){.type = OTHER, .number = 1u << (tag - 0xd0)};
    else if (tag >= 0xc4 && tag <= 0xc6) {
        *item = (struct item){.type = BIN};
        width = 1u << (tag - 0xc4);
    } else if (tag >= 0xcc && tag <= 0xcf) {
        *item = (struct item){.type = UINT};
        width = 1u << (tag - 0xcc);
    } else if (tag >= 0xd9 && tag <= 0xdb) {
        *item = (struct item){.type = STR};
        width = 1u << (tag - 0xd9);
    } else if (tag == 0xdc || tag == 0xdd) {
        *item = (struct item){.type = ARRAY};
        width = 2u << (tag - 0xdc);
    } else if (tag == 0xde || tag == 0xdf) {
        *item = (struct item){.type = MAP};
        width = 2u << (tag - 0xde);
    } else
        return false;

    if (width > size_of(*input))
        return false;
    while (width--)
        item->number = item->number << 8 | *input->at++;
    if (item->type == UINT || item->type == ARRAY || item->type == MAP)
        return true;
    if (item->number > size_of(*input))
        return false;
    item->payload = (struct slice){input->at, input->at + item->number};
    input->at = item->payload.end;
    return true;
}

static inline bool expect(struct slice *input, enum type type, struct item *item)
{
    return read_item(input, item) && item->type == type;
}

/* Passes over whole values, however deep they are. */
static inline bool skip(struct slice *input, uint64_t count)
{
    for (struct item item; count; count--) {
        if (count > size_of(*input) || !read_item(input, &item))
            return false;
        if (item.type == ARRAY)
            count += item.number;
        else if (item.type == MAP)
            count += 2 * item.number;
    }
    return true;
}

/* Passes over this text, which is under 32 bytes, if it comes next. */
static inline bool accept_text(struct slice *input, const char *text)
{
    size_t size = strlen(text);
    if (size_of(*input) <= size || *input->at != 0xa0 + size || memcmp(input->at + 1, text, size))
        return false;
    input->at += 1 + size;
    return true;
}

/* Output that grows. A write that finds no memory sets `has_failed`, which stays set. */
struct buffer {
    uint8_t *data;
    size_t size, room;
    bool has_failed;
};

static inline void write_bytes(struct buffer *buffer, const void *data, size_t size)
{
    if (!size || buffer->has_failed)
        return;
    if (size > buffer->room - buffer->size) {
        size_t room = 2 * (buffer->size + size) + 256;
        uint8_t *grown = realloc(buffer->data, room);
        if (!grown) {
            buffer->has_failed = true;
            return;
        }
        buffer->data = grown;
        buffer->room = room;
    }
    memcpy(buffer->data + buffer->size, data, size);
    buffer->size += size;
}

static inline void write_slice(struct buffer *buffer, struct slice slice)
{
    write_bytes(buffer, slice.at, size_of(slice));
}

static inline void write_buffer(struct buffer *buffer, const struct buffer *other)
{
    buffer->has_failed |= other->has_failed;
    write_bytes(buffer, other->data, other->size);
}

static inline void write_text(struct buffer *buffer, const char *text)
{
    uint8_t tag = (uint8_t)(0xa0 + strlen(text));
    write_bytes(buffer, &tag, 1);
    write_bytes(buffer, text, strlen(text));
}

/* Writes a UINT, or the start of a BIN, an ARRAY or a MAP, in its 32-bit form. */
static inline void write_item(struct buffer *buffer, enum type type, uint32_t number)
{
    static const uint8_t tags[] = {[UINT] = 0xce, [BIN] = 0xc6, [ARRAY] = 0xdd, [MAP] = 0xdf};
    uint8_t bytes[] = {tags[type], (uint8_t)(number >> 24), (uint8_t)(number >> 16),
                       (uint8_t)(number >> 8), (uint8_t)number};
    write_bytes(buffer, bytes, sizeof bytes);
}
