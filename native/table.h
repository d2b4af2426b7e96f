/* Perfect hash tables: a lookup reads one pilot and one slot, and never branches. */
#ifndef TABLE_H
#define TABLE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the kernel reads text eight bytes at a time, as a little-endian machine does"
#endif

#define INLINE static inline __attribute__((always_inline))
#define NONE 0xFFFFFu /* no symbol, and no rank; every value is less */

typedef uint8_t u8;
typedef uint16_t u16;
typedef uint32_t u32;
typedef uint64_t u64;

typedef struct {
    const u8 *at;
    size_t size;
} Bytes;

/* Stored as `buckets` and `size`, then the slots, then the pilots. A slot is one u64, or two for a word. */
typedef struct {
    const u64 *slots;
    const u16 *pilots;
    u32 buckets, size;
} Table;

INLINE u64 load64(const u8 *p) {
    u64 value;
    memcpy(&value, p, sizeof value);
    return value;
}

INLINE u32 scaled(u64 hash, u32 range) { return (u32)((hash >> 32) * range >> 32); }

INLINE u32 piloted(u64 hash, u32 pilot, u32 size) {
    return scaled((hash ^ pilot * 0xC2B2AE3D27D4EB4Full) * 0xD6E8FEB86659FD93ull, size);
}

INLINE u32 place(const Table *t, u64 hash) { return piloted(hash, t->pilots[scaled(hash, t->buckets)], t->size); }

/* An entry of a table of pairs is its key with the value in the low 20 bits. */
INLINE u64 pair_key(u32 first, u32 second) { return (u64)first << 41 | (u64)second << 20; }
INLINE u64 pair_hash(u64 key) { return (key >> 20) * 0x9E3779B97F4A7C15ull; }
INLINE u32 pair_value(u64 entry, u64 key) { return (entry ^ key) < NONE ? (u32)(entry ^ key) : NONE; }

INLINE u32 look_up(const Table *t, u32 first, u32 second) {
    u64 key = pair_key(first, second);
    return pair_value(t->slots[place(t, pair_hash(key))], key);
}

/* A word is up to 15 bytes, then zeros, then its length. */
INLINE u64 word_hash(u64 low, u64 high) {
    low *= 0x9E3779B97F4A7C15ull;
    return ((low ^ low >> 32) + (high ^ high >> 29)) * 0xC2B2AE3D27D4EB4Full;
}

size_t table_bytes(size_t count, size_t width);
bool table_build(const u64 *entries, size_t count, size_t width, u8 *out);
bool table_open(Table *t, Bytes stored, size_t width);

#endif
