/* The PLAIN pattern on 64 bytes of ordinary ASCII at once, with no branch for each piece. split.h is the definition. */
#ifndef ASCII_H
#define ASCII_H

#include "split.h"

#ifdef __SSE2__ /* which every x86-64 has */
#include <emmintrin.h>

INLINE u64 within(const __m128i *blocks, char fold, char low, char high) {
    u64 bits = 0;
    for (int n = 0; n < 4; n++) {
        __m128i shifted = _mm_add_epi8(_mm_or_si128(blocks[n], _mm_set1_epi8(fold)), _mm_set1_epi8((char)(128 - low)));
        __m128i inside = _mm_cmplt_epi8(shifted, _mm_set1_epi8((char)(high - low - 127)));
        bits |= (u64)_mm_movemask_epi8(low == high ? _mm_cmpeq_epi8(blocks[n], _mm_set1_epi8(low)) : inside) << 16 * n;
    }
    return bits;
}

/* A piece starts at `p`. Return a bit for each later byte at which one surely does; the rest is left to split.h. */
INLINE u64 ascii_starts(const Model *m, const u8 *p) {
    if (!m->usual_ascii || (load64(p) | load64(p + 8)) & EACH(0x80)) return 0;
    __m128i blocks[4];
    memcpy(blocks, p, sizeof blocks);
    u64 letter = within(blocks, 0x20, 'a', 'z'), digit = within(blocks, 0, '0', '9');
    u64 space = within(blocks, 0, ' ', ' '), line = within(blocks, 0, '\n', '\n');
    u64 solid = within(blocks, 0, '!', '~'), other = solid & ~(letter | digit);
    /* Adding the first bit of a run carries over all of it. */
    u64 tail = ((line + (line & other << 1)) ^ line) & line, blank = space | (line & ~tail);
    u64 indent = space & (line & ~tail) << 1, signs = other & ~((other | space) << 1);
    u64 starts = signs | (letter & ~((letter | space | signs) << 1)) |
                 (m->digits == 1 ? digit : digit & ~(digit << 1)) | (blank & ~(blank << 1)) | indent |
                 (space & solid >> 1);
    /* An apostrophe, a line of only spaces, or a number that is cut into groups, needs the whole pattern. */
    u64 unusual = ~(solid | space | line) | within(blocks, 0, '\'', '\'') | ((space + indent) & ~space & line) |
                  (m->digits == 1 ? 0 : digit & digit << 1 & digit << 2 & digit << 3);
    u64 sure = solid & ((unusual - 1) & ~unusual);
    return sure ? starts & ~1ull & UINT64_MAX >> __builtin_clzll(sure) : 0;
}

#else

INLINE u64 ascii_starts(const Model *m, const u8 *p) { return (void)m, (void)p, 0; }

#endif
#endif
