/* libFuzzer targets. TARGET chooses one, and MODELS names a folder of compiled tables: 0, 1, and so on. */
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "count.h"
#include "frames.h"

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
    int64_t count = count_tokens(models + which, memories + which, text, data[0] & 1, true);
    assert(count >= 0 && (size_t)count <= 3 * text.size);
    if (size % 16 == 0) memset(&empty, 0, sizeof empty);
    assert(count == count_tokens(models + which, size % 16 ? memories + which : &empty, text, data[0] & 1, false));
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
        assert(count_tokens(&model, &empty, text, size & 1, true) >= 0);
        free((void *)text.at);
    }
    free(bytes);
}

/* The first line is the model event. What comes out is valid UTF-8, within the reads, and adds up. */
static void scanner(const u8 *data, size_t size) {
    static const char loose[] = "\"id\"created\"completion_tokens\"";
    const u8 *line = memchr(data, '\n', size);
    if (!line) return;
    int64_t ends[3] = {size / 3, size / 2, size}, times[3] = {1, 2, 3}, total = 0;
    Run run;
    assert(scan_frames((Wire){{data, size}, ends, times, 3}, 0, line + 1 - data, (Bytes){(const u8 *)"content", 7},
                       (Bytes){(const u8 *)loose, sizeof loose - 1}, &run));
    assert(run.last < run.stop && run.stop <= size && run.times.size == run.sizes.size);
    for (size_t at = 0; at < run.sizes.size; at += 8) total += load64(run.sizes.at + at);
    Bytes text = valid(run.text.at, run.text.size);
    assert((size_t)total == run.text.size && text.size == run.text.size);
    free((void *)text.at), free(run.text.at), free(run.times.at), free(run.sizes.at);
}

int LLVMFuzzerTestOneInput(const u8 *data, size_t size) {
    static void (*target)(const u8 *, size_t);
    if (!target) {
        const char *name = getenv("TARGET");
        target = !strcmp(name, "kernel") ? kernel : !strcmp(name, "loader") ? loader : scanner;
        load_models();
    }
    if (size) target(data, size);
    return 0;
}
