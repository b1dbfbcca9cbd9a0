/* The innermost loops. loops.py describes each one, and has a NumPy version of it.
 *
 * Both versions must give the same bits, so compile without fused multiply-adds or fast maths.
 */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

/* This compiles a second copy for AVX2, which the loader picks if the processor has it. */
#if defined(__x86_64__) && defined(__GLIBC__)
#define WIDE __attribute__((target_clones("avx2", "default")))
#else
#define WIDE
#endif

/* NumPy sums pairwise: it halves an array down to LEAF values, which it deals onto LANES. */
enum { LEAF = 128, LANES = 8 };

typedef struct {
    double low, high, first, second;
} Spread;

static inline double lesser(double a, double b) { return a < b ? a : b; }
static inline double greater(double a, double b) { return a > b ? a : b; }

static inline double lanes_total(const double *x) {
    return ((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]));
}

WIDE static Spread sum_leaf(const double *values, int64_t count, double origin) {
    double low[LANES], high[LANES], first[LANES] = {0}, second[LANES] = {0};
    for (int lane = 0; lane < LANES; lane++) low[lane] = INFINITY, high[lane] = -INFINITY;
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES) {
#pragma GCC unroll 1 /* Or GCC unrolls the lanes, and then fails to see them as a vector. */
        for (int lane = 0; lane < LANES; lane++) {
            double value = values[at + lane], apart = value - origin;
            low[lane] = lesser(low[lane], value);
            high[lane] = greater(high[lane], value);
            first[lane] += apart;
            second[lane] += apart * apart;
        }
    }
    Spread found = {INFINITY, -INFINITY, lanes_total(first), lanes_total(second)};
    for (int lane = 0; lane < LANES; lane++) {
        found.low = lesser(found.low, low[lane]);
        found.high = greater(found.high, high[lane]);
    }
    for (; at < count; at++) {
        double apart = values[at] - origin;
        found.low = lesser(found.low, values[at]);
        found.high = greater(found.high, values[at]);
        found.first += apart;
        found.second += apart * apart;
    }
    return found;
}

/* These are in the order of `_KINDS` in loops.py. */
typedef enum { FLOAT64, FLOAT32, INT64, INT32 } Kind;

/* Return up to LEAF values as doubles. Those of another kind are copied into `room`. */
WIDE static const double *widened(const void *values, Kind kind, int64_t start, int64_t count,
                                  double *room) {
#define WIDEN(type) \
    for (int64_t at = 0; at < count; at++) room[at] = ((const type *)values)[start + at]; \
    return room
    switch (kind) {
        case FLOAT32: WIDEN(float);
        case INT64: WIDEN(int64_t);
        case INT32: WIDEN(int32_t);
        default: return (const double *)values + start;
    }
}

Spread sum_and_extremes(const void *values, int64_t count, Kind kind, int64_t start,
                        double origin) {
    double room[LEAF];
    if (count <= LEAF) return sum_leaf(widened(values, kind, start, count, room), count, origin);
    int64_t half = count / 2 / LANES * LANES;
    Spread a = sum_and_extremes(values, half, kind, start, origin);
    Spread b = sum_and_extremes(values, count - half, kind, start + half, origin);
    return (Spread){lesser(a.low, b.low), greater(a.high, b.high), a.first + b.first,
                    a.second + b.second};
}

/* Each comparison is false for NaN, which so passes through. */
WIDE void bound_and_scale(const void *values, int64_t count, Kind kind, double low, double high,
                          double center, double scale, void *scaled, Kind result) {
#define SCALE(type) \
    for (int64_t at = 0; at < size; at++) \
        ((type *)scaled)[start + at] = ((x[at] < low ? low : lesser(high, x[at])) - center) / scale
    double room[LEAF];
    for (int64_t start = 0; start < count; start += LEAF) {
        int64_t size = count - start < LEAF ? count - start : LEAF;
        const double *x = widened(values, kind, start, size, room);
        if (result == FLOAT32) SCALE(float);
        else SCALE(double);
    }
}

