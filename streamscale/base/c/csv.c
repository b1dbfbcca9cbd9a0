/* Loops that check and read plain CSV text. io/csv/plain.py describes them. */

#include "common.h"

/* The kinds of cell that a CSV column may hold, as in plain.py. */
enum { WHOLE = 1, POINT = 2, TEXT = 4, MARKER = 8, EMPTY = 16 };

static inline bool is_digit(uint8_t c) { return (uint8_t)(c - '0') < 10; }
static inline bool is_graphic(uint8_t c) { return c > ' ' && c < 127; }

static const uint64_t ONES = 0x0101010101010101;

/* Return the next eight bytes, with the first one lowest. Digits become the values 0 to 9. */
static inline uint64_t next_eight(const uint8_t *at, const uint8_t *end) {
    uint64_t word = 0;
    if (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && end - at >= 8) word = eight_at(at);
    else for (int place = end - at < 8 ? end - at : 8; place--;) word = word << 8 | at[place];
    return word ^ '0' * ONES;
}

static inline int leading_digits(uint64_t word) {
    uint64_t others = ((word + 118 * ONES) | word) & 128 * ONES;
    return others ? __builtin_ctzll(others) / 8 : 8;
}

static inline const uint8_t *past_digits(const uint8_t *at, const uint8_t *end) {
    int count;
    while ((count = leading_digits(next_eight(at, end))) == 8) at += 8;
    return at + count;
}

/* These two return the end of what they read, or NULL if the column may not hold it. */
static inline const uint8_t *past_number(const uint8_t *at, const uint8_t *end, uint8_t kinds) {
    const uint8_t *first = at + (*at == '-'), *last = past_digits(first, end);
    int64_t digits = last - first;
    bool has_point = *last == '.';
    if (!digits) return kinds & MARKER && at[0] == 'N' && at[1] == 'A' ? at + 2 : NULL;
    if (!has_point && (*last | 32) != 'e') {
        bool is_whole = digits <= 18 && (digits == 1 || *first != '0');
        return (kinds & WHOLE && is_whole) || (kinds & POINT && digits <= 9) ? last : NULL;
    }
    if (!(kinds & POINT) || (has_point ? !is_digit(last[1]) : digits > 9)) return NULL;
    if (has_point) last = past_digits(last + 1, end);
    if ((*last | 32) != 'e') return last;
    bool has_sign = last[1] == '-' || last[1] == '+';
    last += 1 + has_sign;
    return (has_sign || has_point) && is_digit(*last) ? past_digits(last, end) : NULL;
}

static inline const uint8_t *past_text(const uint8_t *at, const uint8_t *end, uint8_t separator,
                                       bool is_quoted, int64_t *breaks) {
    const uint8_t *first = at;
    bool is_wordy = false;
    for (; at < end; at++) {
        uint8_t c = *at, lower = c | 32;
        if (c == '"') {
            if (!is_quoted || at[1] != '"') break;
            at++;
        } else if (!is_quoted && (c == separator || c == '\n' || c == '\r')) {
            break;
        }
        *breaks += c == '\n';
        is_wordy |= ((uint8_t)(lower - 'a') < 26 && lower != 'e') || (is_digit(c) && at[1] == '-');
    }
    return at < end && is_wordy && is_graphic(*first) && is_graphic(at[-1]) ? at : NULL;
}

/* Return where the next cell starts, if this one ends `at` as it should. */
static inline const uint8_t *past_cell(const uint8_t *at, bool is_quoted, bool is_last,
                                       uint8_t separator) {
    if (!at || (is_quoted && *at++ != '"')) return NULL;
    at += is_last && *at == '\r';
    return *at == (is_last ? '\n' : separator) ? at + 1 : NULL;
}

int64_t plain_rows(const uint8_t *at, int64_t size, const uint8_t *kinds, int64_t width,
                   int separator, int64_t *breaks) {
    const uint8_t *end = at + size;
    int64_t rows = 0;
    if (!size || end[-1] != '\n') return 0; /* That line end stops every search. */
    for (; at < end; rows++) {
        for (int64_t column = 0; column < width; column++) {
            bool is_quoted = *at == '"';
            at += is_quoted;
            bool is_empty = is_quoted ? *at == '"' && at[1] != '"'
                                      : *at == separator || *at == '\n' || *at == '\r';
            if (is_empty && !(kinds[column] & EMPTY)) return 0;
            if (!is_empty) {
                at = kinds[column] & TEXT ? past_text(at, end, separator, is_quoted, breaks)
                                          : past_number(at, end, kinds[column]);
            }
            if (!(at = past_cell(at, is_quoted, column == width - 1, separator))) return 0;
        }
    }
    return rows;
}

/* Append a run of digits to a number. Return their end, or NULL if it outgrows 64 bits. */
static inline const uint8_t *add_digits(const uint8_t *at, const uint8_t *end, uint64_t *number) {
    static const uint64_t TENS[] = {1, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8};
    for (;; at += 8) {
        uint64_t word = next_eight(at, end);
        int count = leading_digits(word), half = 32 - 4 * count;
        /* The digits move to the top, and neighbours are joined in twos, fours and eights. */
        word = word << half << half;
        word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FF;
        word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFF;
        word = (word * 10000 + (word >> 32)) & 0xFFFFFFFF;
        if (__builtin_mul_overflow(*number, TENS[count], number)) return NULL;
        if (__builtin_add_overflow(*number, word, number)) return NULL;
        if (count < 8) return at + count;
    }
}

