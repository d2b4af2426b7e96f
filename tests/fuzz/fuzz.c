/* libFuzzer targets. TARGET chooses one, and MODELS names a folder of compiled tables: 0, 1, and so on. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "count.h"
#include "fold.h"

enum { MOST = 16 };
static Bytes stored[MOST];
static Model models[MOST];
static Memory memories[MOST], empty;
static size_t model_count;

static void load_models(void) {
    char path[4096];
    for (FILE *file;
         snprintf(path, sizeof path, "%s/%zu", getenv("MODELS"), model_count), (file = fopen(path, "rb"));) {
        fseek(file, 0, SEEK_END);
        size_t size = ftell(file);
        u8 *bytes = malloc(size);
        rewind(file);
        assert(model_count < MOST && fread(bytes, 1, size, file) == size);
        assert(model_open(models + model_count, stored[model_count] = (Bytes){bytes, size}));
        fclose(file);
        model_count++;
    }
    assert(model_count);
}

/* Keep the characters that are valid UTF-8, as a Python string's are, in memory of exactly their size. */
static Bytes valid(const u8 *data, size_t size) {
    u8 *out = malloc(size + 1), *end = out;
    for (size_t at = 0; at < size; at++) {
        u8 padded[4] = {0}, again[4];
        memcpy(padded, data + at, size - at < 4 ? size - at : 4);
        Point c = point_at(padded);
        if (c.point >= 0x110000 || c.point >> 11 == 0x1B || put_point(again, c.point) != again + c.size ||
            memcmp(again, padded, c.size))
            continue;
        end = put_point(end, c.point);
        at += c.size - 1;
    }
    size = end - out;
    return (Bytes){realloc(out, size ? size : 1), size};
}

/* Neither the vector path nor what was counted before changes a count. */
static void kernel(const u8 *data, size_t size) {
    size_t which = data[0] / 2 % model_count;
    Bytes text = valid(data + 1, size - 1);
    Buffer prints = {0};
    int64_t count = count_tokens(models + which, memories + which, text, data[0] & 1, true, &prints);
    assert(prints.size == count * sizeof(u32));
    free(prints.at);
    assert(count >= 0 && (size_t)count <= 3 * text.size);
    if (size % 16 == 0) memset(&empty, 0, sizeof empty);
    assert(count ==
           count_tokens(models + which, size % 16 ? memories + which : &empty, text, data[0] & 1, false, NULL));
    free((void *)text.at);
}

/* Change some bytes of good tables, half of them near the start. If they still open, count with them. */
static void loader(const u8 *data, size_t size) {
    Bytes good = stored[data[0] % model_count];
    size_t changes = data[0] / 16, at = 1, length = good.size - (data[0] == 255 ? size * 8 % good.size : 0);
    u8 *bytes = memcpy(malloc(length), good.at, length);
    for (; changes-- && at + 5 <= size && length; at += 5) {
        u32 place;
        memcpy(&place, data + at, 4);
        bytes[(place & 1 ? place / 2 % 80 : place / 2) % length] = data[at + 4];
    }
    Model model;
    if (model_open(&model, (Bytes){bytes, length})) {
        Bytes text = valid(data + at, size - at);
        Buffer prints = {0};
        assert(count_tokens(&model, &empty, text, size & 1, true, &prints) >= 0);
        free((void *)text.at), free(prints.at);
    }
    free(bytes);
}

/* The first byte chooses the cuts. Unfolding gives back the bytes, the cuts and the times. */
static void fold(const u8 *data, size_t size) {
    Fold folding = {0};
    Buffer times = {0}, ends = {0}, found_times = {0}, found_ends = {0}, ending = {0}, out = {0};
    u64 random = data[0];
    for (u64 at = 1, end; at < size; at = end) {
        random = random * 6364136223846793005u + 1442695040888963407u;
        size_t length = data[0] ? (random >> 33) % (data[0] + 1u) : size;
        length = length < size - at ? length : size - at;
        u8 *read = memcpy(malloc(length + !length), data + at, length);
        end = at + length;
        assert(fold_feed(&folding, (Bytes){read, length}, random));
        assert(append(&times, &random, 8) && append(&ends, &(u64){end - 1}, 8));
        free(read);
    }
    assert(fold_ending(&folding, &ending) && append(&folding.frames, ending.at, ending.size));
    Unfold unfold = {.frames = {folding.frames.at, folding.frames.size}};
    if (size > 1) {
        assert(!unfold_reads((Bytes){folding.reads.at, folding.reads.size}, &found_times, &found_ends));
        assert(found_times.size == times.size && !memcmp(found_times.at, times.at, times.size));
        assert(!memcmp(found_ends.at, ends.at, ends.size));
        assert(!unfold_frames(&unfold, SIZE_MAX, &out) && out.size == size - 1 && !memcmp(out.at, data + 1, out.size));
    }
    fold_free(&folding), pattern_free(&unfold.pattern);
    free(times.at), free(ends.at), free(found_times.at), free(found_ends.at), free(ending.at), free(out.at);
}

/* Any bytes are read as folded frames, with runs and without. A run's text is valid UTF-8 and adds up, and both ways
   come to the same frames at the same places. */
static void unfold(const u8 *data, size_t size) {
    Unfold fast = {.frames = {data + 1, size - 1}}, slow = fast;
    Buffer out = {0}, times = {0}, ends = {0};
    int64_t reads[3] = {10, 100, 1000};
    u64 position = 0, slow_position = 0;
    unfold_reads(fast.frames, &times, &ends);
    for (bool clear; out.size = 0, !unfold_frames(&fast, 1, &out) && out.size && !unfold_roles(&fast, &clear);) {
        Run run = {data[0] % 4, {(const u8 *)"a", 1},           data[0] / 4 % 2, reads, reads,
                   3,           .position = position + out.size};
        Outcome outcome = clear ? unfold_run(&fast, &run) : SOUND;
        Bytes text = valid(run.text.at, run.text.size);
        u64 total = 0;
        for (size_t at = 0; at < run.sizes.size; at += 8) total += load64(run.sizes.at + at);
        assert(total == run.text.size && text.size == total && run.times.size == run.sizes.size);
        free((void *)text.at), free(run.text.at), free(run.times.at), free(run.sizes.at);
        if (outcome) break;
        for (position = run.position; slow_position < position; slow_position += out.size)
            assert((out.size = 0, !unfold_frames(&slow, 1, &out) && out.size));
        assert(settle(&fast.pattern, fast.frames) && slow_position == position);
        assert(out.size == fast.pattern.frame.size && !memcmp(out.at, fast.pattern.frame.at, out.size));
    }
    pattern_free(&fast.pattern), pattern_free(&slow.pattern), free(out.at), free(times.at), free(ends.at);
}

int LLVMFuzzerTestOneInput(const u8 *data, size_t size) {
    static void (*target)(const u8 *, size_t);
    if (!target) {
        const char *name = getenv("TARGET");
        target = !strcmp(name, "kernel")   ? kernel
                 : !strcmp(name, "loader") ? loader
                 : !strcmp(name, "fold")   ? fold
                                           : unfold;
        load_models();
    }
    if (size) target(data, size);
    return 0;
}
