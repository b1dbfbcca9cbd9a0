/* Loops over texts. base/texts.py describes each, and what stands in for it. */

#include "common.h"

/* One chunk of a column. `present` is a bitmap that starts at bit `first`, or NULL if all are. */
typedef struct {
    const View *views;
    const uint8_t *const *buffers, *present;
    int64_t first, rows;
} Texts;

static inline const uint8_t *bytes_of(Texts texts, int64_t row) {
    const View *view = texts.views + row;
    return view->size <= INLINE ? (const uint8_t *)view + 4
                                : texts.buffers[view->buffer] + view->offset;
}

static inline bool is_present(Texts texts, int64_t row) {
    uint64_t bit = texts.first + row;
    return !texts.present || texts.present[bit / 8] >> bit % 8 & 1;
}

/* A view that needs no chunk: `rest` is the end of a short text, or the address of a long one. */
typedef struct {
    union { uint64_t head; uint32_t size; };
    uint64_t rest;
} Word;

static inline Word word_at(Texts texts, int64_t row) {
    const View *view = texts.views + row;
    if (!is_present(texts, row)) return (Word){0};
    if (view->size <= INLINE) return (Word){{eight_at(view)}, eight_at(&view->buffer)};
    return (Word){{eight_at(view)}, (uintptr_t)bytes_of(texts, row)};
}

static inline uint64_t stirred(uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9E3779B97F4A7C15;
    return state ^ state >> 32;
}

/* This hash only picks a place in a table, so no result depends on it. */
static inline uint64_t hash_of(Word word) {
    uint64_t state = stirred(0, word.head);
    if (word.size <= INLINE) return stirred(stirred(state, word.rest), 0);
    const uint8_t *at = (const uint8_t *)(uintptr_t)word.rest, *last = at + word.size - 8;
    for (; at < last; at += 8) state = stirred(state, eight_at(at));
    return stirred(stirred(state, eight_at(last)), 0);
}

static inline bool are_same(Word a, Word b) {
    if (a.head != b.head) return false;
    if (a.rest == b.rest) return true;
    return a.size > INLINE && !memcmp((void *)(uintptr_t)a.rest, (void *)(uintptr_t)b.rest, a.size);
}

/* `cells` has `size` of them, a power of two. Each holds one more than a word's number, or 0 if it
 * is free. `firsts` has the row in which each word came first, among the `rows` added so far. */
typedef struct {
    Word *words;
    uint32_t *firsts, *cells;
    int64_t size, count, rows;
} Table;

void fill_cells(const Table *table) {
    for (int64_t word = 0; word < table->count; word++) {
        uint64_t at = hash_of(table->words[word]);
        while (table->cells[at &= table->size - 1]) at++;
        table->cells[at] = word + 1;
    }
}

/* Number the rows from `row` on, and return where it stopped. A null, or a word that it may not
 * add, gets -1. It stops once the table holds `most` words, and may add STEP more than that. */
int64_t number_texts(const Texts *chunk, int64_t row, Table *given, bool may_add, int64_t most,
                     int64_t *numbers) {
    enum { STEP = 64, CACHED = 1 << 14 }; /* So many words fit the processor's cache. */
    const Texts texts = *chunk;
    Table table = *given;
    const uint64_t mask = table.size - 1;
    for (; row < texts.rows && !(may_add && table.count >= most); row += STEP) {
        int64_t size = texts.rows - row < STEP ? texts.rows - row : STEP;
        Word words[STEP];
        uint64_t places[STEP];
        for (int64_t n = 0; n < size; n++)
            places[n] = hash_of(words[n] = word_at(texts, row + n)) & mask;
        if (table.count > CACHED) { /* Loads from a large table are slow, so they start together. */
            for (int64_t n = 0; n < size; n++) __builtin_prefetch(table.cells + places[n]);
            for (int64_t n = 0; n < size; n++)
                __builtin_prefetch(table.words + table.cells[places[n]] - 1);
        }
        for (int64_t n = 0; n < size; n++) {
            uint64_t at = places[n];
            int64_t cell = 0;
            if (is_present(texts, row + n)) {
                while ((cell = table.cells[at]) && !are_same(table.words[cell - 1], words[n]))
                    at = (at + 1) & mask;
                if (!cell && may_add) {
                    table.words[table.count] = words[n];
                    table.firsts[table.count] = table.rows + row + n;
                    cell = table.cells[at] = ++table.count;
                }
            }
            numbers[row + n] = cell - 1;
        }
    }
    if (may_add) given->count = table.count;
    return row;
}

