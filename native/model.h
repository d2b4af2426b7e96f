/* One tokenizer, compiled by shards/engines/native/compiler.py. It points into bytes that may be a mapped file. */
#ifndef MODEL_H
#define MODEL_H

#include "table.h"

/* The classes of a character, in the order of grammars.CLASSES. */
enum {
    WORD = 1 << 0,
    LEAD = 1 << 1, /* may stand before a word */
    NUMBER = 1 << 2,
    OTHER = 1 << 3,
    TAIL = 1 << 4, /* may follow a run of OTHER */
    SPACE = 1 << 5,
    NEWLINE = 1 << 6,
    UPPER = 1 << 7,
    LOWER = 1 << 8,
    HAN = 1 << 9,
    SIGN = 1 << 10,      /* may stand before ASCII letters */
    CUT_DIGIT = 1 << 11, /* cut out in groups before the pattern runs */
    CUT_RUN = 1 << 12,   /* cut out in runs before the pattern runs */
    UNSETTLED = 1 << 13, /* NFC may change it, or what is before it */
    JOINS = 1 << 14,     /* a token may go on from it over a space */
};
enum { PLAIN, BY_CASE, GPT2, AT_SPACES, GRAMMARS };
/* In the table `unicode`, the first halves of keys that are not a pair to compose. */
enum { DECOMPOSITION = 0x110000, COMBINING, SYMBOL };
/* The roots of the trie. An edge's value is the next node, shifted over these two flags. */
enum { RAW_TOKENS, NORMALIZED_TOKENS, WHOLE_ONLY };
enum { ENDS_TOKEN = 1, IS_SPECIAL = 2 };
enum { BRIDGE_BITS = 1 << 20, ANY_LENGTH = 1 << 24, END = 0xFF /* no UTF-8 has this byte */ };

typedef struct {
    u32 grammar, digits, contractions, cut_digits, nfc, by_characters, whole_only;
    const u16 *blocks, *classes; /* each 256 code points' block of classes */
    const u32 *byte_symbols;
    const u32 *byte_pairs; /* what two bytes merge into */
    const u8 *bridges;     /* see `bridge` */
    const u32 *decomposed;
    size_t decomposed_size;
    /* A symbol's number is also the rank of the one merge that makes it. */
    Table merges, words, unicode, trie;
    u16 ascii[128];
    bool usual_ascii;  /* ascii.h holds for it */
    u8 starts[2][256]; /* the bytes with which added tokens begin */
    u32 start_count[2];
} Model;

typedef struct {
    u32 point, size;
} Point;

typedef struct {
    u32 is, size;
} Char;

INLINE Point point_at(const u8 *p) {
    if (p[0] < 0x80) return (Point){p[0], 1};
    if (p[0] < 0xE0) return (Point){(p[0] & 31u) << 6 | (p[1] & 63u), 2};
    if (p[0] < 0xF0) return (Point){(p[0] & 15u) << 12 | (p[1] & 63u) << 6 | (p[2] & 63u), 3};
    return (Point){(p[0] & 7u) << 18 | (p[1] & 63u) << 12 | (p[2] & 63u) << 6 | (p[3] & 63u), 4};
}

INLINE Char char_at(const Model *m, const u8 *p) {
    if (*p < 0x80) return (Char){m->ascii[*p], 1};
    if (*p == END) return (Char){0, 0};
    Point c = point_at(p);
    return (Char){m->classes[(u32)m->blocks[c.point >> 8] << 8 | (c.point & 255)], c.size};
}

/* A bit that is set if some merge joins a token that ends in `left` to one that starts with `right`.
   Each is three bytes, or one where the token has fewer than three. With ANY_LENGTH, both are one, of any token. */
INLINE u32 bridge(u32 left, u32 right) { return (u32)(((u64)left << 24 | right) * 0x9E3779B97F4A7C15ull >> 44); }

INLINE u8 *put_point(u8 *out, u32 point) {
    int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
    *out++ = (u8)(more ? 0xFF80 >> more | point >> 6 * more : point);
    while (more--) *out++ = 0x80 | (point >> 6 * more & 63);
    return out;
}

typedef struct {
    u8 *at;
    size_t size, room;
} Buffer;

bool reserve(Buffer *b, size_t more);

INLINE bool append(Buffer *b, const void *bytes, size_t size) {
    if (!size) return true;
    if (b->room - b->size < size && !reserve(b, size)) return false;
    memcpy(b->at + b->size, bytes, size);
    b->size += size;
    return true;
}

bool model_open(Model *m, Bytes stored);
bool append_nfc(const Model *m, const u8 *p, const u8 *end, Buffer *out);

#endif
