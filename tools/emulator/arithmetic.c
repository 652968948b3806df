/* The instructions that each thread runs by itself, on registers. */
#include <fenv.h>
#include <math.h>
#include <string.h>

#include "machine.h"

static const struct { int fraction, bias; uint64_t largest; } formats[] = {
    [E4M3] = {3, 7, 0x7e}, [E5M2] = {2, 15, 0x7b}, [F16] = {10, 15, 0x7bff}, [BF16] = {7, 127, 0x7f7f}};

double number_of(int type, uint64_t bits) {
    if (type == F64) return (union { uint64_t bits; double x; }){bits}.x;
    if (type == F32 || type == TF32 || type == BF16)
        return (union { uint32_t bits; float x; }){type == BF16 ? bits << 16 : type == TF32 ? bits & ~0x1fff : bits}.x;
    if (!is_float(type)) return is_signed(type) ? (double)(int64_t)extend(type, bits) : (double)extend(type, bits);
    uint64_t sign = 1u << (bits_of(type) - 1), size = bits & (sign - 1), largest = formats[type].largest;
    int fraction = formats[type].fraction, exponent = size >> fraction;
    double x = size == largest + 1 && type != E4M3 ? INFINITY : NAN;
    if (size <= largest)
        x = ldexp(size - (exponent ? (uint64_t)(exponent - 1) << fraction : 0), exponent + !exponent - formats[type].bias - fraction);
    return bits & sign ? -x : x;
}

/* Rounds as the floating-point environment says. */
static uint64_t bits_for(int type, double x, int saturates) {
    if (type == F64) return (union { double x; uint64_t bits; }){x}.bits;
    uint64_t sign = 1u << (bits_of(type) - 1);
    if (isnan(x)) return sign - 1;
    if (type == F32 || type == TF32) return (union { float x; uint32_t bits; }){x}.bits;
    int fraction = formats[type].fraction, least = 1 - formats[type].bias;
    int exponent = x == 0 || isinf(x) || ilogb(x) < least ? least : ilogb(x);
    double code = fabs(nearbyint(ldexp(x, fraction - exponent))) + ((exponent - least) << fraction);
    uint64_t most = formats[type].largest + !(saturates || (fegetround() == FE_TOWARDZERO && !isinf(x)));
    return (signbit(x) ? sign : 0) | (code > most ? most : (uint64_t)code);
}

static double flushed(double x) { return fabs(x) < 0x1p-126 ? copysign(0, x) : x; }
static double read_float(const step *s, int type, uint64_t bits) {
    return HAS(FTZ) && type == F32 ? flushed(number_of(type, bits)) : number_of(type, bits);
}
static uint64_t write_float(const step *s, double x) {
    if (HAS(RELU) && x <= 0) x = 0;
    if (HAS(SAT)) x = x > 1 ? 1 : x > 0 ? x : 0;
    return bits_for(s->is->type, HAS(FTZ) && s->is->type == F32 ? flushed(x) : x, HAS(SATFINITE));
}

static int less(int type, uint64_t a, uint64_t b) { return is_signed(type) ? (int64_t)a < (int64_t)b : a < b; }

uint64_t combine(int mode, int type, uint64_t a, uint64_t b) {
    if (type == F32 && mode == BY_ADD) return bits_for(F32, flushed(flushed(number_of(F32, a)) + flushed(number_of(F32, b))), 0);
    if (is_float(type)) return bits_for(type, number_of(type, a) + number_of(type, b), 0);
    a = extend(type, a), b = extend(type, b);
    if (mode == BY_MIN || mode == BY_MAX) return less(type, a, b) == (mode == BY_MIN) ? a : b;
    return mode == BY_ADD ? a + b : mode == BY_AND ? a & b : mode == BY_OR ? a | b : a ^ b;
}

static uint64_t compare(const step *s, uint64_t a, uint64_t b) {
    int type = s->is->type, below, same;
    if (is_float(type)) {
        double x = read_float(s, type, a), y = read_float(s, type, b);
        if (isnan(x) || isnan(y)) return HAS(UNORDERED);
        below = x < y, same = x == y;
    } else below = less(type, extend(type, a), extend(type, b)), same = extend(type, a) == extend(type, b);
    switch (s->is->mode) {
    case EQ: return same;
    case NE: return !same;
    case LT: return below;
    case LE: return below || same;
    case GT: return !below && !same;
    case GE: return !below;
    default: return !HAS(UNORDERED);
    }
}

