/* Loops over numbers and rows. base/loops.py describes each, and has a NumPy version of it. */

#include "common.h"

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

typedef struct {
    double count, sum, low, high;
} Measured;

bool measure_slots(const double *values, int64_t count, const int64_t *slots, Measured *found,
                   int64_t size) {
    for (int64_t at = 0; at < count; at++) {
        if (slots[at] < 0 || slots[at] >= size) return false;
        double x = values[at];
        Measured *own = found + slots[at];
        *own = (Measured){own->count + 1, own->sum + x, lesser(own->low, x), greater(own->high, x)};
    }
    return true;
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

/* The next five return false rather than reach outside an array. */

/* The constants are those of SplitMix64. */
bool mix_bits(uint64_t *hashes, int64_t count, const uint64_t *bits, int64_t size,
              const int64_t *places) {
    for (int64_t at = 0; at < count; at++) {
        int64_t place = places ? places[at] : at;
        if (place < 0 || place >= size) return false;
        uint64_t hash = hashes[at] + bits[place] + 0x9E3779B97F4A7C15;
        hash = (hash ^ hash >> 30) * 0xBF58476D1CE4E5B9;
        hash = (hash ^ hash >> 27) * 0x94D049BB133111EB;
        hashes[at] = hash ^ hash >> 31;
    }
    return true;
}

/* `ranks` starts at zero, and ends with one more than the rank of each number that was met. */
bool rank_codes(const void *codes, int64_t count, Kind kind, const int64_t *major, int64_t width,
                uint32_t *ranks, int64_t size, int64_t *places) {
    for (int64_t at = 0; at < count; at++) {
        uint64_t code = kind == INT32 ? ((const int32_t *)codes)[at] : ((const int64_t *)codes)[at];
        code += major ? (uint64_t)major[at] * width : 0;
        if (code >= (uint64_t)size) return false;
        ranks[places[at] = code] = 1;
    }
    int64_t used = 0;
    for (int64_t code = 0; code < size; code++) used += ranks[code], ranks[code] *= used;
    for (int64_t at = 0; used < size && at < count; at++) places[at] = ranks[places[at]] - 1;
    return true;
}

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
