/* Normalization form C, by tables that were taken from the reference. Only stretches that may change are touched. */
#include <stdlib.h>

#include "split.h"

/* A code point in the low half; above it its place, and above that its combining class. So sorting is stable. */
typedef u64 Mark;
INLINE u32 point_of(Mark mark) { return mark & 0x1FFFFF; }
INLINE u32 class_of(Mark mark) { return (u32)(mark >> 56); }

static int by_class(const void *a, const void *b) {
    Mark left = *(const Mark *)a, right = *(const Mark *)b;
    return (left > right) - (left < right);
}

static bool decompose(const Model *m, const u8 *p, const u8 *end, Buffer *marks) {
    for (Point c; p < end; p += c.size) {
        c = point_at(p);
        u32 found = look_up(&m->unicode, DECOMPOSITION, c.point), count = found & 7, at = found >> 3;
        bool splits = found != NONE && at + count <= m->decomposed_size;
        if (!reserve(marks, 8 * sizeof(Mark))) return false;
        for (u32 n = 0; n < (splits ? count : 1); n++) {
            u32 point = splits ? m->decomposed[at + n] : c.point, order = look_up(&m->unicode, COMBINING, point);
            Mark mark = (u64)(order == NONE ? 0 : order & 255) << 56 | (u64)(marks->size / 8) << 21 | point;
            memcpy(marks->at + marks->size, &mark, sizeof mark);
            marks->size += sizeof mark;
        }
    }
    return true;
}

static size_t compose(const Model *m, Mark *marks, size_t count) {
    for (size_t start = 0, stop; start < count; start = stop + 1) {
        for (stop = start; stop < count && class_of(marks[stop]);) stop++;
        if (stop - start > 1) qsort(marks + start, stop - start, sizeof *marks, by_class);
    }
    size_t kept = 0, starter = SIZE_MAX;
    for (size_t n = 0; n < count; n++) {
        Mark mark = marks[n];
        if (starter != SIZE_MAX && (starter == kept - 1 || class_of(marks[kept - 1]) < class_of(mark))) {
            u32 joined = look_up(&m->unicode, point_of(marks[starter]), point_of(mark));
            if (joined != NONE) {
                marks[starter] = joined;
                continue;
            }
        }
        if (!class_of(mark)) starter = kept;
        marks[kept++] = mark;
    }
    return kept;
}

/* Every character before U+0300 is settled, so only those are looked up that begin with 0xCC or more. */
static const u8 *next_unsettled(const Model *m, const u8 *p, const u8 *end) {
    for (; end - p >= 32; p += 32) {
        u64 leads = 0;
        for (int n = 0; n < 4; n++) {
            u64 bytes = load64(p + 8 * n), high = ((bytes & EACH(0x7F)) + EACH(0x100 - 0xCC)) & bytes & EACH(0x80);
            leads |= (high * 0x02040810204081ull >> 56) << 8 * n; /* a bit for each byte */
        }
        for (; leads; leads &= leads - 1)
            if (char_at(m, p + __builtin_ctzll(leads)).is & UNSETTLED) return p + __builtin_ctzll(leads);
    }
    while (p < end && (*p < 0xCC || !(char_at(m, p).is & UNSETTLED))) p++;
    return p;
}

bool append_nfc(const Model *m, const u8 *p, const u8 *end, Buffer *out) {
    Buffer marks = {0};
    bool sound = true;
    for (const u8 *start; m->nfc && sound && (start = next_unsettled(m, p, end)) < end;) {
        const u8 *stop = start;
        for (Char c; stop < end && (c = char_at(m, stop)).is & UNSETTLED;) stop += c.size;
        while (start > p && (*--start & 0xC0) == 0x80) {}
        marks.size = 0;
        if (!(sound = append(out, p, start - p) && decompose(m, start, stop, &marks) && reserve(out, marks.size)))
            break;
        size_t count = compose(m, (Mark *)marks.at, marks.size / sizeof(Mark));
        for (size_t n = 0; n < count; n++)
            out->size = put_point(out->at + out->size, point_of(((Mark *)marks.at)[n])) - out->at;
        p = stop;
    }
    free(marks.at);
    return sound && append(out, p, end - p);
}
