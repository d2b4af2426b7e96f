/* text ─▶ added tokens ─▶ NFC ─▶ pieces ─▶ is it a token? ─▶ was it merged lately? ─▶ merge

   Pieces wait in a queue before each of the last three steps, while the memory that the step needs is fetched. */
#include "count.h"

#include <stdlib.h>

#include "ascii.h"
#include "merge.h"

enum { QUEUE = 128, PIECES = JOBS / 2, PADDING = 64, WORD_BYTES = 15, MEMO_BYTES = 27 };

typedef struct {
    u64 low, high, hash;
    const u64 *slot;
    const u8 *at;
} Word;

typedef struct {
    Memo key, *memo;
    const u8 *at;
    size_t size;
} Piece;

typedef struct {
    Job pool[JOBS], *jobs[JOBS]; /* the first `job_count` are at work */
    Piece owners[JOBS];          /* of each in the pool */
    Piece pieces[PIECES];
    Word words[QUEUE];
    size_t word_count, piece_count, job_count;
    const Model *m;
    Memory *memory;
    Buffer text; /* what the queues point into */
    Buffer *prints, bits;
    u64 *starts; /* if prints are wanted, a bit for each byte of `text` at which a token starts */
    int64_t total;
    bool special, vectors, failed;
} Counter;

#define ALL 255, 255, 255, 255, 255, 255, 255, 255
static const u8 MASKS[64] = {ALL, ALL, ALL, ALL};

/* Return the `n`th eight of a piece's bytes, with zeros after its end. */
INLINE u64 part(const u8 *p, size_t size, int n) { return load64(p + 8 * n) & load64(MASKS + 32 - size + 8 * n); }

/* `bits` says where tokens start, from `p` on. */
INLINE void mark(Counter *c, const u8 *p, u64 bits) {
    if (!c->starts) return;
    size_t at = p - c->text.at;
    c->starts[at / 64] |= bits << at % 64;
    if (bits > 1) c->starts[at / 64 + 1] |= bits >> 1 >> (63 - at % 64);
}

INLINE u64 token_starts(const Job *job) {
    u64 alive = job->alive >> 1, found = 0;
    if (!(job->starts & (job->starts + 1))) return alive & job->starts;
    for (u64 left = job->starts; left; left &= left - 1, alive >>= 1) found |= left & -left & -(alive & 1);
    return found;
}

/* Long jobs are left at work, so that there are always enough to take turns. */
static void merge_pieces(Counter *c, size_t leave) {
    size_t count = c->job_count;
    for (Piece *piece = c->pieces; piece < c->pieces + c->piece_count; piece++) {
        const u64 *key = piece->key.parts, *kept = piece->memo ? piece->memo->parts : NULL;
        if (kept && !((kept[0] ^ key[0]) | (kept[1] ^ key[1]) | (kept[2] ^ key[2]) | (kept[3] ^ key[3]) << 32)) {
            c->total += kept[3] >> 59;
            mark(c, piece->at, kept[3] << 5 >> 37);
        } else {
            job_start(c->m, c->jobs[count], piece->at, piece->size);
            c->owners[c->jobs[count++] - c->pool] = *piece;
        }
    }
    c->piece_count = 0;
    c->job_count = jobs_run(c->m, c->jobs, count, leave, c->vectors);
    for (Job **job = c->jobs + c->job_count; job < c->jobs + count; job++) {
        const Piece *owner = c->owners + (*job - c->pool);
        c->total += (*job)->count;
        u64 starts = token_starts(*job);
        mark(c, owner->at, starts);
        if (!owner->memo) continue;
        *owner->memo = owner->key;
        owner->memo->parts[3] = owner->key.parts[3] | starts << 32 | (u64)(*job)->count << 59;
    }
}

static void merge_now(Counter *c, const u8 *p, size_t size) {
    u32 *symbols = malloc(size * sizeof *symbols);
    u64 *starts = calloc(size / 64 + 1, sizeof *starts);
    ptrdiff_t count = -1;
    if (symbols && starts)
        count = merge_long(&c->m->merges, NULL, symbols, spell(c->m, p, size, symbols, starts), &(Merge){0});
    for (size_t at = 0, n = 0; c->starts && count > 0 && at < size; at++)
        if (starts[at / 64] >> at % 64 & 1 && symbols[n++] != NONE) mark(c, p + at, 1);
    c->total += count, c->failed |= count < 0;
    free(symbols), free(starts);
}