void sum_rows(const void *values, int64_t rows, int64_t width, Kind kind, const double *origins,
              Spread *found) {
    for (int64_t row = 0; row < rows; row++)
        found[row] = sum_and_extremes(values, width, kind, row * width, origins[row]);
}

/* `sums` has two numbers for each slot, and starts at zero. */
bool sum_slots(const double *values, int64_t count, const int64_t *slots, const double *origins,
               int64_t size, double *sums) {
    for (int64_t at = 0; at < count; at++) {
        int64_t slot = slots[at];
        if (slot < 0 || slot >= size) return false;
        double apart = values[at] - origins[slot];
        sums[2 * slot] += apart;
        sums[2 * slot + 1] += apart * apart;
    }
    return true;
}

/* Each slot has `tables` tables, 1 or 4. With four, a run of ties need not wait on one counter. */
void count_levels(const void *all, int64_t size, int64_t outer, int64_t slots, int64_t inner,
                  int64_t tables, int64_t *counts) {
#define COUNT(type) { \
    const int64_t levels = 1 << 8 * sizeof(type), step = tables > 1 ? levels : 0; \
    const type *values = all; \
    if (inner == 1) \
        for (; outer--; values += slots) \
            for (int64_t slot = 0; slot < slots; slot++) \
                counts[slot * tables * levels + values[slot]]++; \
    else \
        for (int64_t run = 0; run < outer * slots; run++, values += inner) { \
            int64_t at = 0, *own = counts + run % slots * tables * levels; \
            for (; at + 4 <= inner; at += 4) \
                for (int lane = 0; lane < 4; lane++) own[lane * step + values[at + lane]]++; \
            for (; at < inner; at++) own[values[at]]++; \
        } \
    }
    if (size == 1) COUNT(uint8_t) else COUNT(uint16_t)
}

typedef struct {
    int64_t below, inside;
} Sifted;

/* Few values lie inside, so each STEP values are first only counted, which needs no branch. */
WIDE Sifted sift(const void *all, int64_t count, Kind kind, double low, double high,
                 double *inside) {
    enum { STEP = LEAF / 2 };
    Sifted found = {0, 0};
    double room[STEP];
    for (int64_t start = 0; start < count; start += STEP) {
        int64_t size = start + STEP < count ? STEP : count - start, below = 0, up_to = 0;
        const double *values = widened(all, kind, start, size, room);
        for (int64_t at = 0; at < size; at++) {
            below += values[at] < low;
            up_to += values[at] <= high;
        }
        found.below += below;
        if (up_to <= below) continue;
        for (int64_t at = 0; at < size; at++) {
            inside[found.inside] = values[at];
            found.inside += (values[at] >= low) & (values[at] <= high);
        }
    }
    return found;
}

/* The next three return false rather than reach outside an array. */

bool deal(const double *values, int64_t count, const int64_t *slots, int64_t *filled,
          int64_t slot_count, double *dealt) {
    for (int64_t at = 0; at < count; at++) {
        int64_t slot = slots[at];
        if (slot < 0 || slot >= slot_count || filled[slot] < 0 || filled[slot] >= count)
            return false;
        dealt[filled[slot]++] = values[at];
    }
    return true;
}

bool copy_runs(const double *source, int64_t source_count, const int64_t *from, double *into,
               int64_t into_count, const int64_t *to, const int64_t *sizes, int64_t runs) {
    for (int64_t run = 0; run < runs; run++) {
        int64_t size = sizes[run];
        if (size < 0 || from[run] < 0 || from[run] > source_count - size) return false;
        if (to[run] < 0 || to[run] > into_count - size) return false;
        memcpy(into + to[run], source + from[run], size * sizeof *source);
    }
    return true;
}

