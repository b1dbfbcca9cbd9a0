/* Loops for past/kernel.py, which describes them. A key's rows are together, in time order. */

#include "common.h"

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

enum { STRIDE = 128 }; /* A search skips so many rows at a time. */

/* Move a window on to end at `end`, and return its suffix. `suffixes` has room for each row. */
static inline Summary slide(Cursor *c, int64_t over, int64_t end, const int64_t *ticks,
                            const double *numbers, int64_t width, int64_t rows, Summary *suffixes) {
    if (over) {
        int64_t start = earlier(end, over);
        while (c->oldest + STRIDE < rows && ticks[c->oldest + STRIDE] < start) c->oldest += STRIDE;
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
