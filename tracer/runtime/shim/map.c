/* A hash table with linear probing. The key 0 marks a free place. */
#include "shim.h"

#include <stdlib.h>

static size_t home(const struct map *map, uint64_t key) {
    return (key * 0x9e3779b97f4a7c15 >> 32) & (map->size - 1);
}

static struct pair *place(const struct map *map, uint64_t key) {
    size_t at = home(map, key);
    while (map->pairs[at].key && map->pairs[at].key != key) at = (at + 1) & (map->size - 1);
    return &map->pairs[at];
}

void *map_get(const struct map *map, uint64_t key) {
    return map->used ? place(map, key)->value : NULL;
}

bool map_put(struct map *map, uint64_t key, void *value) {
    if (!key) return false;
    if (2 * map->used >= map->size) {
        struct map grown = {.size = map->size ? 2 * map->size : 64, .used = map->used};
        if (!(grown.pairs = calloc(grown.size, sizeof *grown.pairs))) return false;
        for (size_t i = 0; i < map->size; i++)
            if (map->pairs[i].key) *place(&grown, map->pairs[i].key) = map->pairs[i];
        free(map->pairs);
        *map = grown;
    }
    struct pair *pair = place(map, key);
    map->used += !pair->key;
    *pair = (struct pair){key, value};
    return true;
}

void *map_take(struct map *map, uint64_t key) {
    struct pair *pair = map->used ? place(map, key) : NULL;
    if (!pair || !pair->key) return NULL;
    void *value = pair->value;
    size_t mask = map->size - 1, hole = pair - map->pairs;
    /* Close the hole with any later pair that a search would otherwise not reach. */
    for (size_t at = (hole + 1) & mask; map->pairs[at].key; at = (at + 1) & mask)
        if (((at - home(map, map->pairs[at].key)) & mask) >= ((at - hole) & mask)) {
            map->pairs[hole] = map->pairs[at];
            hole = at;
        }
    map->pairs[hole] = (struct pair){0};
    map->used--;
    return value;
}

void map_clear(struct map *map) {
    for (size_t i = 0; i < map->size; i++) free(map->pairs[i].value);
    free(map->pairs);
    *map = (struct map){0};
}