static void add_to_merge(Counter *c, const u8 *p, size_t size) {
    if (size > JOB_SYMBOLS) {
        merge_now(c, p, size);
        return;
    }
    Piece *piece = c->pieces + c->piece_count++;
    piece->at = p, piece->size = size, piece->memo = NULL;
    if (size <= MEMO_BYTES) {
        u64 a = part(p, size, 0), b = part(p, size, 1), d = part(p, size, 2), e = part(p, size, 3) | (u64)size << 24;
        piece->key = (Memo){{a, b, d, e}};
        __builtin_prefetch(piece->memo = c->memory->memos + scaled(word_hash(a, b + d * 31 + e * 961), MEMOS));
    }
    if (c->piece_count == PIECES) merge_pieces(c, JOBS - PIECES);
}

/* With `ignore_merges`, a whole piece is one token even where no merges lead to it. */
static bool is_whole_only(const Model *m, const u8 *p, size_t size) {
    u32 edge = WHOLE_ONLY << 2;
    while (size-- && edge != NONE) edge = look_up(&m->trie, edge >> 2, *p++);
    return edge != NONE && edge & ENDS_TOKEN;
}

static const u64 NOT_WHOLE = 1ull << 63; /* marks a part of a piece, in `Word.high` */

INLINE u64 *recent(Memory *memory, u64 low, u64 high) {
    return memory->recent[scaled((low + high) * 0x9E3779B97F4A7C15ull, RECENT)];
}

static void find_words(Counter *c) {
    const Table words = c->m->words;
    const Word *missed[QUEUE];
    size_t count = 0;
    Word *end = c->words + c->word_count;
    for (Word *word = c->words; word < end; word++) {
        word->hash = word_hash(word->low, word->high & ~NOT_WHOLE);
        __builtin_prefetch(words.pilots + scaled(word->hash, words.buckets));
    }
    for (Word *word = c->words; word < end; word++)
        __builtin_prefetch(word->slot = words.slots + 2 * (size_t)place(&words, word->hash));
    for (const Word *word = c->words; word < end; word++) {
        u64 high = word->high & ~NOT_WHOLE, spare[2];
        bool found = !((word->slot[0] ^ word->low) | (word->slot[1] ^ high));
        u64 *kept = found ? recent(c->memory, word->low, high) : spare;
        kept[0] = word->low, kept[1] = high;
        missed[count] = word;
        count += !found;
    }
    c->total -= count;
    c->word_count = 0;
    for (size_t n = 0; n < count; n++) {
        size_t size = missed[n]->high >> 56 & WORD_BYTES;
        if (c->m->whole_only && !(missed[n]->high & NOT_WHOLE) && is_whole_only(c->m, missed[n]->at, size)) {
            c->total++;
            continue;
        }
        size_t at = missed[n]->at - c->text.at;
        if (c->starts) c->starts[at / 64] &= ~(1ull << at % 64); /* its first byte may be left out */
        add_to_merge(c, missed[n]->at, size);
    }
}

/* It counts as one token until `find_words` knows better. */
INLINE void add_word(Counter *c, const u8 *p, size_t size, u64 flag) {
    u64 low = part(p, size, 0), high = part(p, size, 1) | (u64)size << 56;
    const u64 *kept = recent(c->memory, low, high);
    size_t queued = c->word_count;
    Word *word = c->words + queued;
    word->low = low, word->high = high | flag, word->at = p;
    c->total++;
    mark(c, p, 1);
    if ((c->word_count = queued + (((kept[0] ^ low) | (kept[1] ^ high)) != 0)) == QUEUE) find_words(c);
}

static void add_part(Counter *c, const u8 *p, size_t size) {
    if (size <= WORD_BYTES)
        add_word(c, p, size, NOT_WHOLE);
    else
        add_to_merge(c, p, size);
}

/* Chinese, Japanese, Korean, Thai and Indic characters; not the one that Gemma writes for a space. */
INLINE bool starts_wide(u8 byte) { return (byte & 0xF0) == 0xE0 && byte != 0xE2; }

INLINE u32 has_bridge(const Model *m, u32 bit) { return m->bridges[bit / 8] >> bit % 8 & 1; }

INLINE bool joins_wide(const Model *m, const u8 *p) {
    u32 left = load64(p - 3) & 0xFFFFFF, right = load64(p) & 0xFFFFFF;
    return has_bridge(m, bridge(left, right)) | has_bridge(m, bridge(p[-1], right)) |
           has_bridge(m, bridge(left, p[0])) | has_bridge(m, bridge(p[-1], p[0]));
}

