/* Runs a launch block by block. Within one, each warp runs alone up to the next barrier, which is the order in which a
   missing barrier does most harm. */
#include <fenv.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "machine.h"

void fault(const step *s, const char *format, ...) {
    launch *launch = s->machine->launch;
    va_list values;
    va_start(values, format);
    vsnprintf(launch->message, sizeof launch->message, format, values);
    va_end(values);
    launch->place = s->is - launch->code;
    longjmp(s->machine->escape, 1);
}

/* Threads that have parted meet again because the hindmost run first. Gives those, and their place. */
static uint32_t hindmost(machine *m, warp *w, uint32_t *place) {
    uint32_t together = 0;
    *place = UINT32_MAX;
    for (int held = 0; held < 2 && !together; held++)
        for (int l = 0; l < 32; l++) {
            if (!(w->alive >> l & 1) || w->places[l] > *place) continue;
            if (!held && m->launch->code[w->places[l]].operation >= JOIN) continue;
            together = (w->places[l] < *place ? 0 : together) | 1u << l;
            *place = w->places[l];
        }
    return together;
}

/* Up to a barrier, a wait or the end. Says whether it was more than a wait. */
static int run_warp(machine *m, warp *w) {
    int steps = 0;
    for (uint32_t place = 0, together = 0; w->alive; place++, steps++) {
        if (together != w->alive) together = hindmost(m, w, &place);
        const instruction *is = m->launch->code + place;
        step now = {m, w, is, m->launch->operands + is->first, together}, *s = &now;
        int operation = is->operation, stops = operation == BARRIER;
        if (operation >= JOIN && together != w->alive) fault(s, "only some of a warp's threads came here");
        if (is->guard != TRUE)
            EACH(l) if ((int)(w->registers[is->guard][l] & 1) == HAS(NEGATED)) now.active &= ~(1u << l);
        if (!now.active || operation == NOTHING || operation == JOIN || operation == BRA) {}
        else if (operation < LD) calculate(s);
        else if (operation < BRA) access_memory(s);
        else if (operation == EXIT) w->alive &= ~now.active;
        else if (operation == TRAP) fault(s, "the kernel trapped");
        else if (operation < JOIN) stops = copy_in_bulk(s);
        else if (operation == BARRIER) w->waits = 1 + REG(0)[0], w->company = REG(1)[0];
        else if (operation < MMA) exchange(s);
        else multiply(s);
        int jumps = operation == BRA && now.active;
        if (together == w->alive && !jumps && !stops) continue;
        for (int l = 0; l < 32; l++)
            if (together >> l & 1) w->places[l] = jumps && now.active >> l & 1 ? REG(0)[l] : place + 1;
        together = 0;
        if (stops) return steps > 1 || w->waits;
    }
    return 1;
}

/* Lets go the warps at this one's barrier, if all have come. */
static int pass_barrier(warp *warps, int count, const warp *one) {
    uint32_t barrier = one->waits, there = 0, alive = 0;
    for (int n = 0; n < count; n++) there += 32 * (warps[n].waits == barrier), alive += 32 * !!warps[n].alive;
    if (!barrier || there != (one->company ? one->company : alive)) return 0;
    for (int n = 0; n < count; n++) warps[n].waits *= warps[n].waits != barrier;
    return 1;
}

static void run_block(machine *m, warp *warps) {
    launch *launch = m->launch;
    int count = launch->warps, backwards = (launch->block + launch->order) & 1;
    memset(m->shared, 0xff, launch->shared_bytes);
    for (warp *w = warps; w < warps + count; w++) {
        memset(w->places, 0, sizeof w->places);
        w->alive = ~0u;
        for (int l = 0; l < 32; l++) w->registers[CTAID][l] = launch->block;
    }
    for (int alive = 1; alive;) {
        int moved = 0;
        alive = 0;
        for (int n = 0; n < count; n++) {
            warp *w = warps + (backwards ? count - 1 - n : n);
            if (w->alive && !w->waits) moved |= run_warp(m, w);
            alive |= w->alive != 0;
        }
        for (int n = 0; n < count; n++) moved |= pass_barrier(warps, count, warps + n);
        if (!moved) fault(&(step){m, .is = launch->code + warps->places[0]}, "the block hangs");
    }
}

int run(launch *launch) {
    machine m = {launch, malloc(launch->shared_bytes + 1)};
    warp *warps = calloc(launch->warps, sizeof *warps);
    lanes *registers = malloc(launch->warps * launch->registers * sizeof *registers);
    for (int n = 0; n < launch->warps; n++) {
        warps[n].number = n;
        lanes *own = warps[n].registers = registers + n * launch->registers;
        for (int r = 0; r < launch->registers; r++)
            for (int l = 0; l < 32; l++) own[r][l] = r == TID ? 32u * n + l : r == LANEID ? (uint64_t)l : launch->initial[r];
    }
    int failed = 0;
    if (setjmp(m.escape)) failed = 1;
    else for (launch->block = 0; launch->block < launch->blocks; launch->block++) run_block(&m, warps);
    fesetround(FE_TONEAREST);
    free(registers), free(warps), free(m.shared);
    return failed;
}
