/* Count the tokens of a text. */
#ifndef COUNT_H
#define COUNT_H

#include "model.h"

/* Pieces of up to 30 bytes that were merged lately: the bytes, zeros, the length and the count. */
typedef struct {
    u64 parts[4];
} Memo;
enum { MEMOS = 1 << 16 };

/* `text` is valid UTF-8. `memos` has MEMOS of them, zeroed at first, and is this caller's alone.
   Returns -1 without memory. */
int64_t count_tokens(const Model *m, Memo *memos, Bytes text, bool special, bool vectors);

#endif