/* Rows are `width` bytes long. A row far from the last is slow to load, so it is asked for early. */
bool take_rows(const char *source, int64_t source_rows, int64_t width, const int64_t *places,
               int64_t count, char *taken) {
    enum { AHEAD = 24, LINE = 64, MOST_LINES = 4 };
    for (int64_t at = 0; at < count; at++)
        if (places[at] < 0 || places[at] >= source_rows) return false;
    int64_t early = width < LINE * MOST_LINES ? width : LINE * MOST_LINES;
    for (int64_t at = 0; at < count; at++) {
        if (at + AHEAD < count) {
            const char *row = source + places[at + AHEAD] * width;
            for (int64_t byte = 0; byte < early; byte += LINE) __builtin_prefetch(row + byte);
            __builtin_prefetch(row + early - 1);
        }
        memcpy(taken + at * width, source + places[at] * width, width);
    }
    return true;
}

/* A value has `size` bytes, which is 4 or 8, and the rows of `dealt` are `width` bytes apart. */
void deal_rows(const char *const *columns, int64_t column_count, int64_t size,
               const uint8_t *piles, int64_t count, char *dealt, int64_t width) {
    int64_t next[UINT8_MAX + 2] = {0}; /* It becomes the next free row of each pile. */
    for (int64_t at = 0; at < count; at++) next[piles[at] + 1]++;
    for (int pile = 0; pile < UINT8_MAX; pile++) next[pile + 1] += next[pile];
    for (int64_t at = 0; at < count; at++) {
        int64_t place = next[piles[at]]++;
        char *row = dealt + place * width;
        if (place + 1 < count) { /* There are too many piles for the processor to foresee this. */
            __builtin_prefetch(row + width, 1);
            __builtin_prefetch(row + width + column_count * size - 1, 1);
        }
        if (size == 8)
            for (int64_t n = 0; n < column_count; n++) memcpy(row + 8 * n, columns[n] + 8 * at, 8);
        else
            for (int64_t n = 0; n < column_count; n++) memcpy(row + 4 * n, columns[n] + 4 * at, 4);
    }
}

/* Each side is in panels of LANES columns. A tile of totals stays in registers as terms are added. */
WIDE void products(const double *left, int64_t lefts, const double *right, int64_t rights,
                   int64_t terms, double *totals) {
    enum { ROWS = LANES / 2 };
    typedef double Half __attribute__((vector_size(ROWS * sizeof(double)), aligned(8), may_alias));
    const Half nothing = {-0.0, -0.0, -0.0, -0.0}; /* Unlike 0.0, it keeps the sign of a zero. */
    int64_t width = rights * LANES;
    for (int64_t row = 0; row < lefts * LANES; row += ROWS)
        for (int64_t panel = left == right ? row / LANES : 0; panel < rights; panel++) {
            const double *a = left + row / LANES * terms * LANES + row % LANES;
            const Half *b = (const Half *)(right + panel * terms * LANES);
            Half tile[ROWS][2];
            for (int n = 0; n < ROWS; n++) tile[n][0] = tile[n][1] = nothing;
            for (int64_t term = 0; term < terms; term++, a += LANES, b += 2)
                for (int n = 0; n < ROWS; n++) tile[n][0] += a[n] * b[0], tile[n][1] += a[n] * b[1];
            for (int n = 0; n < ROWS; n++)
                for (int lane = 0; lane < LANES; lane++) {
                    int64_t column = panel * LANES + lane;
                    double total = tile[n][lane / ROWS][lane % ROWS];
                    totals[(row + n) * width + column] = total;
                    if (left == right) totals[column * width + row + n] = total;
                }
        }
}

/* The rest is for past/kernel.py, which describes it. A key's rows are together, in time order. */

typedef struct {
    double count, sum, error, origin, first, second, low, high;
} Summary;

enum { COUNT, SUM, MEAN, STD, MIN, MAX, STATS };

typedef struct {
    int64_t column, over, delay, seed, outputs[STATS];
} Window;

static inline int64_t earlier(int64_t ticks, int64_t by) {
    return ticks < INT64_MIN + by ? INT64_MIN : ticks - by;
}

