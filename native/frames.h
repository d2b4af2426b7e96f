/* Read the events of a stream that repeat an earlier one, but for its text and a few fields that do not matter. */
#ifndef FRAMES_H
#define FRAMES_H

#include "model.h"

typedef struct {
    Bytes data;          /* every read, joined */
    const int64_t *ends; /* where each read ends, and when it came */
    const int64_t *times;
    size_t reads;
} Wire;

typedef struct {
    size_t last, stop; /* where the last event that was read starts, and where it ends */
    Buffer text;       /* UTF-8 */
    Buffer times;      /* an int64 for each event */
    Buffer sizes;      /* an int64 for each event: the bytes of its text */
} Run;

/* The event from `start` to `stop` holds valid JSON. `key` names its text, and `loose` is the names, each between
   quotes, whose strings and numbers may vary. Returns false without memory. */
bool scan_frames(Wire wire, size_t start, size_t stop, Bytes key, Bytes loose, Run *run);

#endif
