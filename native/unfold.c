/* Read a folded stream: as whole frames or, where they differ only in JSON values, straight from their slots.
   Whatever its bytes are, reading stays inside them. */
#include "fold.h"
#include "split.h"

INLINE bool push(Buffer *b, u64 value) {
    if (b->room - b->size < sizeof value && !reserve(b, 8192)) return false;
    memcpy(b->at + b->size, &value, sizeof value);
    b->size += sizeof value;
    return true;
}

INLINE u64 difference(u64 number) { return number >> 1 ^ -(number & 1); }

Outcome unfold_reads(Bytes reads, Buffer *times, Buffer *ends) {
    u64 time = 0, size = 0, total = 0, step, growth;
    size_t numbers = 0;
    for (size_t at = 0; at < reads.size; at++) numbers += reads.at[at] < 128;
    if (!reserve(times, numbers * 4) || !reserve(ends, numbers * 4)) return NO_MEMORY;
    u64 *next_time = (u64 *)times->at, *next_end = (u64 *)ends->at;
    for (const u8 *p = reads.at, *end = p + reads.size; p < end;) {
        if (!(p = get_number(p, end, &step)) || !(p = get_number(p, end, &growth))) return DAMAGED;
        time += difference(step);
        size += difference(growth);
        total += size;
        *next_time++ = time;
        *next_end++ = total;
    }
    times->size = ends->size = numbers * 4;
    return SOUND;
}

INLINE bool at_values(const Unfold *u) { return u->at < u->frames.size && u->frames.at[u->at]; }

/* Take the next frame's slots, if it has new ones. */
static Outcome next_slots(Unfold *u) {
    const u8 *p = u->frames.at + u->at, *end = u->frames.at + u->frames.size;
    Pattern *pattern = &u->pattern;
    if (p == end) return SOUND;
    if (*p) return slot_count(pattern) ? SOUND : DAMAGED;
    if (!settle(pattern, u->frames)) return NO_MEMORY;
    u64 count, kept, size, done = 0, total = pattern->frame.size;
    pattern->slots.size = 0;
    u->surveyed = false;
    if (!(p = get_number(p + 1, end, &count)) || !count) return DAMAGED;
    while (count--) {
        if (!(p = get_number(p, end, &kept)) || !(p = get_number(p, end, &size))) return DAMAGED;
        if (kept > total - done || size > total - done - kept) return DAMAGED;
        if (!append(&pattern->slots, &(Slot){done + kept, .size = size}, sizeof(Slot))) return NO_MEMORY;
        done += kept + size;
    }
    u->at = p - u->frames.at;
    return at_values(u) ? SOUND : DAMAGED;
}

INLINE const u8 *values_at(Unfold *u, size_t at) {
    return get_values(&u->pattern, u->frames.at + at, u->frames.at + u->frames.size);
}

Outcome unfold_frames(Unfold *u, size_t least, Buffer *out) {
    while (out->size < least && u->at < u->frames.size) {
        Outcome outcome = next_slots(u);
        if (outcome) return outcome;
        const u8 *next = values_at(u, u->at);
        if (!next) return DAMAGED;
        u->pattern.values = u->at;
        u->at = next - u->frames.at;
        if (!settle(&u->pattern, u->frames) || !append(out, u->pattern.frame.at, u->pattern.frame.size))
            return NO_MEMORY;
    }
    return SOUND;
}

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
    if (*p == '\\') {
        const char *name = end - p < 2 ? NULL : memchr(names, p[1], sizeof names - 1);
        if (name) return (Point){values[name - names], 2};
        int32_t high = hex4(p, end), low = high >> 10 == 0x36 ? hex4(p + 6, end) : -1;
        if (low >> 10 == 0x37) return (Point){0x10000 + ((high & 1023) << 10 | (low & 1023)), 12};
        return high < 0 || high >> 11 == 0x1B ? bad : (Point){high, 6};
    }
    if (*p < 0xC2 || end - p < (*p < 0xE0 ? 2 : *p < 0xF0 ? 3 : 4)) return bad;
    Point c = point_at(p);
    u8 again[4];
    bool valid = c.point < 0x110000 && c.point >> 11 != 0x1B;
    return valid && put_point(again, c.point) == again + c.size && !memcmp(again, p, c.size) ? c : bad;
}