static inline void include(Summary *s, double value) {
    if (isnan(value)) return;
    if (!s->count) s->origin = s->low = s->high = value;
    double sum = s->sum + value, taken = sum - s->sum, apart = value - s->origin;
    s->error += (s->sum - (sum - taken)) + (value - taken);
    s->sum = sum;
    s->count += 1;
    s->first += apart;
    s->second += apart * apart;
    s->low = lesser(s->low, value);
    s->high = greater(s->high, value);
}

static inline double squares(const Summary *s) {
    return s->count ? s->second - s->first * s->first / s->count : 0;
}

static inline void describe(const Summary *a, const Summary *b, bool needs_std, double *stats) {
    double count = stats[COUNT] = a->count + b->count;
    stats[SUM] = (a->sum + b->sum) + (a->error + b->error);
    stats[MEAN] = stats[STD] = stats[MIN] = stats[MAX] = NAN;
    if (!count) return;
    double low = stats[MIN] = lesser((a->count ? a : b)->low, (b->count ? b : a)->low);
    double high = stats[MAX] = greater((a->count ? a : b)->high, (b->count ? b : a)->high);
    stats[MEAN] = lesser(high, greater(low, stats[SUM] / count));
    if (!needs_std) return;
    double total = squares(a) + squares(b);
    if (a->count && b->count) {
        double gap = (b->origin - a->origin) + (b->first / b->count - a->first / a->count);
        total += gap * gap * (a->count * b->count / count);
    }
    stats[STD] = sqrt(greater(0, total) / count);
}

void summarise(const double *numbers, int64_t width, const int64_t *starts, const int64_t *ends,
               int64_t keys, Summary *summaries) {
    for (int64_t key = 0; key < keys; key++)
        for (int64_t row = starts[key]; row < ends[key]; row++)
            include(summaries + key, numbers[row * width]);
}

void rows_before(const int64_t *ticks, const int64_t *offsets, const int64_t *asked,
                 const int64_t *asked_offsets, int64_t keys, int64_t *found) {
    for (int64_t key = 0; key < keys; key++) {
        int64_t row = offsets[key];
        for (int64_t at = asked_offsets[key]; at < asked_offsets[key + 1]; at++) {
            while (row < offsets[key + 1] && ticks[row] < asked[at]) row++;
            found[at] = row;
        }
    }
}

void interleave(const int64_t *first, const int64_t *first_offsets, const int64_t *second,
                const int64_t *second_offsets, int64_t keys, int64_t *ticks, int64_t *order) {
    int64_t a = 0, b = 0;
    for (int64_t key = 1; key <= keys; key++)
        for (int64_t end = first_offsets[key] + second_offsets[key]; a + b < end;) {
            int64_t old = a < first_offsets[key] ? first[a] : INT64_MAX;
            int64_t new = b < second_offsets[key] ? second[b] : INT64_MAX;
            bool is_old = (a < first_offsets[key]) & (old <= new);
            ticks[a + b] = is_old ? old : new;
            order[a + b] = is_old ? a : first_offsets[keys] + b;
            a += is_old, b += !is_old;
        }
}

/* How far a window has slid along a key's rows. The prefix is of the rows from `edge` to `next`. */
typedef struct {
    int64_t is_set, block, oldest, edge, next;
    Summary prefix;
} Cursor;

/* Move a window on to end at `end`, and return its suffix. `suffixes` has room for each row. */
static inline Summary slide(Cursor *c, int64_t over, int64_t end, const int64_t *ticks,
                            const double *numbers, int64_t width, int64_t rows, Summary *suffixes) {
    if (over) {
        int64_t start = earlier(end, over);
        while (c->oldest + LEAF < rows && ticks[c->oldest + LEAF] < start) c->oldest += LEAF;
        while (c->oldest < rows && ticks[c->oldest] < start) c->oldest++;
        if (start >= c->block) {
            c->block = earlier(end, end % over + (end % over < 0 ? over : 0));
            if (c->edge < c->oldest) c->edge = c->oldest;
            while (c->edge < rows && ticks[c->edge] < c->block) c->edge++;
            Summary suffix = c->prefix = (Summary){0};
            for (int64_t row = c->edge - 1; row >= c->oldest; row--) {
                include(&suffix, numbers[row * width]);
                suffixes[c->edge - 1 - row] = suffix;
            }
            c->next = c->edge;
        }
    }
    for (; c->next < rows && ticks[c->next] < end; c->next++)
        include(&c->prefix, numbers[c->next * width]);
    return c->oldest < c->edge ? suffixes[c->edge - 1 - c->oldest] : (Summary){0};
}

