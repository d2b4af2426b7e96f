/* Build a table by giving each bucket of keys, largest first, a pilot that sends them all to free slots. */
#include "table.h"

#include <stdlib.h>

enum { LARGEST_BUCKET = 48 };

static u32 slots_for(size_t count) { return (u32)(count + count / 10 + 8); }
static u32 buckets_for(size_t count) { return (u32)(count / 16 * 4 + 4); }

size_t table_bytes(size_t count, size_t width) { return 8 + slots_for(count) * width * 8 + buckets_for(count) * 2ul; }

bool table_open(Table *t, Bytes stored, size_t width) {
    if (stored.size < 8 || (uintptr_t)stored.at % 8) return false;
    t->buckets = (u32)load64(stored.at);
    t->size = (u32)(load64(stored.at) >> 32);
    if (!t->buckets || !t->size || stored.size != 8 + (u64)t->size * width * 8 + (u64)t->buckets * 2) return false;
    t->slots = (const u64 *)stored.at + 1;
    t->pilots = (const u16 *)(t->slots + t->size * width);
    return true;
}

static u64 hash_of(const u64 *entry, size_t width) {
    return width == 1 ? pair_hash(entry[0]) : word_hash(entry[0], entry[1]);
}

/* Return the first pilot that fits, with its slots taken and in `places`; or -1. */
static int find_pilot(const u64 *hashes, u32 count, u8 *taken, u32 size, u32 *places) {
    for (u32 pilot = 0; pilot <= UINT16_MAX; pilot++) {
        u32 n = 0;
        while (n < count && !taken[places[n] = piloted(hashes[n], pilot, size)]) taken[places[n++]] = 1;
        if (n == count) return (int)pilot;
        while (n) taken[places[--n]] = 0;
    }
    return -1;
}

/* `out` has `table_bytes`. Fails on keys with one hash, or without memory. */
bool table_build(const u64 *entries, size_t count, size_t width, u8 *out) {
    u32 size = slots_for(count), buckets = buckets_for(count), head[2] = {buckets, size};
    u8 *slots = out + 8, *pilots = slots + size * width * 8, *taken = calloc(size, 1);
    u32 *first = calloc(buckets, 4), *members = calloc(buckets, 4), *next = calloc(count + 1, 4);
    bool sound = taken && first && members && next;
    memset(out, 0xFF, table_bytes(count, width));
    memcpy(out, head, sizeof head);
    for (u32 n = 0; sound && n < count; n++) {
        u32 bucket = scaled(hash_of(entries + n * width, width), buckets);
        next[n] = first[bucket];
        first[bucket] = n;
        sound = ++members[bucket] <= LARGEST_BUCKET;
    }
    for (u32 wanted = LARGEST_BUCKET; wanted; wanted--) {
        for (u32 bucket = 0; sound && bucket < buckets; bucket++) {
            if (members[bucket] != wanted) continue;
            u64 hashes[LARGEST_BUCKET];
            u32 places[LARGEST_BUCKET];
            for (u32 k = 0, n = first[bucket]; k < wanted; k++, n = next[n])
                hashes[k] = hash_of(entries + n * width, width);
            int pilot = find_pilot(hashes, wanted, taken, size, places);
            if (!(sound = pilot >= 0)) break;
            memcpy(pilots + bucket * 2, &(u16){(u16)pilot}, 2);
            for (u32 k = 0, n = first[bucket]; k < wanted; k++, n = next[n])
                memcpy(slots + places[k] * width * 8, entries + n * width, width * 8);
        }
    }
    free(taken), free(first), free(members), free(next);
    return sound;
}
