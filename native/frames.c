/* The model event becomes literal stretches with holes between. An event that differs anywhere else, or has anything
   doubtful in a hole, ends the run, and the Python parser reads it. */
#include "frames.h"

#include "split.h"

enum { HOLES = 16 };
typedef enum { TEXT, STRING, DIGITS } Kind;

typedef struct {
    const u8 *start, *stop; /* in the model */
    Kind kind;
    bool varies; /* until it has, it is compared with the stretches around it */
} Hole;

typedef struct {
    const u8 *start, *stop;
    Hole holes[HOLES];
    int count;
} Pattern;

static int32_t hex4(const u8 *p, const u8 *end) {
    if (end - p < 6 || p[0] != '\\' || p[1] != 'u') return -1;
    int32_t value = 0;
    for (int n = 2; n < 6; n++) {
        u8 digit = p[n] - '0', letter = (p[n] | 0x20) - 'a';
        if (digit > 9 && letter > 5) return -1;
        value = value << 4 | (digit <= 9 ? digit : letter + 10);
    }
    return value;
}

/* Read one escape, or one character past ASCII. Its size is 0 if it is bad, or is half of a surrogate pair. */
static Point uncommon(const u8 *p, const u8 *end) {
    static const char names[] = "\"\\/bfnrt", values[] = "\"\\/\b\f\n\r\t";
    const Point bad = {0, 0};
    if (end - p < 4) return bad; /* an event has at least a quote, a brace and a blank line to come */
    if (*p == '\\') {
        const char *name = memchr(names, p[1], sizeof names - 1);
        if (name) return (Point){values[name - names], 2};
        int32_t high = hex4(p, end), low = high >> 10 == 0x36 ? hex4(p + 6, end) : -1;
        if (low >> 10 == 0x37) return (Point){0x10000 + ((high & 1023) << 10 | (low & 1023)), 12};
        return high < 0 || high >> 11 == 0x1B ? bad : (Point){high, 6};
    }
    if (*p < 0xC2) return bad;
    Point c = point_at(p);
    u8 again[4];
    bool valid = c.point < 0x110000 && c.point >> 11 != 0x1B;
    return valid && put_point(again, c.point) == again + c.size && !memcmp(again, p, c.size) ? c : bad;
}

/* Return a JSON string's closing quote, or NULL. With `out`, which has room for all to `end`, write what it spells. */
INLINE const u8 *string(const u8 *p, const u8 *end, u8 **out) {
    while (p < end) {
        if (end - p >= 8) {
            u64 bytes = load64(p), low = bytes & EACH(0x7F);
            u64 common = (low + EACH(0x60)) & ((low ^ EACH('"')) + EACH(0x7F)) & ((low ^ EACH('\\')) + EACH(0x7F));
            u64 stops = (~common | bytes) & EACH(0x80);
            size_t count = stops ? __builtin_ctzll(stops) / 8 : 8;
            if (out) memcpy(*out, p, 8), *out += count;
            p += count;
            if (!stops) continue;
        }
        if (*p == '"') return p;
        Point c = *p >= ' ' && *p < 0x80 && *p != '\\' ? (Point){*p, 1} : uncommon(p, end);
        if (!c.size) break;
        if (out) *out = put_point(*out, c.point);
        p += c.size;
    }
    return NULL;
}

/* A whole number from 1 to under 10^12. */
INLINE const u8 *digits(const u8 *p, const u8 *end) {
    const u8 *start = p;
    while (p < end && (u8)(*p - '0') <= 9) p++;
    return p > start && p - start <= 12 && *start != '0' ? p : NULL;
}

static bool is_listed(Bytes names, const u8 *name, size_t size) {
    for (size_t at = 0; at + size <= names.size; at++)
        if (names.at[at] == '"' && names.at[at + 1 < names.size ? at + 1 : at] == name[1] &&
            !memcmp(names.at + at, name, size))
            return true;
    return false;
}