/* Return the top bit of each byte that does not stand for itself in a JSON string. */
INLINE u64 unusual(u64 bytes) {
    u64 low = bytes & EACH(0x7F);
    u64 usual = (low + EACH(0x60)) & ((low ^ EACH('"')) + EACH(0x7F)) & ((low ^ EACH('\\')) + EACH(0x7F));
    return (~usual | bytes) & EACH(0x80);
}

enum { SHORT = 16 }; /* bytes: most strings are one token, and take no loop whose end the CPU must guess */

/* Write what the inside of a JSON string spells, and return the end of that, or NULL. Up to `limit` may be read, and
   `out` has room for SHORT bytes more than the string has. */
INLINE u8 *spell(Bytes string, const u8 *limit, u8 *out) {
    static const u64 masks[4] = {~0ull, ~0ull};
    if (string.size <= SHORT && limit - string.at >= SHORT) {
        const u8 *mask = (const u8 *)masks + SHORT - string.size;
        if (!((unusual(load64(string.at)) & load64(mask)) | (unusual(load64(string.at + 8)) & load64(mask + 8))))
            return (u8 *)memcpy(out, string.at, SHORT) + string.size;
    }
    for (const u8 *p = string.at, *end = p + string.size; p < end;) {
        if (*p >= ' ' && *p < 0x80 && *p != '\\' && *p != '"') {
            *out++ = *p++;
            continue;
        }
        Point c = uncommon(p, end);
        if (!c.size) return NULL;
        out = put_point(out, c.point);
        p += c.size;
    }
    return out;
}

/* Return the end of one to `most` digits, or NULL. */
INLINE const u8 *digits(const u8 *p, const u8 *end, ptrdiff_t most) {
    const u8 *start = p;
    while (p < end && (u8)(*p - '0') <= 9) p++;
    return p > start && p - start <= most ? p : NULL;
}

/* A whole number from 1 to under 10^12. */
INLINE bool is_count(Bytes value) {
    const u8 *end = value.at + value.size;
    return digits(value.at, end, 12) == end && *value.at != '0';
}

/* Return the end of a JSON number that no decoder finds too large, or NULL. */
static const u8 *real(const u8 *p, const u8 *end) {
    p += p < end && *p == '-';
    p = p < end && *p == '0' ? p + 1 : digits(p, end, 18);
    if (p && p < end && *p == '.') p = digits(p + 1, end, 40);
    if (p && p + 1 < end && (*p | 0x20) == 'e') p = digits(p + 1 + (p[1] == '-' || p[1] == '+'), end, 2);
    return p;
}

static bool are_reals(Bytes list) {
    const u8 *end = list.at + list.size, *p = list.size ? real(list.at, end) : end;
    while (p && p + 1 < end && *p == ',') p = real(p + 1 + (p[1] == ' '), end);
    return p == end;
}

static Role role_of(const Buffer *frame, const Slot *slot) {
    Bytes value = {frame->at + slot->start, slot->size};
    const u8 *after = value.at + value.size, *end = frame->at + frame->size;
    if (!slot->start || after == end) return UNCLEAR;
    u8 before = value.at[-1];
    if (before == '"' && *after == '"') {
        while (++after < end && *after == ' ') {}
        return after < end && memchr(",]}", *after, 3) ? STRING : UNCLEAR; /* and so no name */
    }
    if (before == '[' && *after == ']') return REALS;
    if (!memchr(":,[ ", before, 4) || !memchr(",]} \r\n", *after, 6)) return UNCLEAR;
    return is_count(value) ? COUNT : REAL;
}

INLINE bool holds_its_value(const Pattern *pattern, const Slot *slot) {
    return slot->size == slot->value.size && !memcmp(pattern->frame.at + slot->start, slot->value.at, slot->size);
}

