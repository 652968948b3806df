/* What the parts of the emulator share. decode.py reads the enums and fills in the structs. */
#include <setjmp.h>
#include <stdint.h>

enum operation {
    NOTHING, MOV, PACK, UNPACK, SELP, SETP, CVT, ADD, SUB, MUL, MAD, DIV, REM, NEG, ABS, MIN, MAX, AND, OR, XOR, NOT,
    SHL, SHR, SHF, BFE, BFI, PRMT, LOP3, CLZ, POPC, BREV, COPYSIGN, SQRT, RSQRT, RCP, EX2, LG2, SIN, COS, TANH,
    LD, ST, ATOM, COPY, BRA, EXIT, TRAP, SET_MAP, COPY_MAP, READ_BOX, WRITE_BOX, INIT, ARRIVE, TRY_WAIT,
    /* From here on, an instruction needs its whole warp. */
    JOIN, BARRIER, SHFL, VOTE, REDUX, ELECT, LDMATRIX, STMATRIX, MMA, WGMMA
};
enum type { PRED, U8, U16, U32, U64, S8, S16, S32, S64, E4M3, E5M2, F16, BF16, TF32, F32, F64 };
enum rounding { RN, RZ, RM, RP };
enum mode {
    PLAIN, LO, HI, WIDE, EQ, NE, LT, LE, GT, GE, NUM, L, R, UP, DOWN, BFLY, IDX, ALL, ANY, BALLOT, CAS, EXCH,
    BY_ADD, BY_MIN, BY_MAX, BY_AND, BY_OR, BY_XOR,
    GLOBAL_ADDRESS, RANK, BOX_DIM, GLOBAL_DIM, GLOBAL_STRIDE, ELEMENT_STRIDE, ELEMTYPE, SWIZZLE_MODE
};
enum flag {
    FTZ, SAT, SATFINITE, APPROX, KEEPS_NAN, XORSIGN, UNORDERED, TO_WHOLE, CARRY_IN, CC, WRAP, RELU, TRANS, PAIRS,
    SHARED, LOCAL, NEGATED
};
enum special { SINK, TRUE, CARRY, TID, CTAID, NCTAID, LANEID }; /* the first registers */

typedef struct {
    int64_t operation, type, source, mode, rounding, flags, guard;
    int64_t results, count, first; /* `count` registers from `first` in the table of operands, the results first */
    int64_t offsets[2]; /* of its addresses; for an MMA, its N and K */
} instruction;

typedef struct { uint64_t start, end, writable; } region;

enum { LOCAL_BYTES = 256, SHARED_START = 1024 };
typedef uint64_t lanes[32];
typedef struct {
    lanes *registers;
    uint32_t places[32], alive, number;
    uint32_t waits, company; /* one more than the barrier that it is at, and the threads that must come, or 0 for all */
    char local[32][LOCAL_BYTES];
} warp;

typedef struct {
    const instruction *code;
    const int32_t *operands;
    const uint64_t *initial; /* a value for each register */
    const region *regions;
    int64_t registers, region_count, blocks, warps, shared_bytes, order;
    int64_t place, block; /* of a fault */
    char message[200];
} launch;

typedef struct { launch *launch; char *shared; jmp_buf escape; } machine;

/* One instruction as one warp runs it. */
typedef struct { machine *machine; warp *warp; const instruction *is; const int32_t *operands; uint32_t active; } step;

#define EACH(lane) for (uint32_t rest = s->active, lane; rest && (lane = __builtin_ctz(rest), 1); rest &= rest - 1)
#define REG(n) s->warp->registers[s->operands[n]]
#define HAS(flag) (s->is->flags >> (flag) & 1)

static inline int bits_of(int type) {
    static const char bits[] = {1, 8, 16, 32, 64, 8, 16, 32, 64, 8, 8, 16, 16, 32, 32, 64};
    return bits[type];
}
static inline int is_signed(int type) { return type >= S8 && type <= S64; }
static inline int is_float(int type) { return type >= E4M3; }

/* A register may hold anything above its width, so every read goes through this. */
static inline uint64_t extend(int type, uint64_t x) {
    int spare = 64 - bits_of(type);
    return is_signed(type) ? (uint64_t)((int64_t)(x << spare) >> spare) : x << spare >> spare;
}

_Noreturn void fault(const step *s, const char *format, ...);
double number_of(int type, uint64_t bits);
uint64_t combine(int mode, int type, uint64_t a, uint64_t b);
char *global_at(const step *s, uint64_t address, int bytes, int writes);
char *shared_at(const step *s, uint32_t address, int bytes);
static inline uint32_t swizzled(uint32_t address, int width) { return address ^ (address >> 7 & (width / 16 - 1)) << 4; }

void calculate(const step *s);
void access_memory(const step *s);
int copy_in_bulk(const step *s);
void exchange(const step *s);
void multiply(const step *s);
