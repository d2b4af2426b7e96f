#include "merge.h"

#include <stdlib.h>

size_t spell(const Model *m, const u8 *p, size_t size, u32 *symbols, u64 *starts) {
    size_t count = 0;
    for (size_t at = 0; at < size;) {
        Point c = m->by_characters ? point_at(p + at) : (Point){0, 1};
        u32 symbol = m->by_characters ? look_up(&m->unicode, SYMBOL, c.point) : NONE;
        for (size_t n = at; n < at + (symbol == NONE ? c.size : 1) && n < size; n++) {
            /* The reference leaves out a byte that its vocabulary lacks. */
            bool is_kept = (symbols[count] = symbol == NONE ? m->byte_symbols[p[n]] : symbol) != NONE;
            starts[n / 64] |= (u64)is_kept << n % 64;
            count += is_kept;
        }
        at += c.size;
    }
    return count;
}

void job_start(const Model *m, Job *job, const u8 *p, size_t size) {
    u32 count = (u32)size, *symbols = job->symbols;
    bool bytes = !m->by_characters;
    memset(job->ranks, 0xFF, sizeof job->ranks);
    for (u32 n = 1; bytes && n <= count; n++) {
        bytes = (symbols[n] = m->byte_symbols[p[n - 1]]) != NONE;
        job->ranks[n] = m->byte_pairs[p[n - 1] << 8 | p[n]] << 6 | n;
    }
    job->starts = bytes ? ~(UINT64_MAX << size) : 0;
    if (!bytes) {
        memset(job->ranks, 0xFF, sizeof job->ranks);
        count = (u32)spell(m, p, size, symbols + 1, &job->starts);
        for (u32 n = 1; n < count; n++) job->ranks[n] = look_up(&m->merges, symbols[n], symbols[n + 1]) << 6 | n;
    }
    job->ranks[count] = UINT32_MAX;
    symbols[0] = symbols[count + 1] = NONE;
    job->alive = UINT64_MAX >> (62 - count);
    job->count = count;
}

/* Written as eight lanes, which the compiler makes one vector. */
INLINE u32 least_of_32(const u32 *ranks) {
    u32 least = UINT32_MAX;
#pragma GCC unroll 1
    for (int n = 0; n < 8; n++) {
        u32 a = ranks[n] < ranks[n + 8] ? ranks[n] : ranks[n + 8];
        u32 b = ranks[n + 16] < ranks[n + 24] ? ranks[n + 16] : ranks[n + 24];
        a = a < b ? a : b;
        least = a < least ? a : least;
    }
    return least;
}

typedef struct {
    u64 key, hash;
    const void *next; /* its pilot, and then its slot */
    u32 *rank, place;
} Question;

INLINE Question ask(const Table *merges, Job *job, u32 left, u32 right, bool at_an_end) {
    u64 key = pair_key(job->symbols[left], job->symbols[right]), hash = pair_hash(key);
    const u16 *pilot = merges->pilots + scaled(hash, merges->buckets);
    __builtin_prefetch(pilot);
    /* Whatever a damaged table says, nothing merges with the places at either end. */
    return (Question){key, hash, pilot, job->ranks + left, left | -(u32)at_an_end};
}

/* On new text a lookup usually misses the CPU's cache. So each job makes one merge in its turn, and what it asks for
   arrives while the others take theirs. */
INLINE size_t take_turns(const Model *m, Job **active, size_t count, size_t leave) {
    const Table merges = m->merges;
    u32 best[JOBS];
    Question asked[2 * JOBS];
    while (count > leave) {
        size_t going = 0;
        for (size_t n = 0; n < count; n++) {
            Job *job = active[n];
            u32 least = least_of_32(job->ranks);
            if (job->alive >> 33) {
                u32 later = least_of_32(job->ranks + 32);
                least = later < least ? later : least;
            }
            active[n] = active[going], active[going] = job;
            best[going] = least;
            going += least >> 6 < NONE;
        }
        count = going;
        for (size_t n = 0; n < count; n++) {
            Job *job = active[n];
            u32 at = best[n] & 63;
            u64 after = job->alive & (UINT64_MAX << at << 1), before = job->alive & ~(UINT64_MAX << at);
            u32 eaten = __builtin_ctzll(after);
            job->alive ^= 1ull << eaten;
            job->ranks[eaten] = UINT32_MAX;
            job->symbols[at] = best[n] >> 6;
            job->count--;
            u32 left = 63 - __builtin_clzll(before);
            after &= after - 1;
            asked[2 * n] = ask(&merges, job, left, at, !left);
            asked[2 * n + 1] = ask(&merges, job, at, __builtin_ctzll(after), !(after & (after - 1)));
        }
        for (Question *q = asked; q < asked + 2 * count; q++)
            __builtin_prefetch(q->next = merges.slots + piloted(q->hash, *(const u16 *)q->next, merges.size));
        for (Question *q = asked; q < asked + 2 * count; q++)
            *q->rank = pair_value(*(const u64 *)q->next, q->key) << 6 | q->place;
    }
    return count;
}

#if defined(__x86_64__)
__attribute__((target("avx2,bmi,bmi2"))) static size_t with_avx2(const Model *m, Job **jobs, size_t count,
                                                                 size_t leave) {
    return take_turns(m, jobs, count, leave);
}
#endif

size_t jobs_run(const Model *m, Job **jobs, size_t count, size_t leave, bool vectors) {
#if defined(__x86_64__)
    if (vectors && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2"))
        return with_avx2(m, jobs, count, leave);
#endif
    (void)vectors;
    return take_turns(m, jobs, count, leave);
}

/* A tournament: leaf `count + n` has the rank at place n over that place, and each node the lesser of its two. */
static void set_rank(u64 *tree, size_t count, u32 at, u32 rank) {
    size_t node = count + at;
    for (tree[node] = (u64)rank << 32 | at; node > 1; node /= 2)
        tree[node / 2] = tree[node] < tree[node ^ 1] ? tree[node] : tree[node ^ 1];
}

ptrdiff_t merge_long(const Table *merges, const u32 *made, u32 *symbols, size_t count, Merge *last) {
    if (count < 2) return count;
    u64 *tree = count < UINT32_MAX ? malloc(count * 24) : NULL;
    if (!tree) return -1;
    u32 *next = (u32 *)(tree + 2 * count), *before = next + count;
    ptrdiff_t left = count;
    for (u32 n = 0; n < count; n++) {
        next[n] = n + 1, before[n] = n - 1;
        tree[count + n] = (u64)(n + 1 < count ? look_up(merges, symbols[n], symbols[n + 1]) : NONE) << 32 | n;
    }
    for (size_t n = count - 1; n; n--) tree[n] = tree[2 * n] < tree[2 * n + 1] ? tree[2 * n] : tree[2 * n + 1];
    for (u32 rank; (rank = (u32)(tree[1] >> 32)) != NONE; left--) {
        u32 at = (u32)tree[1], eaten = next[at], right = next[at] = next[eaten];
        *last = (Merge){rank, symbols[at], symbols[eaten]};
        symbols[at] = made ? made[rank] : rank;
        symbols[eaten] = NONE;
        if (right < count) before[right] = at;
        set_rank(tree, count, eaten, NONE);
        set_rank(tree, count, at, right < count ? look_up(merges, symbols[at], symbols[right]) : NONE);
        if (at) set_rank(tree, count, before[at], look_up(merges, symbols[before[at]], symbols[at]));
    }
    free(tree);
    return left;
}
