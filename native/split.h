/* The split patterns, written out. Each function returns where a match at `p` ends, or `p` if there is none.

   A text ends in END and has readable bytes after that, so nothing here checks a bound. */
#ifndef SPLIT_H
#define SPLIT_H

#include "model.h"

#define EACH(byte) (0x0101010101010101ull * (byte))

INLINE const u8 *run(const Model *m, const u8 *p, u32 classes) {
    for (Char c; (c = char_at(m, p)).is & classes;) p += c.size;
    return p;
}

INLINE const u8 *at_most(const Model *m, const u8 *p, u32 classes, u32 most) {
    for (Char c; most-- && (c = char_at(m, p)).is & classes;) p += c.size;
    return p;
}

/* Skip a to z, and A to Z too if `fold` is 0x20. Eight at a time, so that a word's length costs no branch. */
INLINE const u8 *letters(const u8 *p, u64 fold) {
    for (;; p += 8) {
        u64 bytes = load64(p), low = (bytes | EACH(fold)) & EACH(0x7F);
        u64 others = (~(low + EACH(0x80 - 'a')) | (low + EACH(0x7F - 'z')) | bytes) & EACH(0x80);
        if (others) return p + __builtin_ctzll(others) / 8;
    }
}

INLINE const u8 *word(const Model *m, const u8 *p, u32 classes, u64 fold) {
    p = letters(p, fold);
    return *p < 0x80 ? p : run(m, p, classes);
}

/* 's 't 're 've 'm 'll 'd, in either case if `fold` is 0x20. The long s folds to s. */
INLINE const u8 *contraction(const u8 *p, u8 fold) {
    if (*p != '\'') return p;
    u8 a = p[1] | fold, b = p[2] | fold;
    if (a == 's' || a == 't' || a == 'm' || a == 'd') return p + 2;
    if (((a == 'r' || a == 'v') && b == 'e') || (a == 'l' && b == 'l')) return p + 3;
    return fold && p[1] == 0xC5 && p[2] == 0xBF ? p + 3 : p;
}

/* \s*[\r\n]+|\s+(?!\S)|\s+ */
INLINE const u8 *spaces(const Model *m, const u8 *p) {
    const u8 *start = p, *last = p, *line = NULL;
    for (u64 others = 0; *p == ' ' && !others; last = p - 1) { /* an indent, eight at a time */
        others = load64(p) ^ EACH(' ');
        p += others ? __builtin_ctzll(others) / 8 : 8;
    }
    for (Char c; (c = char_at(m, p)).is & SPACE; p += c.size) {
        last = p;
        line = c.is & NEWLINE ? p + c.size : line;
    }
    return line ? line : *p == END || last == start ? p : last;
}

/* The alternatives after those for words: digits, punctuation with a space before it, and spaces. */
INLINE const u8 *no_word(const Model *m, const u8 *p, Char c) {
    if (c.is & NUMBER) return at_most(m, p, NUMBER, m->digits);
    const u8 *start = p + (*p == ' '), *end = run(m, start, OTHER);
    return end > start ? run(m, end, TAIL) : spaces(m, p);
}

INLINE const u8 *plain(const Model *m, const u8 *p) {
    Char c = char_at(m, p);
    const u8 *end, *second = p + c.size;
    if (*p == '\'' && m->contractions && (end = contraction(p, 0x20)) > p) return end;
    if (c.is & SIGN && (end = letters(second, 0x20)) > second) return end;
    if (c.is & (WORD | LEAD) && ((end = word(m, second, WORD, 0x20)) > second || c.is & WORD)) return end;
    return no_word(m, p, c);
}

/* UPPER* LOWER+, or NULL. Many characters are of both classes, so the first run may have to give one back. */
INLINE const u8 *ends_in_lower(const Model *m, const u8 *p) {
    const u8 *both = NULL;
    Char c;
    for (; (c = char_at(m, p)).is & UPPER; p += c.size) both = c.is & LOWER ? p + c.size : both;
    return c.is & LOWER ? word(m, p + c.size, LOWER, 0) : both;
}

INLINE const u8 *by_case(const Model *m, const u8 *p) {
    Char c = char_at(m, p);
    if (c.is & HAN) return run(m, p, HAN);
    const u8 *second = p + c.size, *end = c.is & LEAD ? ends_in_lower(m, second) : NULL;
    if (!end && c.is & (UPPER | LOWER)) end = ends_in_lower(m, p);
    if (!end && (c.is & UPPER || (c.is & LEAD && char_at(m, second).is & UPPER))) end = run(m, second, UPPER);
    return !end ? no_word(m, p, c) : m->contractions ? contraction(end, 0x20) : end;
}

INLINE const u8 *gpt2(const Model *m, const u8 *p) {
    const u8 *end = contraction(p, 0), *start = p + (*p == ' ');
    if (end > p) return end;
    Char c = char_at(m, start);
    if (c.is & WORD) return word(m, start + c.size, WORD, 0x20);
    return c.is & (NUMBER | OTHER) ? run(m, start, c.is & (NUMBER | OTHER)) : spaces(m, p);
}

/* A tokenizer such as Gemma's has no pattern. Its text is cut before each space that no token reaches over. */
INLINE const u8 *at_spaces(const Model *m, const u8 *p) {
    for (Char c;;) {
        c = char_at(m, p);
        const u8 *next = p + c.size, *end = letters(next, 0x20);
        if (*end == END || (*end == ' ' && !((end > next ? m->ascii[end[-1]] : c.is) & JOINS))) return end;
        p = end;
    }
}

INLINE const u8 *match(const Model *m, const u8 *p, u32 grammar) {
    return grammar == PLAIN     ? plain(m, p)
           : grammar == BY_CASE ? by_case(m, p)
           : grammar == GPT2    ? gpt2(m, p)
                                : at_spaces(m, p);
}

/* Text that nothing matches is a piece too. */
static __attribute__((noinline, unused)) const u8 *unmatched(const Model *m, const u8 *p) {
    do p += char_at(m, p).size;
    while (*p != END && match(m, p, m->grammar) == p);
    return p;
}

#endif