/* The places of the results are scattered, so they are asked for early. */
void roll(const Window *windows, int64_t window_count, const int64_t *ticks, const double *numbers,
          int64_t width, const Summary *seeds, int64_t seed_count, const int64_t *offsets,
          const int64_t *asked, const int64_t *asked_offsets, int64_t keys, const int64_t *places,
          double *found, int64_t size, Cursor *kept, Summary *suffixes, int64_t room) {
    enum { AHEAD = 12 };
    for (const Window *w = windows; w < windows + window_count; w++, suffixes += room)
        for (int64_t key = 0; key < keys; key++) {
            int64_t row = offsets[key], rows = offsets[key + 1] - row;
            Cursor cursor = {.is_set = true, .block = INT64_MIN};
            if (!w->over) cursor.prefix = seeds[key * seed_count + w->seed];
            if (kept && kept[w - windows].is_set) cursor = kept[w - windows];
            for (int64_t at = asked_offsets[key]; at < asked_offsets[key + 1]; at++) {
                Summary suffix = slide(&cursor, w->over, earlier(asked[at], w->delay), ticks + row,
                                       numbers + row * width + w->column, width, rows, suffixes);
                double stats[STATS];
                describe(&suffix, &cursor.prefix, w->outputs[STD] >= 0, stats);
                int64_t soon = places[at + AHEAD < asked_offsets[keys] ? at + AHEAD : at];
                for (int stat = 0; stat < STATS; stat++) {
                    if (w->outputs[stat] < 0) continue;
                    double *output = found + w->outputs[stat] * size;
                    __builtin_prefetch(output + soon, 1);
                    output[places[at]] = stats[stat];
                }
            }
            if (kept) kept[w - windows] = cursor;
        }
}

/* The kinds of cell that a CSV column may hold, as in loops.py. */
enum { WHOLE = 1, POINT = 2, TEXT = 4, MARKER = 8, EMPTY = 16 };

static inline bool is_digit(uint8_t c) { return (uint8_t)(c - '0') < 10; }
static inline bool is_graphic(uint8_t c) { return c > ' ' && c < 127; }

static inline const uint8_t *past_digits(const uint8_t *at, const uint8_t *end) {
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    for (uint64_t word, ones = 0x0101010101010101; end - at >= 8; at += 8) {
        memcpy(&word, at, 8);
        word ^= '0' * ones; /* Digits are now the bytes below 10. */
        uint64_t others = ((word + 118 * ones) | word) & 128 * ones;
        if (others) return at + __builtin_ctzll(others) / 8;
    }
#endif
    while (is_digit(*at)) at++;
    return at;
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
            if (!at || (is_quoted && *at++ != '"')) return 0;
            bool is_last = column == width - 1;
            at += is_last && *at == '\r';
            if (*at++ != (is_last ? '\n' : separator)) return 0;
        }
    }
    return rows;
}

/* Arrow's view of a text. Up to INLINE bytes follow the size, and are padded with zeros. */
enum { INLINE = 12 };

typedef struct {
    uint32_t size;
    uint8_t start[4];
    uint32_t buffer, offset;
} View;

typedef struct {
    const View *views;
    const uint8_t *const *buffers;
} Texts;

static inline const uint8_t *bytes_of(Texts texts, int64_t row) {
    const View *view = texts.views + row;
    return view->size <= INLINE ? (const uint8_t *)view + 4
                                : texts.buffers[view->buffer] + view->offset;
}

static inline uint64_t eight_at(const void *at) {
    uint64_t word;
    memcpy(&word, at, 8);
    return word;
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
