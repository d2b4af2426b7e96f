/* Byte-pair merges. The lowest rank goes first, and of equal ranks the leftmost. */
#ifndef MERGE_H
#define MERGE_H

#include "model.h"

enum { JOB_SYMBOLS = 62, JOBS = 40 };

/* A short piece. Its symbols are at places 1 to `count`, between two that are NONE. */
typedef struct {
    _Alignas(32) u32 ranks[64]; /* of each symbol with the next, shifted over its place */
    u32 symbols[64];
    u64 alive;  /* a bit for each place that has a symbol */
    u64 starts; /* a bit for each byte at which a symbol began */
    u32 count;
} Job;

typedef struct {
    u32 rank, left, right;
} Merge;

/* Return how many symbols a piece starts as. `symbols` has room for one a byte, and `starts` a clear bit for each
   byte, which is set where a symbol begins. */
size_t spell(const Model *m, const u8 *p, size_t size, u32 *symbols, u64 *starts);
void job_start(const Model *m, Job *job, const u8 *p, size_t size);
/* Merge until at most `leave` jobs are unfinished, and return how many are. The others are moved behind them, each with
   its number of symbols in `count`. */
size_t jobs_run(const Model *m, Job **jobs, size_t count, size_t leave, bool vectors);
/* For any length, in n log n. `made` has each rank's symbol, unless they are equal. A symbol that is merged into the
   one before it becomes NONE. Returns -1 without memory. */
ptrdiff_t merge_long(const Table *merges, const u32 *made, u32 *symbols, size_t count, Merge *last);

#endif