static uint64_t convert(const step *s, uint64_t bits) {
    int type = s->is->type, source = s->is->source;
    if (!is_float(source)) {
        bits = extend(source, bits);
        if (!is_float(type)) return extend(type, bits);
        /* What a double would round away is kept as one sticky bit, so that the second rounding is the only one. */
        if (type != F64 && fabs(number_of(source, bits)) >= 0x1p53 && bits & 0x7ff) bits = (bits & ~0x7ffull) | 0x800;
        return write_float(s, number_of(source, bits));
    }
    double x = read_float(s, source, bits);
    if (HAS(TO_WHOLE)) x = nearbyint(x);
    if (is_float(type)) return write_float(s, x);
    uint64_t top = ~0ull >> (64 - bits_of(type) + is_signed(type));
    if (isnan(x)) return source == F64 || bits_of(type) == 64 ? 1ull << (bits_of(type) - 1) : 0;
    if (x >= ldexp(1, bits_of(type) - is_signed(type))) return top;
    return !is_signed(type) ? (x < 0 ? 0 : (uint64_t)x) : x < -ldexp(1, bits_of(type) - 1) ? ~top : (uint64_t)(int64_t)x;
}

static double extreme(const step *s, double a, double b) {
    if (isnan(a) || isnan(b)) return HAS(KEEPS_NAN) ? NAN : isnan(a) ? b : a;
    int first_is_less = a == b ? signbit(a) != 0 : a < b;
    return first_is_less == (s->is->operation == MIN) ? a : b;
}

/* A GPU's approximations are within a few ulps of these. */
static inline uint64_t on_floats(const step *s, uint64_t x, uint64_t y, uint64_t z) {
    int type = s->is->type;
    uint64_t sign = 1ull << (bits_of(type) - 1);
    double a = read_float(s, type, x), b = read_float(s, type, y), r;
    switch (s->is->operation) {
    case NEG: return x ^ sign;
    case ABS: return x & ~sign;
    case COPYSIGN: return (x & sign) | (y & ~sign);
    case ADD: r = a + b; break;
    case SUB: r = a - b; break;
    case MUL: r = a * b; break;
    case MAD: r = type == F32 ? fmaf(a, b, read_float(s, type, z)) : fma(a, b, number_of(type, z)); break;
    case DIV: r = HAS(APPROX) && fabs(b) > 0x1p126 ? a * copysign(0, b) : a / b; break;
    case MIN: case MAX:
        r = HAS(XORSIGN) ? copysign(extreme(s, fabs(a), fabs(b)), (x ^ y) & sign ? -1 : 1) : extreme(s, a, b);
        break;
    case SQRT: r = sqrt(a); break;
    case RSQRT: r = 1 / sqrt(a); break;
    case RCP: r = 1 / a; break;
    case EX2: r = exp2(a); break;
    case LG2: r = log2(a); break;
    case SIN: r = sin(a); break;
    case COS: r = cos(a); break;
    case TANH: r = tanh(a); break;
    default: fault(s, "the emulator lacks this for floats");
    }
    return write_float(s, r);
}

static uint64_t permute(uint64_t bytes, uint32_t choices) {
    uint32_t result = 0;
    for (int n = 0; n < 4; n++, choices >>= 4) {
        uint8_t byte = bytes >> 8 * (choices & 7);
        result |= (uint32_t)(choices & 8 ? (byte & 0x80 ? 0xff : 0) : byte) << 8 * n;
    }
    return result;
}

static uint64_t add(const step *s, uint64_t a, uint64_t b, int subtracts, uint64_t *carry) {
    int bits = bits_of(s->is->type), unsigned_type = bits == 64 ? U64 : U32;
    if (!HAS(CC) && !HAS(CARRY_IN)) return subtracts ? a - b : a + b;
    __int128 other = (__int128)extend(unsigned_type, b) + (HAS(CARRY_IN) ? *carry : 0);
    __int128 total = extend(unsigned_type, a) + (subtracts ? -other : other);
    if (HAS(CC)) *carry = total >> bits != 0;
    return total;
}

