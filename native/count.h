/* Count the tokens of a text. */
#ifndef COUNT_H
#define COUNT_H

#include "model.h"

/* A piece of up to 27 bytes that was merged lately: its bytes, zeros and a byte for its length; then a bit for each
   byte at which a token starts, and five bits for their number. */
typedef struct {
    u64 parts[4];
} Memo;
enum { MEMOS = 1 << 19, RECENT = 1 << 12 };

/* What a kernel keeps between texts. It starts as zeros, takes memory as it fills (16 MB), and changes no count. */
typedef struct {
    Memo memos[MEMOS];
    u64 recent[RECENT][2]; /* words that are tokens, few enough to stay in the CPU's cache */
} Memory;

/* `text` is valid UTF-8, and `memory` is this caller's alone. Unless `prints` is NULL, it gets a u32 for each token, as
   shards/engines/prints.py defines it. Returns -1 if an allocation fails. */
int64_t count_tokens(const Model *m, Memory *memory, Bytes text, bool special, bool vectors, Buffer *prints);

#endif
