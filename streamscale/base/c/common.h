/* What the innermost loops share.
 *
 * The product gives the same bits without them, so compile with no fused multiply-adds or fast maths.
 */

#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static inline double lesser(double a, double b) { return a < b ? a : b; }
static inline double greater(double a, double b) { return a > b ? a : b; }

/* Arrow's view of a text. Up to INLINE bytes follow the size, and are padded with zeros. */
enum { INLINE = 12 };

typedef struct {
    uint32_t size;
    uint8_t start[4];
    uint32_t buffer, offset;
} View;

static inline uint64_t eight_at(const void *at) {
    uint64_t word;
    memcpy(&word, at, 8);
    return word;
}