/* Fails unless the text's name is there exactly once, and every name is spelled plainly. */
static bool find_holes(Pattern *pattern, Bytes key, Bytes loose) {
    const u8 *end = pattern->stop, *p = pattern->start;
    int texts = 0;
    while ((p = memchr(p, '"', end - p))) {
        const u8 *name = p, *stop;
        if (!(p = string(p + 1, end, NULL))) return false;
        size_t size = ++p - name;
        while (p < end && (*p == ' ' || *p == '\t')) p++;
        if (p == end || *p != ':') continue;
        while (++p < end && (*p == ' ' || *p == '\t')) {}
        if (p == end || memchr(name, '\\', size)) return false;
        bool is_text = size == key.size + 2 && !memcmp(name + 1, key.at, key.size);
        bool quoted = *p == '"';
        texts += is_text && quoted;
        if (!(is_text ? quoted : is_listed(loose, name, size))) continue;
        if (!(stop = quoted ? string(p + 1, end, NULL) : digits(p, end))) continue;
        if (stop < end && !quoted && (*stop == '.' || (*stop | 0x20) == 'e')) continue;
        if (pattern->count == HOLES) return false;
        pattern->holes[pattern->count++] = (Hole){p + quoted, stop, is_text ? TEXT : quoted ? STRING : DIGITS, is_text};
        p = stop + quoted;
    }
    for (int n = 0; n < pattern->count; n++)
        if (pattern->holes[n].kind == TEXT) return texts == 1;
    return false;
}

INLINE bool repeats(const u8 **p, const u8 *end, const u8 *start, const u8 *stop) {
    if (end - *p < stop - start || memcmp(*p, start, stop - start)) return false;
    *p += stop - start;
    return true;
}

/* Return the end of the event at `p`, or NULL. With `learn`, every hole is tried, and those that differ are marked. */
INLINE const u8 *event(Pattern *pattern, const u8 *p, const u8 *end, u8 **out, bool learn) {
    const u8 *done = pattern->start;
    for (Hole *hole = pattern->holes; hole < pattern->holes + pattern->count; hole++) {
        if (!hole->varies && !learn) continue;
        if (!repeats(&p, end, done, hole->start)) return NULL;
        const u8 *start = p;
        p = hole->kind == TEXT ? string(p, end, out) : hole->kind == STRING ? string(p, end, NULL) : digits(p, end);
        if (!p || (p == start && hole->kind == TEXT)) return NULL;
        if (learn) hole->varies |= p - start != hole->stop - hole->start || memcmp(start, hole->start, p - start);
        done = hole->stop;
    }
    return repeats(&p, end, done, pattern->stop) ? p : NULL;
}

static bool push(Buffer *b, int64_t value) {
    if (b->room - b->size < sizeof value && !reserve(b, 8192)) return false;
    memcpy(b->at + b->size, &value, sizeof value);
    b->size += sizeof value;
    return true;
}

/* An event that is longer than the model by more than this is left to the Python parser. */
enum { LONGEST_TEXT = 8192 };

bool scan_frames(Wire wire, size_t start, size_t stop, Bytes key, Bytes loose, Run *run) {
    const u8 *data = wire.data.at, *end = data + wire.data.size;
    Pattern pattern = {.start = data + start, .stop = data + stop};
    *run = (Run){.last = start, .stop = stop};
    if (stop - start < 2 || !wire.reads || !find_holes(&pattern, key, loose)) return true;
    size_t read = 0, most = stop - start + LONGEST_TEXT;
    /* An event has come once its last CR has. */
    const int64_t spare = data[stop - 2] == '\r';
    for (size_t above = wire.reads; read + 1 < above;) {
        size_t middle = (read + above) / 2;
        *(wire.ends[middle - 1] < (int64_t)stop ? &read : &above) = middle;
    }
    for (const u8 *p = data + stop, *next;; p = next) {
        if (run->text.room - run->text.size < most && !reserve(&run->text, 2 * most)) return false;
        const u8 *limit = (size_t)(end - p) > most ? p + most : end;
        u8 *text = run->text.at + run->text.size, *out = text;
        if (!(next = event(&pattern, p, limit, &out, false)) &&
            (out = text, !(next = event(&pattern, p, limit, &out, true))))
            return true;
        run->last = p - data, run->stop = next - data;
        run->text.size += out - text;
        while (read + 1 < wire.reads && wire.ends[read] < (int64_t)run->stop - spare) read++;
        if (!push(&run->times, wire.times[read]) || !push(&run->sizes, out - text)) return false;
    }
}
