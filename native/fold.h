/* A stream, folded: each frame is stored as what differs from the frame before it. docs/reference/run-format.md has
   the format. It holds any bytes exactly, and is small for JSON that repeats itself but for a few values. */
#ifndef FOLD_H
#define FOLD_H

#include "model.h"

enum { NUMBER_BYTES = 10 }; /* the most that one number takes */

/* What a slot may hold while the frames around it stay the same JSON. */
typedef enum { FIXED, STRING, COUNT, REAL, REALS, UNCLEAR } Role;

/* A place in a frame where the next frame may differ. */
typedef struct {
    size_t start, size;
    size_t tail; /* the writer's: the bytes from its end to the next quote */
    Bytes value; /* of a later frame */
    bool varies; /* the reader's: among the frames that have these slots */
    Role role;
} Slot;

/* A frame and its slots. Later frames that differ only there are not put together until `settle`. */
typedef struct {
    Buffer frame, spare, slots;
    size_t values; /* where the latest frame's values are stored, or 0 if `frame` is that frame */
} Pattern;

INLINE Slot *first_slot(const Pattern *pattern) { return (Slot *)pattern->slots.at; }
INLINE size_t slot_count(const Pattern *pattern) { return pattern->slots.size / sizeof(Slot); }

/* Return what follows a number, or NULL. */
INLINE const u8 *get_number(const u8 *p, const u8 *end, u64 *number) {
    u64 found = 0;
    for (int shift = 0; p < end && shift < 64; shift += 7) {
        u8 byte = *p++;
        found |= (u64)(byte & 127) << shift;
        if (byte < 128) return *number = found, p;
    }
    return NULL;
}

/* Put one frame's values into the slots' `value`. Return what follows them, or NULL. */
INLINE const u8 *get_values(Pattern *pattern, const u8 *p, const u8 *end) {
    Slot *slots = first_slot(pattern);
    for (size_t n = 0, count = slot_count(pattern); n < count; n++) {
        u64 size;
        if (!(p = get_number(p, end, &size)) || --size > (size_t)(end - p)) return NULL;
        slots[n].value = (Bytes){p, size};
        p += size;
    }
    return p;
}

/* All that return a bool return false without memory. */
bool settle(Pattern *pattern, Bytes frames);
void pattern_free(Pattern *pattern);

/* Zeros are an empty one. */
typedef struct {
    Buffer reads, frames;
    Buffer pending; /* the start of a frame that has not ended */
    Pattern pattern;
    u64 last_time, last_size, size;
    bool is_lines; /* the stream began with a brace */
} Fold;

bool fold_feed(Fold *fold, Bytes read, int64_t time);
/* Write what must follow `frames` if the stream ends here. */
bool fold_ending(Fold *fold, Buffer *out);
void fold_free(Fold *fold);

/* Zeros but for `frames` are one at its start. */
typedef struct {
    Bytes frames;
    size_t at;
    Pattern pattern;
    bool surveyed; /* the slots' `varies` are known */
} Unfold;

typedef enum { SOUND, DAMAGED, NO_MEMORY } Outcome;

/* Fill two empty buffers with an int64 for each read: its time, and how many bytes had come with it. */
Outcome unfold_reads(Bytes reads, Buffer *times, Buffer *ends);
/* Add whole frames, until there are `least` bytes or no more frames. */
Outcome unfold_frames(Unfold *unfold, size_t least, Buffer *out);
/* Give the slots their roles, for the frames that follow the last one read. `*clear` tells whether any follow, and
   differ from it only in whole JSON values. */
Outcome unfold_roles(Unfold *unfold, bool *clear);

typedef struct {
    size_t slot;  /* which of the slots that are not FIXED has the text */
    Bytes fixed;  /* the text of every frame, if none does */
    size_t spare; /* a frame has come without this many of its last bytes */
    const int64_t *read_times, *read_ends;
    size_t reads;
    u64 position;              /* in the stream */
    Buffer text, times, sizes; /* UTF-8; and an int64 for each frame, of its time and of its text's bytes */
} Run;

/* Take frames while each has some text, and every slot keeps to the role that `unfold_roles` gave it. */
Outcome unfold_run(Unfold *unfold, Run *run);

#endif
