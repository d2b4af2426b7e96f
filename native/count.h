/* Count the tokens of a text. */
#ifndef COUNT_H
#define COUNT_H

#include "model.h"

/* Pieces of up to 30 bytes that were merged lately: the bytes, zeros, the length and the count. */
typedef struct {
    u64 parts[4];
} Memo;
enum { MEMOS = 1 << 19, RECENT = 1 << 12 };

/* What a kernel keeps between texts. It starts as zeros, takes memory as it fills (16 MB), and changes no count. */
typedef struct {
    Memo memos[MEMOS];
    u64 recent[RECENT][2]; /* words that are tokens, few enough to stay in the CPU's cache */
} Memory;

/* `text` is valid UTF-8, and `memory` is this caller's alone. Returns -1 if an allocation fails. */
int64_t count_tokens(const Model *m, Memory *memory, Bytes text, bool special, bool vectors);

#endif
