"""A long run, in processes of its own, so that a crash or a hang costs one program and is reported like any fault."""

import collections
import faulthandler
import gc
import logging
import multiprocessing
import multiprocessing.connection
import os
import random
import signal
import time

SLOW, PATIENCE = 20, 300  # seconds of processor time for one program


def _work(connection, settings):
    import torch

    from .generate import generate
    from .reduce import reduce
    from .stages import check

    faulthandler.enable()
    faulthandler.register(signal.SIGPROF, chain=True)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    logging.disable(logging.ERROR)  # PyTorch logs each program that it refuses to trace
    torch.set_num_threads(1)
    for seed in iter(connection.recv, None):
        gc.collect()
        gc.freeze()  # collections that walk all of PyTorch's objects are slow
        signal.setitimer(signal.ITIMER_PROF, PATIENCE + settings.reduce)
        case, tally, report = generate(random.Random(seed), settings.static), collections.Counter(), None
        connection.send(f"{case}")
        # Tracing a second time is costly, so only some programs go through torch.compile itself.
        stages = [stage for stage in settings.stages if stage != "jit" or seed % 8 == 0 or len(settings.stages) == 1]
        start = sum(os.times()[:4])
        fault = check(case, stages, settings.device, tally)
        if (spent := sum(os.times()[:4]) - start) > SLOW:
            print(f"\n== seed {seed} took {spent:.0f} s of processor time", flush=True)
        if fault:
            case, fault = reduce(case, fault, settings.device, settings.reduce)
            report = f"{fault.stage}: {fault.message}\n{fault.detail}{case}"
        connection.send((tally, report))
    gc.unfreeze()


def summary(tally):
    return ", ".join(f"{count} {name}" for name, count in tally.most_common())


def run(settings, tally):
    """Prints each fault as it's found, and keeps the counts in `tally`."""
    context = multiprocessing.get_context("spawn")
    seeds, deadline = iter(range(settings.seed, settings.seed + settings.programs)), time.monotonic() + settings.seconds
    busy = {}

    def start():
        ours, theirs = context.Pipe()
        context.Process(target=_work, args=(theirs, settings), daemon=True).start()
        return ours

    def assign(connection=None):
        seed = next(seeds, None) if time.monotonic() < deadline else None
        if seed is not None:
            connection = connection or start()
            busy[connection] = seed, ""
        if connection:
            connection.send(seed)

    for _ in range(settings.workers):
        assign()
    while busy:
        for connection in multiprocessing.connection.wait(list(busy)):
            seed, text = busy.pop(connection)
            try:
                message = connection.recv()
            except (EOFError, ConnectionError):
                connection, message = None, ({}, f"the process died or hung\n{text}")
            if isinstance(message, str):
                busy[connection] = seed, message
                continue
            tally.update(message[0], programs=1, faults=message[1] is not None)
            if message[1]:
                print(f"\n== seed {seed}, {message[1]}", flush=True)
            if tally["programs"] % 50 == 0:
                print(f"up to seed {seed}: {summary(tally)}", flush=True)
            if connection or text:  # a worker that can't even start is not replaced
                assign(connection)