enum { MOST_PLACES = 27 }; /* Five to this power still fits 64 bits. */

/* Return the double nearest to digits / 10^places. Only the fives in that power need a division.
 * Its quotient has 62 or 63 bits, and any remainder sets the last, so it is rounded only once. */
static inline double nearest(uint64_t digits, int places, const uint64_t *fives) {
    if (!digits) return 0;
    int up = __builtin_clzll(digits), down = __builtin_clzll(fives[places]);
    unsigned __int128 dividend = (unsigned __int128)(digits << up) << 62;
    uint64_t divisor = fives[places] << down, quotient = dividend / divisor;
    quotient |= quotient * divisor != (uint64_t)dividend;
    union { uint64_t bits; double value; } twos = {(1023ULL + down - up - 62 - places) << 52};
    return (int64_t)quotient * twos.value;
}

/* These three store a cell and return its end, or NULL for one that they leave to Polars. */
static inline const uint8_t *read_whole(const uint8_t *at, const uint8_t *end, int64_t *value) {
    uint64_t digits = 0;
    const uint8_t *first = at + (*at == '-'), *last = add_digits(first, end, &digits);
    if (!last || last == first || digits > INT64_MAX) return NULL;
    *value = first > at ? -digits : digits;
    return last;
}

static inline const uint8_t *read_float(const uint8_t *at, const uint8_t *end,
                                        const uint64_t *fives, double *value) {
    uint64_t digits = 0;
    int64_t places = 0, exponent;
    const uint8_t *first = at + (*at == '-'), *last = add_digits(first, end, &digits);
    if (!last || last == first) return NULL;
    if (*last == '.') {
        const uint8_t *fraction = last + 1;
        if (!(last = add_digits(fraction, end, &digits))) return NULL;
        places = last - fraction;
    }
    if ((*last | 32) == 'e') {
        bool has_plus = last[1] == '+' && is_digit(last[2]);
        last = read_whole(last + 1 + has_plus, end, &exponent);
        if (!last || llabs(exponent) > MOST_PLACES) return NULL;
        for (places -= exponent; places < 0; places++)
            if (__builtin_mul_overflow(digits, 10, &digits)) return NULL;
    }
    if (places > MOST_PLACES) return NULL;
    *value = copysign(nearest(digits, places, fives), 0.5 - (first > at));
    return last;
}

/* With no `view`, the cell is passed over, and may then hold quotes, which a view cannot undouble. */
static inline const uint8_t *read_text(const uint8_t *at, const uint8_t *start, const uint8_t *end,
                                       uint8_t separator, bool is_quoted, View *view) {
    const uint8_t *last = at;
    if (is_quoted) {
        while ((last = memchr(last, '"', end - last)) && last[1] == '"' && !view) last += 2;
    } else {
        while (*last != separator && *last != '\n' && *last != '\r') last++;
    }
    if (last && view) {
        *view = (View){.size = last - at};
        if (view->size > INLINE) view->offset = at - start;
        memcpy((uint8_t *)view + 4, at, view->size > INLINE ? 4 : view->size);
    }
    return last;
}

/* Each column is WHOLE, POINT or TEXT, or else 0 if it is not wanted. `present` has a bitmap for
 * each, which starts at zero. */
bool read_rows(const uint8_t *start, int64_t size, const uint8_t *kinds, int64_t width,
               int separator, int64_t rows, void *const *values, uint8_t *const *present) {
    const uint8_t *at = start, *end = start + size;
    if (!size || size > INT32_MAX || end[-1] != '\n') return false;
    uint64_t fives[MOST_PLACES + 1] = {1};
    for (int power = 1; power <= MOST_PLACES; power++) fives[power] = 5 * fives[power - 1];
    for (int64_t row = 0; row < rows; row++) {
        if (at == end) return false;
        for (int64_t column = 0; column < width; column++) {
            bool is_quoted = *at == '"', is_gap = false, is_last = column == width - 1;
            at += is_quoted;
            if (kinds[column] & (WHOLE | POINT)) {
                void *value = (int64_t *)values[column] + row;
                if ((is_gap = !is_digit(*at) && *at != '-')) {
                    memset(value, 0, 8);
                    at += 2 * (at[0] == 'N' && at[1] == 'A');
                } else {
                    at = kinds[column] == WHOLE ? read_whole(at, end, value)
                                                : read_float(at, end, fives, value);
                }
            } else {
                View *view = kinds[column] ? (View *)values[column] + row : NULL;
                at = read_text(at, start, end, separator, is_quoted, view);
            }
            if (!(at = past_cell(at, is_quoted, is_last, separator))) return false;
            if (kinds[column]) present[column][row / 8] |= !is_gap << row % 8;
        }
    }
    return at == end;
}