static inline uint64_t on_integers(const step *s, uint64_t x, uint64_t y, uint64_t z, uint64_t w, uint64_t *carry) {
    int type = s->is->type, bits = bits_of(type), operation = s->is->operation;
    uint64_t a = extend(type, x), b = extend(type, y), r = 0, pair = y << 32 | (uint32_t)x;
    uint32_t count = y;
    switch (operation) {
    case ADD: case SUB: return add(s, a, b, operation == SUB, carry);
    case MUL: case MAD:
        r = s->is->mode != HI ? a * b
            : is_signed(type) ? (uint64_t)((__int128)(int64_t)a * (int64_t)b >> bits) : (uint64_t)((unsigned __int128)a * b >> bits);
        return operation == MUL ? r : add(s, r, z, 0, carry);
    case DIV: case REM:
        if (!b) return ~0ull;
        r = !is_signed(type) ? a / b : b == ~0ull ? -a : (uint64_t)((int64_t)a / (int64_t)b);
        return operation == DIV ? r : a - r * b;
    case NEG: return -a;
    case ABS: return (int64_t)a < 0 ? -a : a;
    case MIN: case MAX:
        r = less(type, a, b) == (operation == MIN) ? a : b;
        return HAS(RELU) && (int64_t)r < 0 ? 0 : r;
    case AND: return a & b;
    case OR: return a | b;
    case XOR: return a ^ b;
    case NOT: return ~a;
    case SHL: return count < 64 ? a << count : 0;
    case SHR: return is_signed(type) ? (uint64_t)((int64_t)a >> (count < 64 ? count : 63)) : count < 64 ? a >> count : 0;
    case SHF:
        count = HAS(WRAP) ? z & 31 : (uint32_t)z < 32 ? (uint32_t)z : 32;
        return s->is->mode == L ? pair << count >> 32 : pair >> count;
    case BFE:
        if (!(z &= 0xff)) return 0;
        r = is_signed(type) ? (uint64_t)((int64_t)a >> ((uint8_t)y < 64 ? (uint8_t)y : 63)) : (uint8_t)y < 64 ? a >> (uint8_t)y : 0;
        return z >= 64 ? r : is_signed(type) ? (uint64_t)((int64_t)(r << (64 - z)) >> (64 - z)) : r & ((1ull << z) - 1);
    case BFI:
        if ((z &= 0xff) >= 64) return b;
        r = ((w &= 0xff) < 64 ? (1ull << w) - 1 : ~0ull) << z;
        return (b & ~r) | (a << z & r);
    case PRMT: return permute(pair, z);
    case LOP3:
        for (int n = 0; n < 8; n++) r |= w >> n & 1 ? (n & 4 ? x : ~x) & (n & 2 ? y : ~y) & (n & 1 ? z : ~z) : 0;
        return r;
    case CLZ: return a ? __builtin_clzll(a) - (64 - bits) : bits;
    case POPC: return __builtin_popcountll(a);
    case BREV:
        for (int n = 0; n < bits; n++) r = r << 1 | (a >> n & 1);
        return r;
    default: fault(s, "the emulator lacks this for integers");
    }
}

static uint64_t join(int type, uint64_t low, uint64_t high) { return (low & ((1ull << bits_of(type)) - 1)) | high << bits_of(type); }

void calculate(const step *s) {
    static const int roundings[] = {[RN] = FE_TONEAREST, [RZ] = FE_TOWARDZERO, [RM] = FE_DOWNWARD, [RP] = FE_UPWARD};
    const instruction *is = s->is;
    int type = is->type, bits = bits_of(type), source_bits = bits_of(is->source);
    uint64_t *r = REG(0), *in[4];
    for (int n = 0; n < 4; n++) in[n] = REG(is->results + n < is->count ? is->results + n : 0);
    uint64_t *a = in[0], *b = in[1], *c = in[2], *d = in[3];
    if (is->rounding != RN) fesetround(roundings[is->rounding]);
    switch (is->operation) {
    case MOV: EACH(l) r[l] = a[l]; break;
    case SELP: EACH(l) r[l] = c[l] & 1 ? a[l] : b[l]; break;
    case PACK:
        EACH(l) {
            uint64_t whole = 0, width = bits / (is->count - 1);
            for (int n = is->count - 2; n >= 0; n--) whole = whole << width | (in[n][l] & ((1ull << width) - 1));
            r[l] = whole;
        }
        break;
    case UNPACK:
        EACH(l) for (uint64_t n = 0, whole = a[l]; n < (uint64_t)is->results; n++) REG(n)[l] = whole >> n * bits / is->results;
        break;
    case SETP:
        if (!HAS(PAIRS)) EACH(l) r[l] = compare(s, a[l], b[l]);
        else EACH(l) r[l] = compare(s, a[l], b[l]), REG(1)[l] = compare(s, a[l] >> bits, b[l] >> bits);
        break;
    case CVT:
        if (!HAS(PAIRS)) EACH(l) r[l] = convert(s, a[l]);
        else if (is->count == 3) EACH(l) r[l] = join(type, convert(s, b[l]), convert(s, a[l]));
        else EACH(l) r[l] = join(type, convert(s, a[l]), convert(s, a[l] >> source_bits));
        break;
    default:
        if (!is_float(type) && HAS(PAIRS))
            EACH(l) r[l] = join(type, on_integers(s, a[l], b[l], 0, 0, 0), on_integers(s, a[l] >> bits, b[l] >> bits, 0, 0, 0));
        else if (!is_float(type)) EACH(l) r[l] = on_integers(s, a[l], b[l], c[l], d[l], &s->warp->registers[CARRY][l]);
        else if (!HAS(PAIRS)) EACH(l) r[l] = on_floats(s, a[l], b[l], c[l]);
        else EACH(l) r[l] = join(type, on_floats(s, a[l], b[l], c[l]), on_floats(s, a[l] >> bits, b[l] >> bits, c[l] >> bits));
    }
    if (is->rounding != RN) fesetround(FE_TONEAREST);
}