/* Random tokens, and scripts without spaces, make long pieces that never repeat. They are cut where no merge can join
   the two sides: between wide characters, and where the characters' length changes, as it does with their script. */
static void add_long(Counter *c, const u8 *p, size_t size) {
    if (c->m->whole_only && is_whole_only(c->m, p, size)) {
        c->total++;
        mark(c, p, 1);
        return;
    }
    const u8 *end = p + size;
    for (const u8 *at = p;;) {
        u8 first = *at;
        u32 size = 1 + (first >= 0xC0) + (first >= 0xE0) + (first >= 0xF0);
        at += size;
        while (size == 2 && at < end && (*at & 0xE0) == 0xC0) at += 2;
        for (u64 others = 0; size == 1 && !others && at < end; at += others ? __builtin_ctzll(others) / 8 : 8)
            others = load64(at) & EACH(0x80);
        if (at >= end) break;
        bool changes = !c->m->by_characters && size != 1u + (*at >= 0xC0) + (*at >= 0xE0) + (*at >= 0xF0);
        if (changes ? has_bridge(c->m, bridge(ANY_LENGTH | at[-1], *at))
                    : !starts_wide(first) || !starts_wide(*at) || joins_wide(c->m, at))
            continue;
        add_part(c, p, at - p);
        p = at;
    }
    add_part(c, p, end - p);
}

INLINE void add_piece(Counter *c, const u8 *p, size_t size) {
    if (__builtin_expect(size > WORD_BYTES || ((p + size)[-3] >= 0xE0 && size >= 6), 0))
        add_long(c, p, size);
    else
        add_word(c, p, size, 0);
}

INLINE void split_by(Counter *c, const u8 *p, u32 grammar) {
    const Model *m = c->m;
    for (const u8 *end; *p != END; p = end) {
        u64 starts = grammar == PLAIN ? ascii_starts(m, p) : 0;
        for (const u8 *window = p; starts; starts &= starts - 1) {
            add_piece(c, p, (end = window + __builtin_ctzll(starts)) - p);
            p = end;
        }
        if ((end = match(m, p, grammar)) == p) end = unmatched(m, p);
        add_piece(c, p, end - p);
    }
}

static void split(Counter *c, const u8 *p) {
    switch (c->m->grammar) {
    case PLAIN: split_by(c, p, PLAIN); break;
    case BY_CASE: split_by(c, p, BY_CASE); break;
    case GPT2: split_by(c, p, GPT2); break;
    default: split_by(c, p, AT_SPACES);
    }
}

/* DeepSeek and SmolLM cut digits out first, and their pattern sees nothing beyond a cut. */
static void cut_and_split(Counter *c, u8 *p) {
    const Model *m = c->m;
    while (*p != END) {
        const u8 *end = at_most(m, p, CUT_DIGIT, m->cut_digits);
        if (end == p && (end = run(m, p, CUT_RUN)) == p) {
            for (Char next; (next = char_at(m, end)).size && !(next.is & (CUT_DIGIT | CUT_RUN));) {
                for (end += next.size;; end += 8) { /* to the next digit, or byte past ASCII */
                    u64 bytes = load64(end), low = bytes & EACH(0x7F);
                    u64 stops = (((low + EACH(0x80 - '0')) & ~(low + EACH(0x7F - '9'))) | bytes) & EACH(0x80);
                    if (!stops) continue;
                    end += __builtin_ctzll(stops) / 8;
                    break;
                }
            }
        }
        u8 *stop = p + (end - p), kept = *stop;
        *stop = END;
        if (*p < 0x80 && stop - p == 1)
            add_word(c, p, 1, 0);
        else
            split(c, p);
        *(p = stop) = kept;
    }
}

/* Return the first added token from `p` on that counts, or nothing at `end`. */
static Bytes next_added(const Counter *c, u32 root, const u8 *p, const u8 *end) {
    const Model *m = c->m;
    const u8 *starts = m->starts[root], *only = m->start_count[root] == 1 ? memchr(starts, 1, 256) : NULL;
    while (m->start_count[root] && p < end) {
        if (only && !(p = memchr(p, (int)(only - starts), end - p))) break;
        while (end - p > 4 && !(starts[p[0]] | starts[p[1]] | starts[p[2]] | starts[p[3]])) p += 4;
        size_t longest = 0;
        u32 edge = root << 2, found = 0;
        for (const u8 *at = p; starts[*p] && at < end && (edge = look_up(&m->trie, edge >> 2, *at++)) != NONE;)
            if (edge & ENDS_TOKEN && (at == end || (*at & 0xC0) != 0x80)) longest = at - p, found = edge;
        if (longest && (c->special || !(found & IS_SPECIAL))) return (Bytes){p, longest};
        p += longest ? longest : 1; /* as in the reference, a token that is passed over hides any within it */
    }
    return (Bytes){end, 0};
}

