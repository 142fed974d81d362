/* The starts that wait for their end: a hash table that also knows which is the oldest. */
#pragma once

#include "native.h"

struct key { /* with no padding, so that it can be compared as bytes */
    uint64_t address, size_bytes;
    int32_t pid, trigger;
    uint32_t gpu_id, dst_gpu_id; /* a migration's gpu_id is its source */
};

struct triggers {
    int16_t count, numbers[MAX_TRIGGERS];
};

/* Entries are numbered from 1. Entry 0 heads the ring of ages, and elsewhere 0 means none. */
struct entry {
    struct key key;
    int64_t time_ns;
    uint32_t hash, chain, older, newer;
    union {
        int16_t access;
        struct {
            uint32_t prefetch_gpu_id, preferred_gpu_id;
        };
        struct {
            uint64_t depth;
            uint32_t retries;
            struct triggers triggers;
        };
    };
};

struct open_spans {
    struct entry *entries;
    uint32_t *buckets;
    uint32_t count, room, unused; /* `room` is a power of two; `unused` is chained */
};

static inline uint32_t key_hash(const struct key *key, uint64_t seed)
{
    uint64_t words[] = {key->address, key->size_bytes,
                        (uint64_t)(uint32_t)key->pid << 32 | key->gpu_id,
                        (uint64_t)(uint32_t)key->trigger << 32 | key->dst_gpu_id};
    for (int i = 0; i < 4; i++) {
        seed = (seed ^ words[i]) * 0x9e3779b97f4a7c15u;
        seed ^= seed >> 32;
    }
    return (uint32_t)seed;
}

static inline struct entry *open_oldest(struct open_spans *open)
{
    return open->count ? &open->entries[open->entries[0].newer] : NULL;
}

static inline struct entry *open_find(struct open_spans *open, const struct key *key, uint32_t hash)
{
    uint32_t number = open->count ? open->buckets[hash & (open->room - 1)] : 0;
    while (number && memcmp(&open->entries[number].key, key, sizeof *key))
        number = open->entries[number].chain;
    return number ? &open->entries[number] : NULL;
}

static inline void open_chain(struct open_spans *open, uint32_t number)
{
    uint32_t *bucket = &open->buckets[open->entries[number].hash & (open->room - 1)];
    open->entries[number].chain = *bucket;
    *bucket = number;
}

static inline bool open_grow(struct open_spans *open)
{
    uint32_t room = open->room ? 2 * open->room : 8;
    uint32_t *buckets = calloc(room, sizeof *buckets);
    struct entry *entries = buckets ? realloc(open->entries, (room + 1) * sizeof *entries) : NULL;
    if (!entries) {
        free(buckets);
        return false;
    }
    if (!open->room)
        entries[0].older = entries[0].newer = 0;
    free(open->buckets);
    uint32_t used = open->room; /* it grows only when full */
    *open = (struct open_spans){entries, buckets, used, room, used + 1};
    for (uint32_t number = 1; number <= used; number++)
        open_chain(open, number);
    for (uint32_t number = used + 1; number <= room; number++)
        entries[number].chain = number < room ? number + 1 : 0;
    return true;
}

/* The new entry is the youngest. Pointers to other entries do not survive this. */
static inline struct entry *open_add(struct open_spans *open, const struct key *key, uint32_t hash,
                                     int64_t time_ns)
{
    if (!open->unused && !open_grow(open))
        return NULL;
    uint32_t number = open->unused;
    struct entry *entries = open->entries, *entry = &entries[number];
    open->unused = entry->chain;
    *entry = (struct entry){.key = *key, .time_ns = time_ns, .hash = hash};
    entry->older = entries[0].older;
    entries[entry->older].newer = number;
    entries[0].older = number;
    open_chain(open, number);
    open->count++;
    return entry;
}

static inline void open_remove(struct open_spans *open, struct entry *entry)
{
    uint32_t number = (uint32_t)(entry - open->entries);
    uint32_t *link = &open->buckets[entry->hash & (open->room - 1)];
    while (*link != number)
        link = &open->entries[*link].chain;
    *link = entry->chain;
    open->entries[entry->older].newer = entry->newer;
    open->entries[entry->newer].older = entry->older;
    entry->chain = open->unused;
    open->unused = number;
    open->count--;
}
