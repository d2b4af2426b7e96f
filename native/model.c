/* Open a compiled model. Whatever its bytes are, counting with it stays inside them. */
#include "model.h"

#include <stdlib.h>

enum { SETTINGS = 8 };
enum { BLOCKS, CLASSES, BYTE_SYMBOLS, BYTE_PAIRS, BRIDGES, DECOMPOSED, MERGES, WORDS, UNICODE, TRIE, SECTIONS };

bool reserve(Buffer *b, size_t more) {
    if (b->at && b->room - b->size >= more) return true;
    size_t room = b->size + b->size / 2 + more + 256;
    u8 *grown = realloc(b->at, room);
    if (grown) b->at = grown, b->room = room;
    return grown;
}

/* The settings, each section's size, and the sections, each padded to eight bytes. All are u32. */
static bool find_sections(Bytes stored, u32 *settings, Bytes *sections) {
    u32 sizes[SECTIONS];
    size_t at = SETTINGS * 4 + sizeof sizes;
    if (stored.size < at || (uintptr_t)stored.at % 8 || stored.size % 8) return false;
    memcpy(settings, stored.at, SETTINGS * 4);
    memcpy(sizes, stored.at + SETTINGS * 4, sizeof sizes);
    for (int n = 0; n < SECTIONS; n++) {
        if (sizes[n] > stored.size - at) return false;
        sections[n] = (Bytes){stored.at + at, sizes[n]};
        at += ((size_t)sizes[n] + 7) / 8 * 8;
    }
    return at == stored.size;
}

static bool all_below(const u32 *values, size_t count, u32 limit) {
    bool below = true;
    for (size_t n = 0; n < count; n++) below &= values[n] < limit;
    return below;
}

bool model_open(Model *m, Bytes stored) {
    u32 set[SETTINGS];
    Bytes part[SECTIONS];
    if (!find_sections(stored, set, part) || set[0] >= GRAMMARS || part[BLOCKS].size != 0x1100 * 2 ||
        part[BYTE_SYMBOLS].size != 256 * 4 || part[BYTE_PAIRS].size != 65536 * 4 ||
        part[BRIDGES].size != BRIDGE_BITS / 8)
        return false;
    *m = (Model){.grammar = set[0],
                 .digits = set[1],
                 .contractions = set[2],
                 .cut_digits = set[3],
                 .nfc = set[4],
                 .by_characters = set[5],
                 .whole_only = set[6]};
    m->blocks = (const u16 *)part[BLOCKS].at;
    m->classes = (const u16 *)part[CLASSES].at;
    m->byte_symbols = (const u32 *)part[BYTE_SYMBOLS].at;
    m->byte_pairs = (const u32 *)part[BYTE_PAIRS].at;
    m->bridges = part[BRIDGES].at;
    m->decomposed = (const u32 *)part[DECOMPOSED].at;
    m->decomposed_size = part[DECOMPOSED].size / 4;
    for (int n = 0; n < 0x1100; n++)
        if (m->blocks[n] >= part[CLASSES].size / 512) return false;
    if (!all_below(m->byte_symbols, 256, NONE + 1) || !all_below(m->byte_pairs, 65536, NONE + 1) ||
        !all_below(m->decomposed, m->decomposed_size, 0x110000) || !table_open(&m->merges, part[MERGES], 1) ||
        !table_open(&m->words, part[WORDS], 2) || !table_open(&m->unicode, part[UNICODE], 1) ||
        !table_open(&m->trie, part[TRIE], 1))
        return false;
    memcpy(m->ascii, m->classes + m->blocks[0] * 256, sizeof m->ascii);
    m->usual_ascii = m->contractions && (m->digits == 1 || m->digits == 3) && !(m->ascii['/'] & TAIL);
    for (u32 root = 0; root < 2; root++)
        for (u32 byte = 0; byte < 256; byte++)
            m->start_count[root] += m->starts[root][byte] =
                (byte & 0xC0) != 0x80 && look_up(&m->trie, root, byte) != NONE;
    return true;
}
