/* Loads, stores and copies, each checked for bounds and alignment. An asynchronous copy is done at once. */
#include <string.h>

#include "machine.h"

static char *within(const step *s, uint64_t address, int bytes, int writes, uint64_t slack) {
    const launch *launch = s->machine->launch;
    for (const region *r = launch->regions; r < launch->regions + launch->region_count; r++)
        if (address >= (r->start & ~slack) && address + bytes <= ((r->end + slack) & ~slack) && r->writable >= (uint64_t)writes)
            return (char *)address;
    fault(s, "%d bytes at %#lx are outside what the kernel may %s", bytes, address, writes ? "write" : "read");
}

static void check_alignment(const step *s, uint64_t address, int bytes) {
    if (address & (bytes - 1)) fault(s, "%#lx is not aligned to %d bytes", address, bytes);
}

char *global_at(const step *s, uint64_t address, int bytes, int writes) {
    check_alignment(s, address, bytes);
    return within(s, address, bytes, writes, s->is->mode == CAS ? 3 : 0); /* a small element is swapped in its word */
}

char *shared_at(const step *s, uint32_t address, int bytes) {
    check_alignment(s, address, bytes);
    if (address < SHARED_START || address - SHARED_START + bytes > s->machine->launch->shared_bytes)
        fault(s, "%#x is outside shared memory", address);
    return s->machine->shared + address - SHARED_START;
}

static char *at(const step *s, int lane, int operand, int bytes, int writes) {
    uint64_t address = REG(operand)[lane] + s->is->offsets[0];
    if (HAS(SHARED)) return shared_at(s, address, bytes);
    if (!HAS(LOCAL)) return global_at(s, address, bytes, writes);
    if ((uint32_t)address > (uint32_t)(LOCAL_BYTES - bytes)) fault(s, "%#lx is outside local memory", address);
    return s->warp->local[lane] + (uint32_t)address;
}

static uint64_t load(int type, const char *place) {
    int bits = bits_of(type);
    return extend(type, bits == 8 ? *(uint8_t *)place : bits == 16 ? *(uint16_t *)place : bits == 32 ? *(uint32_t *)place : *(uint64_t *)place);
}

static void update(const step *s, int lane, char *place, int operand, int result) {
    int type = s->is->type, mode = s->is->mode, bits = bits_of(type);
    uint64_t old = 0, given = REG(operand)[lane], new = 0;
    memcpy(&old, place, bits / 8 << HAS(PAIRS));
    if (mode == CAS) new = extend(type, old) == extend(type, given) ? REG(operand + 1)[lane] : old;
    else if (mode == EXCH) new = given;
    else if (!HAS(PAIRS)) new = combine(mode, type, old, given);
    else new = combine(mode, type, old, given) | combine(mode, type, old >> bits, given >> bits) << bits;
    memcpy(place, &new, bits / 8 << HAS(PAIRS));
    if (result < s->is->results) REG(result)[lane] = old;
}

void access_memory(const step *s) {
    const instruction *is = s->is;
    int results = is->results, size = bits_of(is->type) / 8 << HAS(PAIRS), values = is->count - results - 1;
    switch (is->operation) {
    case LD:
        EACH(l) {
            const char *place = at(s, l, results, size * results, 0);
            for (int n = 0; n < results; n++) REG(n)[l] = load(is->type, place + n * size);
        }
        break;
    case ST:
        EACH(l) {
            char *place = at(s, l, 0, size * values, 1);
            for (int n = 0; n < values; n++) memcpy(place + n * size, &REG(1 + n)[l], size);
        }
        break;
    case ATOM:
        if (is->mode == CAS) values = 1;
        EACH(l) {
            char *place = at(s, l, results, size * values, 1);
            for (int n = 0; n < values; n++) update(s, l, place + n * size, results + 1 + n, n);
        }
        break;
    case COPY:
        EACH(l) {
            uint32_t bytes = REG(2)[l], present = REG(is->count > 3 ? 3 : 2)[l];
            char *to = memset(shared_at(s, REG(0)[l] + is->offsets[0], bytes), 0, bytes);
            if (present) memcpy(to, global_at(s, REG(1)[l] + is->offsets[1], bytes, 0), present);
        }
    }
}