/* Mark the slots whose value changes between the frames from here to the next new slots. */
static Outcome survey(Unfold *u) {
    Slot *slots = first_slot(&u->pattern);
    size_t count = slot_count(&u->pattern), constant = count;
    const u8 *first = u->frames.at + u->at, *p = first, *end = u->frames.at + u->frames.size;
    while (constant && p < end && *p) {
        if (!(p = get_values(&u->pattern, p, end))) return DAMAGED;
        const u8 *model = first;
        for (size_t n = 0; n < count; n++) {
            u64 size = 1;
            model = get_number(model, end, &size);
            if (!slots[n].varies && (size - 1 != slots[n].value.size || memcmp(model, slots[n].value.at, size - 1)))
                slots[n].varies = true, constant--;
            model += size - 1;
        }
    }
    u->surveyed = true;
    return SOUND;
}

Outcome unfold_roles(Unfold *u, bool *clear) {
    Outcome outcome = next_slots(u);
    *clear = false;
    if (outcome || !at_values(u)) return outcome;
    if (!settle(&u->pattern, u->frames) || !reserve(&u->pattern.frame, 0)) return NO_MEMORY;
    if ((!u->surveyed && survey(u)) || !values_at(u, u->at)) return DAMAGED;
    *clear = true;
    for (size_t n = 0; n < slot_count(&u->pattern); n++) {
        Slot *slot = first_slot(&u->pattern) + n;
        slot->role = slot->varies || !holds_its_value(&u->pattern, slot) ? role_of(&u->pattern.frame, slot) : FIXED;
        *clear &= slot->role != UNCLEAR;
    }
    return SOUND;
}

/* `room` is for the spelling of a string. */
INLINE bool keeps_role(const Slot *slot, const u8 *limit, u8 *room) {
    const u8 *end = slot->value.at + slot->value.size;
    switch (slot->role) {
    case STRING: return spell(slot->value, limit, room);
    case COUNT: return is_count(slot->value);
    case REAL: return real(slot->value.at, end) == end;
    case REALS: return are_reals(slot->value);
    default: return slot->role == FIXED;
    }
}

Outcome unfold_run(Unfold *u, Run *run) {
    Pattern *pattern = &u->pattern;
    Slot *slots = first_slot(pattern), *with_text = NULL;
    size_t count = slot_count(pattern), around = pattern->frame.size, read = 0;
    for (size_t n = 0, open = 0; n < count; n++) {
        around -= slots[n].size;
        if (slots[n].role != FIXED && open++ == run->slot) with_text = slots + n;
    }
    if (!run->reads || !count || (with_text && with_text->role != STRING)) return SOUND;
    for (size_t above = run->reads; read + 1 < above;) {
        size_t middle = (read + above) / 2;
        *((u64)run->read_ends[middle - 1] < run->position ? &read : &above) = middle;
    }
    const u8 *limit = u->frames.at + u->frames.size;
    while (at_values(u)) {
        const u8 *next = values_at(u, u->at);
        if (!next) return DAMAGED;
        size_t size = around, most = next - (u->frames.at + u->at) + run->fixed.size + SHORT;
        if (run->text.room - run->text.size < most && !reserve(&run->text, most + 8192)) return NO_MEMORY;
        u8 *text = run->text.at + run->text.size;
        for (size_t n = 0; n < count; n++) {
            size += slots[n].value.size;
            if (slots + n != with_text && !keeps_role(slots + n, limit, text)) return SOUND;
        }
        u8 *stop = with_text ? spell(with_text->value, limit, text)
                             : (u8 *)memcpy(text, run->fixed.at, run->fixed.size) + run->fixed.size;
        if (!stop || stop == text) return SOUND;
        run->position += size;
        while (read + 1 < run->reads && (u64)run->read_ends[read] < run->position - run->spare) read++;
        if (!push(&run->times, run->read_times[read]) || !push(&run->sizes, stop - text)) return NO_MEMORY;
        run->text.size += stop - text;
        pattern->values = u->at;
        u->at = next - u->frames.at;
    }
    return SOUND;
}
