/* Fold a stream as it comes. Quotes cut a frame into segments, and a segment that differs becomes a slot. That choice
   decides only the size: whatever the slots are, the bytes between them are compared with the frame before. */
#include "fold.h"

#include <stdlib.h>

/* A value that is longer than this is stored without the start that it shares with the one before. */
enum { LONG = 64 };

bool settle(Pattern *pattern, Bytes frames) {
    if (!pattern->values) return true;
    get_values(pattern, frames.at + pattern->values, frames.at + frames.size);
    Buffer *next = &pattern->spare;
    size_t done = next->size = 0;
    if (!reserve(next, 1) || !reserve(&pattern->frame, 0)) return false;
    for (size_t n = 0; n < slot_count(pattern); n++) {
        Slot *slot = first_slot(pattern) + n;
        if (!append(next, pattern->frame.at + done, slot->start - done)) return false;
        done = slot->start + slot->size;
        slot->start = next->size;
        slot->size = slot->value.size;
        if (!append(next, slot->value.at, slot->size)) return false;
    }
    if (!append(next, pattern->frame.at + done, pattern->frame.size - done)) return false;
    Buffer old = pattern->frame;
    pattern->frame = *next;
    pattern->spare = old;
    pattern->values = 0;
    return true;
}

void pattern_free(Pattern *pattern) {
    free(pattern->frame.at), free(pattern->spare.at), free(pattern->slots.at);
    *pattern = (Pattern){0};
}

INLINE bool put_number(Buffer *b, u64 number) {
    if (b->room - b->size < NUMBER_BYTES && !reserve(b, NUMBER_BYTES)) return false;
    u8 *out = b->at + b->size;
    for (; number > 127; number >>= 7) *out++ = (u8)(number | 128);
    *out++ = (u8)number;
    b->size = out - b->at;
    return true;
}

INLINE bool put_difference(Buffer *b, u64 difference) { return put_number(b, difference << 1 ^ -(difference >> 63)); }

INLINE bool put_value(Buffer *b, Bytes value) {
    return put_number(b, value.size + 1) && append(b, value.at, value.size);
}

static bool put_slots(Buffer *b, const Slot *slots, size_t count) {
    bool sound = put_number(b, 0) && put_number(b, count);
    for (size_t n = 0, done = 0; n < count; done = slots[n].start + slots[n].size, n++)
        sound = sound && put_number(b, slots[n].start - done) && put_number(b, slots[n].size);
    return sound;
}

/* Return the next quote that is not escaped, or `end`. */
INLINE const u8 *segment_end(const u8 *start, const u8 *end) {
    for (const u8 *quote = start; (quote = memchr(quote, '"', end - quote)); quote++) {
        const u8 *escapes = quote;
        while (escapes > start && escapes[-1] == '\\') escapes--;
        if ((quote - escapes) % 2 == 0) return quote;
    }
    return end;
}

/* Tell whether the frame differs from the pattern only by short values in its slots, and note those. */
INLINE bool fits(Pattern *pattern, const u8 *p, const u8 *end) {
    const u8 *model = pattern->frame.at;
    size_t done = 0, count = slot_count(pattern);
    if (!count || !model) return false;
    for (Slot *slot = first_slot(pattern), *stop = slot + count; slot < stop; slot++) {
        size_t same = slot->start - done;
        if (same > (size_t)(end - p) || memcmp(p, model + done, same)) return false;
        p += same;
        size_t size = segment_end(p, end) - p - slot->tail;
        if (size > LONG) return false;
        slot->value = (Bytes){p, size};
        p += size;
        done = slot->start + slot->size;
    }
    return (size_t)(end - p) == pattern->frame.size - done && !memcmp(p, model + done, end - p);
}

INLINE bool is_punctuation(u8 byte) { return byte && strchr(":,[]{} \r\n", byte); }

/* `quote` closes a string. */
INLINE bool is_name(const u8 *quote, const u8 *end) {
    while (++quote < end && *quote == ' ') {}
    return quote < end && *quote == ':';
}

/* Return the slot that turns one segment into another. A short string is a slot whole, so that a reader can use it. */
static Slot slot_between(Bytes old, Bytes new, bool is_string) {
    size_t most = old.size < new.size ? old.size : new.size, head = 0, tail = 0;
    while (head + 8 <= most && load64(old.at + head) == load64(new.at + head)) head += 8;
    if (head < LONG) {
        head = 0;
        while (!is_string && head < most && old.at[head] == new.at[head] && is_punctuation(old.at[head])) head++;
    }
    while (!is_string && head + tail < most && old.at[old.size - tail - 1] == new.at[new.size - tail - 1] &&
           is_punctuation(old.at[old.size - tail - 1]))
        tail++;
    return (Slot){head, old.size - head - tail, tail, .value = {new.at + head, new.size - head - tail}};
}

/* Find the slots that turn the pattern's frame into another. A value that has changed once keeps its slot. From where
   the two have different names, all the rest is one slot. */