/* A tensor map's 128 bytes and a barrier's 8 are opaque to a kernel, so these layouts are the emulator's own. */
typedef struct { uint64_t address, pitches[2]; uint32_t box[3], sizes[3], rank, type, swizzle; } map;
typedef struct { uint16_t expected : 15, phase : 1; uint16_t pending; int32_t bytes; } barrier;

static void set_map(const step *s, map *m, uint32_t dim, uint64_t value) {
    switch (s->is->mode) {
    case GLOBAL_ADDRESS: m->address = value; break;
    case BOX_DIM: m->box[dim] = value; break;
    case GLOBAL_DIM: m->sizes[dim] = value; break;
    case GLOBAL_STRIDE: m->pitches[dim] = value; break;
    case ELEMTYPE: m->type = value; break;
    case SWIZZLE_MODE: m->swizzle = value; break;
    case RANK: m->rank = value + 1; break;
    case ELEMENT_STRIDE: if (value != 1) fault(s, "the emulator has only dense boxes");
    }
}

/* Gives the bytes of the box. With three dimensions, it lies in one `plane`. */
static int copy_box(const step *s, uint32_t shared, uint64_t map_address, int32_t column, int32_t row, int32_t plane,
                    int writes) {
    static const char sizes[] = {1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2, 4, 4};
    const map *m = (map *)global_at(s, map_address, 64, 0);
    int size = sizes[m->type], width = m->box[0] * size, swizzle = 16 << m->swizzle;
    if (m->rank == 2) plane = 0;
    else if (m->rank != 3 || m->box[2] != 1) fault(s, "the emulator has only boxes of two dimensions");
    int exists = m->rank == 2 || (uint32_t)plane < m->sizes[2];
    uint64_t address = m->address + plane * m->pitches[1];
    check_alignment(s, address | m->pitches[0] | width | column * size, 16);
    check_alignment(s, shared, 128);
    if (!m->sizes[0] || !m->sizes[1] || m->box[0] > 256 || m->box[1] > 256 || (m->swizzle && width > swizzle) || m->pitches[0] >> 40)
        fault(s, "the tensor map is invalid");
    if (writes && (row < 0 || column < 0)) fault(s, "a box is stored before its matrix");
    for (int64_t y = 0; y < m->box[1]; y++)
        for (int64_t x = 0; x < m->box[0]; x++) {
            char *near = shared_at(s, swizzled(shared + y * width + x * size, swizzle), size), *far = NULL;
            if (exists && (uint64_t)(row + y) < m->sizes[1] && (uint64_t)(column + x) < m->sizes[0])
                far = global_at(s, address + (row + y) * m->pitches[0] + (column + x) * size, size, writes);
            if (far) memcpy(writes ? far : near, writes ? near : far, size);
            else if (!writes) memset(near, 0, size);
        }
    return width * m->box[1];
}

static void arrive(barrier *b, int threads, int bytes) {
    b->pending -= threads, b->bytes += bytes;
    if (!b->pending && !b->bytes) b->phase ^= 1, b->pending = b->expected;
}

/* Says whether the warp found that it has to wait. */
int copy_in_bulk(const step *s) {
    const instruction *is = s->is;
    int first = is->results, waits = 0;
    EACH(l) {
        uint64_t address = REG(first)[l] + is->offsets[0], next = REG(first + 1)[l], last = REG(is->count - 1)[l];
        switch (is->operation) {
        case SET_MAP: set_map(s, (map *)shared_at(s, address, 128), next, last); break;
        case COPY_MAP: memcpy(global_at(s, address, 128, 1), shared_at(s, next + is->offsets[1], 128), 128); break;
        case READ_BOX:
            arrive((barrier *)shared_at(s, last, 8), 0, -copy_box(s, address, next, REG(2)[l], REG(3)[l], REG(4)[l], 0));
            break;
        case WRITE_BOX: copy_box(s, last, address, next, REG(2)[l], 0, 1); break;
        case INIT: *(barrier *)shared_at(s, address, 8) = (barrier){.expected = next, .pending = next}; break;
        case ARRIVE: arrive((barrier *)shared_at(s, address, 8), 1, next); break;
        case TRY_WAIT: waits |= !(REG(0)[l] = ((barrier *)shared_at(s, address, 8))->phase != (next & 1));
        }
    }
    return waits;
}