static void count_normalized(Counter *c, u8 *p, u8 *end) {
    while (p < end) {
        Bytes token = next_added(c, NORMALIZED_TOKENS, p, end);
        u8 *stop = p + (token.at - p), kept = *stop;
        *stop = END;
        c->m->cut_digits ? cut_and_split(c, p) : split(c, p);
        *stop = kept;
        c->total += token.size > 0;
        mark(c, stop, 1);
        p = stop + token.size;
    }
}

/* Sixteen bytes past its end may be read. */
INLINE u32 print_of(const u8 *p, size_t size) {
    for (u64 hash = size;; p += 16, size -= 16) {
        size_t some = size < 16 ? size : 16;
        hash = (hash ^ part(p, some, 0)) * 0x9E3779B97F4A7C15ull;
        hash = (hash ^ hash >> 32 ^ part(p, some, 1)) * 0xC2B2AE3D27D4EB4Full;
        if (size <= 16) return hash >> 32;
    }
}

/* Add the prints of the tokens in `text`, whose end is marked as a start too. */
static void add_prints(Counter *c) {
    if ((c->failed |= !reserve(c->prints, c->text.size * sizeof(u32)))) return;
    u32 *out = (u32 *)(c->prints->at + c->prints->size);
    const u8 *token = NULL, *text = c->text.at;
    for (size_t word = 0, words = c->text.size / 64; word <= words; word++) {
        for (u64 bits = c->starts[word]; bits; bits &= bits - 1) {
            const u8 *next = text + word * 64 + __builtin_ctzll(bits);
            if (token) *out++ = print_of(token, next - token);
            token = next;
        }
    }
    c->prints->size = (u8 *)out - c->prints->at;
}

static void add_added(Counter *c, Bytes token) {
    c->total++;
    c->text.size = 0;
    if (!c->prints || (c->failed |= !append(&c->text, token.at, token.size) || !append(&c->text, MASKS, 16))) return;
    c->failed |= !append(c->prints, &(u32){print_of(c->text.at, token.size)}, sizeof(u32));
}

static void count_between(Counter *c, const u8 *p, const u8 *end) {
    Buffer *text = &c->text;
    text->size = 0;
    if ((c->failed |= !reserve(text, (end - p) + 2 * PADDING))) return;
    memset(text->at, 0, text->size = PADDING); /* a piece looks up to three bytes back */
    if ((c->failed |= !append_nfc(c->m, p, end, text) || !reserve(text, PADDING))) return;
    memset(text->at + text->size, END, PADDING);
    if (c->prints) {
        if ((c->failed |= !reserve(&c->bits, text->size / 8 + 24))) return;
        c->starts = memset(c->bits.at, 0, text->size / 8 + 24);
    }
    count_normalized(c, text->at + PADDING, text->at + text->size);
    find_words(c);
    merge_pieces(c, c->prints ? 0 : JOBS - PIECES); /* a job needs its text no more, but to mark it */
    mark(c, text->at + text->size, 1);
    if (c->prints) add_prints(c);
}

int64_t count_tokens(const Model *m, Memory *memory, Bytes text, bool special, bool vectors, Buffer *prints) {
    Counter c;
    c.word_count = c.piece_count = c.job_count = 0;
    for (int n = 0; n < JOBS; n++) c.jobs[n] = c.pool + n;
    c.m = m, c.memory = memory, c.text = (Buffer){0}, c.total = 0;
    c.prints = prints, c.bits = (Buffer){0}, c.starts = NULL;
    c.special = special, c.vectors = vectors, c.failed = false;
    for (const u8 *p = text.at, *end = p + text.size; p < end && !c.failed;) {
        Bytes token = next_added(&c, RAW_TOKENS, p, end);
        if (token.at > p) count_between(&c, p, token.at);
        if (token.size) add_added(&c, token);
        p = token.at + token.size;
    }
    merge_pieces(&c, 0);
    free(c.text.at), free(c.bits.at);
    return c.failed ? -1 : c.total;
}