static bool find_slots(const Pattern *pattern, const u8 *new, const u8 *new_end, Buffer *found) {
    const u8 *frame = pattern->frame.at, *old = frame, *old_end = frame + pattern->frame.size;
    size_t known = 0, count = slot_count(pattern);
    for (bool is_string = false;; is_string = !is_string) {
        const u8 *old_stop = segment_end(old, old_end), *new_stop = segment_end(new, new_end);
        Bytes before = {old, old_stop - old}, after = {new, new_stop - new};
        bool differs = before.size != after.size || memcmp(old, new, after.size);
        bool has_name = is_string && (is_name(old_stop, old_end) || is_name(new_stop, new_end));
        if ((old_stop == old_end) != (new_stop == new_end) || (differs && has_name))
            return append(found, &(Slot){old - frame, old_end - old, .value = {new, new_end - new}}, sizeof(Slot));
        while (known < count && first_slot(pattern)[known].start < (size_t)(old - frame)) known++;
        const Slot *had = known < count ? first_slot(pattern) + known : NULL;
        bool stays = had && !has_name && frame + had->start + had->size + had->tail == old_stop;
        if (differs || stays || (old_stop == old_end && !found->size)) {
            Slot slot = slot_between(before, after, is_string);
            slot.start += old - frame;
            if (!append(found, &slot, sizeof slot)) return false;
        }
        if (old_stop == old_end) return true;
        old = old_stop + 1;
        new = new_stop + 1;
    }
}

static bool are_same(const Buffer *slots, const Buffer *others) {
    if (slots->size != others->size) return false;
    for (size_t at = 0; at < slots->size; at += sizeof(Slot)) {
        const Slot *one = (Slot *)(slots->at + at), *other = (Slot *)(others->at + at);
        if (one->start != other->start || one->size != other->size) return false;
    }
    return true;
}

static bool learn(Fold *fold, const u8 *start, const u8 *end) {
    Pattern *pattern = &fold->pattern;
    Buffer found = {0};
    bool sound = settle(pattern, (Bytes){fold->frames.at, fold->frames.size}) && reserve(&pattern->frame, 0) &&
                 find_slots(pattern, start, end, &found);
    if (sound && !are_same(&found, &pattern->slots))
        sound = put_slots(&fold->frames, (Slot *)found.at, found.size / sizeof(Slot));
    free(pattern->slots.at);
    pattern->slots = found;
    return sound;
}

INLINE bool add_frame(Fold *fold, const u8 *start, const u8 *end) {
    Pattern *pattern = &fold->pattern;
    if (!fits(pattern, start, end) && !learn(fold, start, end)) return false;
    pattern->values = fold->frames.size;
    for (size_t n = 0; n < slot_count(pattern); n++)
        if (!put_value(&fold->frames, first_slot(pattern)[n].value)) return false;
    return true;
}

/* Return the end of the frame at `start`, or NULL. It is not before `p`. */
INLINE const u8 *frame_end(bool is_lines, const u8 *start, const u8 *p, const u8 *end) {
    for (; (p = memchr(p, '\n', end - p)); p++) {
        const u8 *line_end = p > start && p[-1] == '\r' ? p - 1 : p;
        if (line_end > start && (line_end[-1] == '\n' || (is_lines && line_end[-1] == '}'))) return p + 1;
        if (p + 1 < end && p[1] == '\n') return p + 2;
    }
    return NULL;
}

bool fold_feed(Fold *fold, Bytes read, int64_t time) {
    if (!put_difference(&fold->reads, (u64)time - fold->last_time) ||
        !put_difference(&fold->reads, read.size - fold->last_size))
        return false;
    fold->last_time = time;
    fold->last_size = read.size;
    if (!read.size) return true;
    if (!fold->size) fold->is_lines = read.at[0] == '{';
    fold->size += read.size;
    Buffer *pending = &fold->pending;
    size_t had = pending->size;
    if (had && !append(pending, read.at, read.size)) return false;
    const u8 *start = had ? pending->at : read.at, *end = start + had + read.size, *from = start + had;
    for (const u8 *stop; from < end && (stop = frame_end(fold->is_lines, start, from, end)); from = start = stop)
        if (!add_frame(fold, start, stop)) return false;
    if (!had) return append(pending, start, end - start);
    if (start != pending->at) memmove(pending->at, start, pending->size = end - start);
    return true;
}

bool fold_ending(Fold *fold, Buffer *out) {
    if (!fold->pending.size) return true;
    return settle(&fold->pattern, (Bytes){fold->frames.at, fold->frames.size}) &&
           put_slots(out, &(Slot){.size = fold->pattern.frame.size}, 1) && put_number(out, fold->pending.size + 1) &&
           append(out, fold->pending.at, fold->pending.size);
}

void fold_free(Fold *fold) {
    free(fold->reads.at), free(fold->frames.at), free(fold->pending.at);
    pattern_free(&fold->pattern);
    *fold = (Fold){0};
}