/* A text's row, and eight of its bytes as a number that sorts as they do. */
typedef struct {
    uint64_t head, row;
} Headed;

static inline bool is_before(Texts texts, Headed a, Headed b) {
    if (a.head != b.head) return a.head < b.head;
    uint32_t one = texts.views[a.row].size, other = texts.views[b.row].size;
    int sign = memcmp(bytes_of(texts, a.row), bytes_of(texts, b.row), one < other ? one : other);
    return sign ? sign < 0 : one < other;
}

/* Halves that are in order need no merge, so a few sorted runs take linear time. */
static void merge_sort(Texts texts, Headed *items, int64_t count, Headed *room) {
    if (count < 2) return;
    int64_t half = count / 2, left = 0, right = half;
    merge_sort(texts, items, half, room);
    merge_sort(texts, items + half, count - half, room);
    if (!is_before(texts, items[half], items[half - 1])) return;
    memcpy(room, items, half * sizeof *room);
    Headed *into = items;
    while (left < half && right < count) {
        bool is_right = is_before(texts, items[right], room[left]);
        *into++ = *(is_right ? items + right : room + left);
        right += is_right, left += !is_right;
    }
    memcpy(into, room + left, (half - left) * sizeof *room);
}

/* `room` holds one and a half items a row. Heads skip the start that all the texts share. */
void order_texts(const Texts *chunk, Headed *room) {
    const Texts texts = *chunk;
    const View *views = texts.views;
    int64_t rows = texts.rows;
    uint32_t shared = rows ? views->size : 0;
    for (int64_t row = 1; row < rows && shared; row++) {
        const uint8_t *first = bytes_of(texts, 0), *own = bytes_of(texts, row);
        uint32_t at = 0;
        while (at < shared && at < views[row].size && own[at] == first[at]) at++;
        shared = at;
    }
    for (int64_t row = 0; row < rows; row++) {
        const uint8_t *own = bytes_of(texts, row);
        uint64_t head = 0;
        for (uint32_t at = shared; at < shared + 8; at++)
            head = head << 8 | (at < views[row].size ? own[at] : 0);
        room[row] = (Headed){head, row};
    }
    merge_sort(texts, room, rows, room + rows);
}

static inline uint32_t rotated(uint32_t word, int bits) { return word << bits | word >> (32 - bits); }
static inline uint32_t scrambled(uint32_t word) { return rotated(word * 0xCC9E2D51, 15) * 0x1B873593; }

void murmur_texts(const Texts *chunk, uint32_t *hashes) {
    const Texts texts = *chunk;
    for (int64_t row = 0; row < texts.rows; row++) {
        bool is_text = is_present(texts, row); /* A null is hashed as the empty text. */
        const uint8_t *at = is_text ? bytes_of(texts, row) : NULL;
        uint32_t size = is_text ? texts.views[row].size : 0, hash = 0, tail = 0;
        for (uint32_t left = size / 4; left--; at += 4) {
            uint32_t word = at[0] | at[1] << 8 | at[2] << 16 | (uint32_t)at[3] << 24;
            hash = rotated(hash ^ scrambled(word), 13) * 5 + 0xE6546B64;
        }
        for (uint32_t left = size % 4; left--;) tail = tail << 8 | at[left];
        hash ^= scrambled(tail) ^ size;
        hash = (hash ^ hash >> 16) * 0x85EBCA6B;
        hash = (hash ^ hash >> 13) * 0xC2B2AE35;
        hashes[row] = hash ^ hash >> 16;
    }
}
