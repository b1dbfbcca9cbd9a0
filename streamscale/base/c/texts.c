/* Loops over texts. base/loops.py describes each, and what stands in for it. */

#include "common.h"

typedef struct {
    const View *views;
    const uint8_t *const *buffers;
} Texts;

static inline const uint8_t *bytes_of(Texts texts, int64_t row) {
    const View *view = texts.views + row;
    return view->size <= INLINE ? (const uint8_t *)view + 4
                                : texts.buffers[view->buffer] + view->offset;
}

static inline uint64_t stirred(uint64_t state, uint64_t word) {
    state = (state ^ word) * 0x9E3779B97F4A7C15;
    return state ^ state >> 32;
}

/* This hash only picks a place in a table, so no result depends on it. */
static inline uint64_t hash_of(Texts texts, int64_t row) {
    const View *view = texts.views + row;
    uint64_t state = stirred(0, eight_at(view));
    if (view->size <= INLINE) return stirred(stirred(state, eight_at(&view->buffer)), 0);
    const uint8_t *at = bytes_of(texts, row), *last = at + view->size - 8;
    for (; at < last; at += 8) state = stirred(state, eight_at(at));
    return stirred(stirred(state, eight_at(last)), 0);
}

static inline bool are_same(Texts words, int64_t word, Texts texts, int64_t row) {
    const View *a = words.views + word, *b = texts.views + row;
    if (eight_at(a) != eight_at(b)) return false;
    if (a->size <= INLINE) return eight_at(&a->buffer) == eight_at(&b->buffer);
    return !memcmp(bytes_of(words, word), bytes_of(texts, row), a->size);
}

/* The table starts small, to stay in the cache, and is never more than a quarter full. It holds one
 * more than each word's number, so that 0 is free. `found` has room for a view of each word. */
int64_t number_texts(const View *views, int64_t rows, const uint8_t *const *buffers,
                     int64_t *numbers, uint32_t *firsts, View *found) {
    Texts texts = {views, buffers}, words = {found, buffers};
    uint32_t *table = NULL;
    int64_t count = 0, size = 0;
    for (int64_t row = 0; row < rows; row++) {
        if (4 * count >= size) {
            free(table);
            size = size ? size * (size < 1 << 20 ? 4 : 2) : 1 << 12;
            if (!(table = calloc(size, sizeof *table))) return -1;
            for (int64_t word = 0; word < count; word++) {
                uint64_t at = hash_of(words, word);
                while (table[at &= size - 1]) at++;
                table[at] = word + 1;
            }
        }
        uint64_t at = hash_of(texts, row);
        while (table[at &= size - 1] && !are_same(words, table[at] - 1, texts, row)) at++;
        if (!table[at]) firsts[count] = row, found[count] = views[row], table[at] = ++count;
        numbers[row] = table[at] - 1;
    }
    free(table);
    return count;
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
void order_texts(const View *views, int64_t rows, const uint8_t *const *buffers, Headed *room) {
    Texts texts = {views, buffers};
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

void murmur_texts(const View *views, int64_t rows, const uint8_t *const *buffers, uint32_t *hashes) {
    for (int64_t row = 0; row < rows; row++) {
        const uint8_t *at = bytes_of((Texts){views, buffers}, row);
        uint32_t size = views[row].size, hash = 0, tail = 0;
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
