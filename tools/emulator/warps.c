/* The instructions that a warp's threads run together. */
#include <string.h>

#include "machine.h"

static void shuffle(const step *s) {
    int first = s->is->results;
    lanes values;
    memcpy(values, REG(first), sizeof values);
    EACH(l) {
        int lane = l, by = REG(first + 1)[l] & 31, fixed = REG(first + 2)[l] >> 8 & 31, mode = s->is->mode;
        int limit = (lane & fixed) | (REG(first + 2)[l] & 31 & ~fixed);
        int from = mode == UP ? lane - by : mode == DOWN ? lane + by : mode == BFLY ? lane ^ by : (lane & fixed) | (by & ~fixed);
        int valid = mode == UP ? from >= limit : from <= limit;
        REG(0)[l] = values[valid ? from : lane];
        if (first == 2) REG(1)[l] = valid;
    }
}

static void reduce(const step *s) {
    lanes totals;
    EACH(l) {
        uint32_t members = REG(2)[l];
        totals[l] = REG(1)[l];
        EACH(other) if (other != l && members >> other & 1) totals[l] = combine(s->is->mode, s->is->type, totals[l], REG(1)[other]);
    }
    EACH(l) REG(0)[l] = totals[l];
}

/* Matrices of 8 by 8 halves. Each thread names one row, and holds two neighbours of each matrix. */
static void move_matrices(const step *s) {
    int loads = s->is->operation == LDMATRIX, count = s->is->count - 1;
    uint16_t *rows[32];
    for (int n = 0; n < 8 * count; n++) rows[n] = (uint16_t *)shared_at(s, REG(loads ? count : 0)[n] + s->is->offsets[0], 16);
    for (int matrix = 0; matrix < count; matrix++)
        EACH(l) for (int half = 0; half < 2; half++) {
            int row = l / 4, column = l % 4 * 2 + half;
            uint16_t *far = HAS(TRANS) ? &rows[8 * matrix + column][row] : &rows[8 * matrix + row][column];
            uint16_t *near = (uint16_t *)&REG(matrix + !loads)[l] + half;
            *(loads ? near : far) = *(loads ? far : near);
        }
}

void exchange(const step *s) {
    uint32_t votes = 0;
    switch (s->is->operation) {
    case SHFL: shuffle(s); break;
    case REDUX: reduce(s); break;
    case ELECT: EACH(l) REG(0)[l] = 0, REG(1)[l] = l == 0; break;
    case VOTE:
        EACH(l) votes |= (uint32_t)(REG(1)[l] & 1) << l;
        EACH(l) REG(0)[l] = s->is->mode == BALLOT ? votes : s->is->mode == ANY ? votes != 0 : votes == s->active;
        break;
    case LDMATRIX: case STMATRIX: move_matrices(s);
    }
}

enum { DEEPEST = 32, WIDEST = 256 };
typedef double operand[WIDEST][DEEPEST];

/* The left operand alternates between its two groups of 8 rows, if it has two. */
static void from_registers(const step *s, operand to, int first, int count, int groups) {
    int bits = bits_of(s->is->source), each = bits == 64 ? 1 : 32 / bits;
    for (int n = 0; n < count; n++)
        EACH(l) for (int part = 0; part < each; part++)
            to[n % groups * 8 + l / 4][(n / groups * 4 + l % 4) * each + part] = number_of(s->is->source, REG(first + n)[l] >> part * bits);
}

static void from_shared(const step *s, operand to, uint64_t descriptor, int first, int count, int transposed) {
    static const int widths[] = {16, 128, 64, 32};
    int size = bits_of(s->is->source) / 8, width = widths[descriptor >> 62];
    uint32_t start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    int swapped = transposed && width == 16;
    for (int n = 0; n < count; n++)
        for (int k = 0; k < s->is->offsets[1]; k++) {
            uint32_t row = transposed ? k : first + n, byte = size * (transposed ? first + n : k);
            uint32_t address = start + row / 8 * (swapped ? leading : stride) + row % 8 * width;
            address += byte / width * (swapped ? stride : leading) + byte % width;
            const char *place = shared_at(s, swizzled(address, width), size);
            to[n][k] = number_of(s->is->source, size == 1 ? *(uint8_t *)place : size == 2 ? *(uint16_t *)place : *(uint32_t *)place);
        }
}

/* Each instruction's sum is rounded once. A GPU keeps fewer bits, above all for fp8. */
void multiply(const step *s) {
    operand left, right;
    int results = s->is->results, columns = s->is->offsets[0], depth = s->is->offsets[1], type = s->is->type;
    int bits = bits_of(s->is->source), totals = 0, accumulates = 1;
    if (s->is->operation == MMA) {
        int count = depth * (bits == 64 ? 32 : bits) / 128, groups = results / 2;
        from_registers(s, left, results, count * groups, groups);
        from_registers(s, right, results + count * groups, count, 1);
        totals = s->is->count - results;
    } else {
        int in_shared = HAS(SHARED), next = results + (in_shared ? 1 : 4), may_turn = bits == 16;
        if (in_shared) from_shared(s, left, REG(results)[0], s->warp->number % 4 * 16, 16, may_turn && REG(next + 4)[0]);
        else from_registers(s, left, results, 4, 2);
        from_shared(s, right, REG(next)[0], 0, columns, may_turn && REG(s->is->count - 1)[0]);
        accumulates = REG(next + 1)[0] & 1;
    }
    if (type != F32 && type != F64 && type != S32) fault(s, "the emulator lacks this accumulator");
    for (int n = 0; n < results; n++)
        EACH(l) {
            const double *a = left[l / 4 + n / 2 % 2 * 8], *b = right[n / 4 * 8 + l % 4 * 2 + n % 2];
            double sum = accumulates ? number_of(type, REG(totals + n)[l]) : 0;
            for (int k = 0; k < depth; k++) sum += a[k] * b[k];
            if (type == S32 && HAS(SATFINITE)) sum = sum > INT32_MAX ? INT32_MAX : sum < INT32_MIN ? INT32_MIN : sum;
            union { uint64_t bits; float f32; double f64; } result = {type == S32 ? (int64_t)sum : 0};
            if (type == F32) result.f32 = sum;
            if (type == F64) result.f64 = sum;
            REG(n)[l] = result.bits;
        }
}
